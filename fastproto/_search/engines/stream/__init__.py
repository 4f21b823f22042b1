"""The engine that builds nothing: it reads the rows where they lie, and encodes them as it goes.

It takes the prototypes a *range* at a time, stores every key between the range and a few queries in
a *key row*, and then picks each query's candidates from its key row. That suits any search in which
one side is small, since neither side is copied, checked or written out first.
"""
