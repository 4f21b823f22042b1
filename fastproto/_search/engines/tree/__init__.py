"""The engine for few dimensions: it screens boxes, and only the leaves inside those that pass."""
