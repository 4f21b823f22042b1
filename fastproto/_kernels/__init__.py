"""Serial compiled parts: rows, exact distances, tiles, bounds and top-k lists."""
