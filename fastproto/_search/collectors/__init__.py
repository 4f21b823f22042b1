"""What a search keeps. collector.py is the contract."""
