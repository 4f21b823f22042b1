"""The metrics. metric.py is the contract, and catalogue.py lists them by name."""
