"""The full matrix of distances."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastproto._data.arrays import as_rows_like
from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.catalogue import MetricName, fit_metric, table_for
from fastproto._metrics.matrix_blocks import distance_blocks
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import as_searched

__all__ = ["pairwise_distances"]

_MOST_COLUMNS = 2**16  # The rows of Y that are packed at a time.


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
    if xs.shares_memory(out) or ys.shares_memory(out):
        raise ValueError("out must not share memory with X or Y.")
    return out


def _fill(metric: Metric, xs: Table, ys: Table, result: Array, run: Run) -> None:
    in_place = result.flags.c_contiguous and result.flags.aligned and result.dtype.isnative
    blocks = distance_blocks(
        metric,
        xs,
        ys,
        run,
        most_columns=_MOST_COLUMNS,
        most_bytes=TUNING.chunk_bytes,
        dtype=result.dtype.type,
        out=result if in_place else None,
    )
    for rows, columns, block in blocks:
        if not in_place:
            result[rows, columns] = block


@default_float_errors
def pairwise_distances(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    metric: MetricName = "euclidean",
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Array:
    """The distance from each row of `X` to each row of `Y`.

    It is computed from the differences in float64, so a common offset does no harm, and identical
    rows give exactly 0.

    Parameters
    ----------
    X : array-like of shape (m, d)
    Y : array-like of shape (n, d), optional
        By default `X`. Even a row of zeros is then at a cosine distance of 0 from itself.
    metric : str or function, default="euclidean"
        Any that `fastproto.nearest` takes.
    dtype : {float32, float64}, optional
        By default that of `out`, or float32 if both inputs are, or else float64.
    out : ndarray of shape (m, n), optional
        Where to write the result. It may be a memory map.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.
    **params
        The metric's parameters. An omitted `V` or `VI` is estimated from `Y`.

    Returns
    -------
    ndarray of shape (m, n)

    Raises
    ------
    ValueError
        If a value is missing or infinite, the features differ, `out` does not suit, or a distance
        overflows.
    TypeError
        If an input is not an array of numbers, or the metric has no such parameter.
    MemoryError
        If the result would not fit in memory.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.pairwise_distances([[0, 0], [3, 4]])
    array([[0., 5.],
           [5., 0.]])
    """
    xs = table_for(metric, X, "X", may_be_empty=Y is not None)
    ys = xs if Y is None else table_for(metric, Y, "Y")
    xs = as_rows_like(xs, "X", ys, "Y")
    result = _result(xs, ys, dtype, out)
    with Run(n_jobs, progress) as run:
        xs.check(run)
        has_few_rows = 0 < len(xs) <= min(xs.width, len(ys) // 4)
        # Check Y first if failing midway would leave `out` half written, or waste a long run.
        if out is not None or not has_few_rows:
            ys.check(run)
        resolved, xs, ys = as_searched(fit_metric(metric, params, ys, run), xs, ys)
        # Packing the columns takes longer than a few rows of distances do, so pack the fewer.
        if resolved.may_transpose_matrix and has_few_rows:
            _fill(resolved, ys, xs, result.T, run)
        else:
            _fill(resolved, xs, ys, result, run)
    if Y is None and metric in ("cosine", "correlation"):
        np.fill_diagonal(result, 0)  # A row that has no direction is at 1 from the others only.
    return result
