"""Float64 arithmetic that keeps every result: distances, products, moments, forms and votes."""
