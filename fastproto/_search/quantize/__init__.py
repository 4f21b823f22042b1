"""Low-precision codes of rows, the tiles that compare them, and the bounds on their errors."""
