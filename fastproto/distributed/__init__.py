"""The local kernels on each block of Dask arrays, with results merged in a tree.

Searches equal the local ones, ties included. Each task uses `n_jobs` threads, one by default,
because a Dask worker already runs a task on each of its cores.
"""

try:
    import dask.array  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fastproto.distributed needs Dask: install the extra fastproto-classify[dask]."
    ) from error

from fastproto.distributed._left_out import leave_one_out
from fastproto.distributed._models import classify, fit, predict
from fastproto.distributed._search import count_within, furthest, nearest, within

__all__ = [
    "classify",
    "count_within",
    "fit",
    "furthest",
    "leave_one_out",
    "nearest",
    "predict",
    "within",
]
