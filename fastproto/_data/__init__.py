"""The caller's data: tables of rows, labels, and the checks on them."""
