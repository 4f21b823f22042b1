"""The engine for clustered rows. It is an inverted file (IVF) that is exact.

The prototypes are divided among k-means clusters. A query scans its nearest cluster, and then only
those others that a bound cannot rule out.
"""
