"""The live index: segments of rows, snapshots of those, and filtered searches of a snapshot."""
