"""The engine for rows with few strong directions.

It scans the rows' projections onto those directions, then screens byte codes of the whole rows, and
only then takes float64 distances.
"""
