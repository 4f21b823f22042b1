"""The estimators. Import them from `fastproto`."""
