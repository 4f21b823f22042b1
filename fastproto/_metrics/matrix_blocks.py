"""Every distance between two tables, in blocks that each take a bounded time and memory."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import OnEntries

# Zero distances are recomputed on a slow path, so plan for only this share of a step.
_SHARE_OF_A_STEP = 0.1


def distance_blocks(
    metric: Metric,
    queries: Table,
    prototypes: Table,
    run: Run,
    *,
    most_columns: int,
    most_bytes: int,
    dtype: DTypeLike = np.float64,
    out: Array | None = None,
) -> Iterator[tuple[slice, slice, Array]]:
    """Yield (some queries, some prototypes, their distances), which the next block overwrites.

    `most_bytes` limits each array that is allocated. If `out` is given, it is the whole C-ordered
    matrix, and the blocks are written straight into it. For dense rows, how the prototypes are
    divided does not depend on the queries.
    """
    reads_entries = isinstance(metric, OnEntries)
    cells = max(queries.entries_per_row if reads_entries else queries.width, metric.prepared_width)
    most_rows = max(1, int(most_bytes / (8 * max(1, cells))))
    buffer = np.empty(0, dtype)
    # A bad value makes a Euclidean distance bad, so check the queries only if one comes out so.
    source = queries.unchecked() if metric.is_euclidean and metric.reads_raw_rows else queries
    for columns in run.spans(len(prototypes), min(most_rows, most_columns)):
        prepared = metric.prepare(prototypes.block(columns, run), run.workers, queries=False)
        matrix = metric.matrix_to(prepared)
        pairs = _SHARE_OF_A_STEP * TUNING.step_seconds * run.workers / matrix.seconds_per_distance
        if out is None or reads_entries:
            pairs = min(pairs, most_bytes / 8)
        for rows in run.spans(len(queries), min(most_rows, int(pairs / len(prepared)))):
            asked = metric.prepare(source.block(rows, run), run.workers, queries=True)
            if out is None:
                size = len(asked) * len(prepared)
                buffer = buffer if len(buffer) >= size else np.empty(size, dtype)
                block = buffer[:size].reshape(len(asked), len(prepared))
                may_be_bad = matrix.fill(asked, block, run.workers)
            else:
                block = out[rows, columns]
                may_be_bad = matrix.fill(asked, out[rows], run.workers, columns.start)
            if may_be_bad:
                queries.check(run)
                metric.refuse_overflow(block)
            yield rows, columns, block
