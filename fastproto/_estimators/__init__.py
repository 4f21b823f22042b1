"""What the estimators that go by neighbours share: their metrics, their searches and their base."""
