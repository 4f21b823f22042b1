"""The engines for distances that follow from two sums over the features, as a ratio does.

A tile takes both sums, A and B, in float32. A pair passes if sign * A <= slope * B + intercept, so
a query's threshold is that line. bits.py and terms.py each have a tile, and share the rest.
"""
