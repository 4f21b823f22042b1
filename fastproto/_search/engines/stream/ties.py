"""Dropping the ties that cannot win, without verifying them.

Small whole numbers, such as flags, counts and one-hot columns, have exact float32 keys. Equal keys
then mean equal distances, and of those only the first few ids can be wanted.
"""

from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, read
from fastproto._jit.compiling import inline
from fastproto._jit.ir import I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._search.engines.stream.key_rows import CHUNK, Keys, chunk_of
from fastproto._search.engines.stream.layout import Space
from fastproto._search.job import KernelJob
from fastproto._search.quantize.quantizer import ROUNDER

# For whole codes that are no longer than this, every partial sum is a multiple of a half, and at
# most 2^23. So float32 holds it exactly.
LONGEST_EXACT_CODE = 2048.0


def _are_whole(e: Emitter, rows: Rows, first: Value, count: Value) -> Value:
    worst = RowTotal(e)
    for at, lanes in e.spans(rows.width * count, ROW_WIDTHS):
        cells = read(e, rows, first, at, lanes)
        worst.raise_to(abs(cells + ROUNDER - ROUNDER - cells))
    return worst.result(Value.max).equals(0.0)


@emitted(types.boolean, inline=False)
def _keys_are_exact(
    e: Emitter,
    queries: Rows,
    prototypes: Rows,
    ids: Pointer,
    query: Value,
    n_queries: Value,
    first: Value,
    count: Value,
    verdict: Pointer,
) -> Value:
    """Whether these queries and prototypes are all whole numbers, and the ids ascend.

    `verdict` remembers `first` and what was found of those prototypes, for the next query.
    """
    with e.when(~verdict.load(0).equals(first)):
        is_exact = Variable(_are_whole(e, prototypes, first, count))
        for at in e.loop(first + 1, (first + count).min(ids.shape[0])):
            is_exact.value = is_exact.value & (ids.load(at - 1) < ids.load(at))
        verdict.store(0, first)
        verdict.store(1, is_exact.value.bitmask())
    return (verdict.load(1) > 0) & _are_whole(e, queries, query, n_queries)


@inline
def has_exact_keys(
    job: KernelJob, space: Space, query: int, n_queries: int, first_row: int, n_rows: int
) -> bool:
    """For queries and rows whose float32 codes are unscaled, and short enough."""
    return _keys_are_exact(
        job.queries, job.prototypes, job.ids, query, n_queries, first_row, n_rows, space.verdict
    )


@emitted(types.int64)
def drop_late_ties(
    e: Emitter, keys: Keys, last_key: Value, rank: Value, marks: Pointer, n_marks: Value
) -> Value:
    """Once `rank` marked keys are as good as `last_key`, keep only better ones.

    Returns how many marks are left.
    """
    n_seen, n_left = Variable(e.constant(0)), Variable(e.constant(0))
    for at in e.loop(0, n_marks):
        mark = marks.load(at)
        limit = (n_seen.value < rank).choose(last_key, last_key - 1)
        mask = mark & (chunk_of(keys, mark >> CHUNK) <= limit.to(I32)).bitmask()
        marks.store(n_left.value, mark & -(2**CHUNK) | mask)
        n_seen.value = n_seen.value + mask.count_ones()
        n_left.value = n_left.value + (mask > 0).bitmask()
    return n_left.value
