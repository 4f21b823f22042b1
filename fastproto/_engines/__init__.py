"""Parallel kernels and the Python that feeds them bounded pieces of work."""
