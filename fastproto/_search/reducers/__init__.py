"""What is made of each query's finished neighbours. reducer.py is the contract."""
