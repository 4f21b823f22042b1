"""The engines. engine.py is the contract, and catalogue.py is the one list of them."""
