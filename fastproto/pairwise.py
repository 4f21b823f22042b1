"""The full matrix of distances."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastproto._engines.matrix import Targets, refuse_overflow, seconds_per_pair
from fastproto._engines.table import Table
from fastproto._inputs import as_table, check_same_features
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto.metrics import resolve


def _result(xs: Table, ys: Table, dtype: DTypeLike | None, out: Array | None) -> Array:
    shape = (len(xs), len(ys))
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array or memory map, not {type(out).__name__}.")
    if dtype is None:
        singles = all(table.values.dtype.type is np.float32 for table in (xs, ys))
        dtype = out.dtype if out is not None else np.float32 if singles else np.float64
    dtype = np.dtype(dtype)
    if dtype.type not in (np.float32, np.float64):
        raise ValueError(f"dtype, and the type of out, must be float32 or float64, not {dtype}.")
    if out is None:
        advice = "Use nearest() for the closest rows, or pass a memory map as out=."
        refuse_oversized(shape, dtype.itemsize, advice)
        return np.empty(shape, dtype)
    if out.shape != shape or out.dtype != dtype or not out.flags.writeable:
        raise ValueError(f"out must be a writable {dtype} array of shape {shape}.")
    if np.may_share_memory(out, xs.values) or np.may_share_memory(out, ys.values):
        raise ValueError("out must not share memory with X or Y.")
    return out


def pairwise_distances(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    metric: str = "euclidean",
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Array:
    """The distance from each row of `X` to each row of `Y` (default `X`), shape (len(X), len(Y)).

    The result is float32 when both inputs are, else float64; `dtype` or `out` chooses otherwise.
    It is always computed from the differences in float64. `params` are the metric's.
    """
    xs = as_table(X, "X", may_be_empty=Y is not None)
    ys = xs if Y is None else as_table(Y, "Y")
    check_same_features(xs, ys.width, ys.columns, "Y")
    result = _result(xs, ys, dtype, out)
    in_place = result.flags.c_contiguous and result.flags.aligned and result.dtype.isnative
    with Run(n_jobs, progress) as run:
        xs.check(run)
        ys.check(run)
        measure = resolve(metric, params, ys, run)
        row_bytes = 8 * max(xs.width, len(measure.norm.scale))
        most = max(1, TUNING.chunk_bytes // row_bytes)
        for columns in run.spans(len(ys), min(most, 2**16)):
            block = measure.prepare(ys.block(columns, run), run.workers, queries=False)
            targets = Targets(measure.norm, block)
            pairs = TUNING.step_seconds * run.workers / seconds_per_pair(measure.norm)
            pairs = pairs if in_place else min(pairs, TUNING.chunk_bytes / 8)
            for rows in run.spans(len(xs), min(most, int(pairs / len(block)))):
                queries = measure.prepare(xs.block(rows, run), run.workers, queries=True)
                piece = (
                    result[rows]
                    if in_place
                    else np.empty((len(queries), len(block)), result.dtype.type)
                )
                is_huge = targets.fill(queries, piece, run.workers, columns.start * in_place)
                if not in_place:
                    result[rows, columns] = piece
                if is_huge:
                    refuse_overflow(result[rows, columns])
    return result
