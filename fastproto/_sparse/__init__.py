"""Float64 arithmetic on the stored entries of sparse rows."""
