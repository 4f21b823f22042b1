"""The estimators that keep their training rows: one search, and then a reducer."""
