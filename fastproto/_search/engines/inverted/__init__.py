"""The engine for sparse rows, which visits only the prototypes that share a column with a query.

A query whose lists are short is searched *exactly*: it adds them up in float64, which gives exact
distances. Any other is *screened* in float32, with a dense tile for the commonest columns. Both
then take the few that they want of the *disjoint* prototypes, which share no column with them.
"""
