"""The machinery under the public estimators, with a folder for each family."""
