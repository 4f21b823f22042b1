"""Filling a key row with keys, and finding the best of them with no branch on any one key.

A key row holds sums. `flip` turns them into keys: it is 0, or all ones in a furthest search. Reads
go up to a whole CHUNK past the last key.
"""

from collections.abc import Iterator
from typing import NamedTuple

from numba import types

from fastproto._jit.compiling import ArrayField, BoolField, IntField
from fastproto._jit.ir import F64, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import LANES, PANEL, TILE_ROWS
from fastproto._search.engines.stream.coding import ROWS_AT_ONCE
from fastproto._search.quantize.bounds import ACCEPT_ALL
from fastproto._search.quantize.operations import FLOAT_PRODUCTS, INT16_PRODUCTS
from fastproto._search.quantize.tiles import emit_sums

CHUNK = 32  # The keys that are compared at a time.
MARK_BITS = 2**CHUNK - 1  # The low bits of a mark, which say which of its rows passed.
MINIMA_PER_RANK = 4  # With this many, few of the best keys share one.


class Keys(NamedTuple):
    """Some consecutive keys of one query."""

    key_rows: ArrayField
    start: IntField
    size: IntField
    flip: IntField


class KeyRowShape(NamedTuple):
    is_integer: BoolField
    steps: IntField  # of each code, with its bias
    n_panels: IntField
    n_row_panels: IntField
    stride: IntField  # from one query's key row to the next
    first_key: IntField  # where in each key row the panels' keys go


@emitted(inline=False)
def fill_key_rows(
    e: Emitter, shape: KeyRowShape, row_panels: Pointer, panels: Pointer, key_rows: Pointer
) -> None:
    """Store the sums of each row panel of queries with each panel."""
    panels = panels.reshaped(shape.n_panels, shape.steps, PANEL)
    p = e.constant(2.0, F64)
    for is_integer in e.cases(shape.is_integer, (False, True)):
        operation = INT16_PRODUCTS if is_integer else FLOAT_PRODUCTS
        for row_panel in e.loop(0, shape.n_row_panels):
            codes = row_panels + row_panel * shape.steps * ROWS_AT_ONCE
            out = key_rows + (row_panel * TILE_ROWS * shape.stride + shape.first_key)
            for panel in e.loop(0, shape.n_panels):
                sums = emit_sums(e, operation, p, codes, panels.row(panel), ROWS_AT_ONCE)
                for row, vectors in enumerate(sums):
                    for v, vector in enumerate(vectors):
                        out.store(shape.stride * row + panel * PANEL + v * LANES, vector)


def chunk_of(keys: Keys, at: Value) -> Value:
    return keys.key_rows.load(keys.start + at, CHUNK) ^ keys.flip.to(I32)


def _with_known_flip(e: Emitter, keys: Keys) -> Iterator[Keys]:
    """Emit the body once for each direction, so that a nearest search flips nothing."""
    for flip in e.cases(keys.flip, (0, -1)):
        yield keys._replace(flip=e.constant(flip))


def _least_in_each_lane(e: Emitter, keys: Keys, first: Value, step: Value) -> Value:
    """Each lane's least key over every `step`-th chunk, or ACCEPT_ALL if it meets none."""
    least = Variable(e.constant(ACCEPT_ALL, I32, CHUNK))
    unread = Variable(first)
    for known in _with_known_flip(e, keys):
        for at in e.loop(first, keys.size - (CHUNK - 1), step):
            least.value = least.value.min(chunk_of(known, at))
            unread.value = at + step
    with e.when(unread.value < keys.size):
        is_key = e.lane_numbers(CHUNK) < (keys.size - unread.value).to(I32)
        least.value = least.value.min(is_key.choose(chunk_of(keys, unread.value), ACCEPT_ALL))
    return least.value


@emitted(types.int64)
def key_of_rank(e: Emitter, keys: Keys, rank: Value, minima: Pointer) -> Value:
    """A key that at least `rank` of these are as good as, and not many more. There must be more.

    It deals the keys into buckets and takes the least of each, and then bisects among those.
    """
    n_buckets = rank.equals(1).choose(rank, (rank * MINIMA_PER_RANK).min(keys.size))
    n_buckets = (n_buckets + (CHUNK - 1)) & -CHUNK
    least = Variable(e.constant(ACCEPT_ALL, I32, CHUNK))
    for first in e.loop(0, n_buckets, CHUNK):
        buckets = _least_in_each_lane(e, keys, first, n_buckets)
        minima.store(first, buckets)
        least.value = least.value.min(buckets)
    enough = Variable(least.value.fold(Value.min).to(I64))
    with e.when(rank > 1):
        # Fewer than `rank` buckets are as good as `too_low`, and at least so many as `enough`.
        too_low = Variable(enough.value - 1)
        most = Variable(enough.value.to(I32).splat(CHUNK))
        for first in e.loop(0, n_buckets, CHUNK):
            buckets = minima.load(first, CHUNK)
            most.value = (buckets < ACCEPT_ALL).choose(buckets.max(most.value), most.value)
        enough.value = most.value.fold(Value.max).to(I64)
        count = Variable(_count_up_to(e, minima, n_buckets, enough.value))
        enough.value = (count.value < rank).choose(e.constant(ACCEPT_ALL), enough.value)
        with e.repeat(
            lambda: (count.value > rank + (rank >> 3)) & (enough.value - too_low.value > 1)
        ):
            middle = (too_low.value + enough.value) >> 1
            found = _count_up_to(e, minima, n_buckets, middle)
            too_low.value = (found < rank).choose(middle, too_low.value)
            enough.value = (found < rank).choose(enough.value, middle)
            count.value = (found < rank).choose(count.value, found)
    return enough.value


def _count_up_to(e: Emitter, keys: Pointer, size: Value, limit: Value) -> Value:
    above = Variable(e.constant(0))
    for at in e.loop(0, size, CHUNK):
        above.value = above.value + (keys.load(at, CHUNK) > limit.to(I32)).bitmask().count_ones()
    return size - above.value


@emitted(types.UniTuple(types.int64, 2))
def mark_candidates(e: Emitter, keys: Keys, threshold: Value, marks: Pointer) -> Value:
    """Write `first key << 32 | mask` for each chunk in which some key passes the threshold.

    Returns how many marks and how many candidates there are.
    """
    n_chunks, n_marks, n_candidates = (Variable(e.constant(0)) for _ in range(3))
    # Few chunks have a candidate, and it is quicker to tell whether than which.
    whole = keys.size & -CHUNK
    limit = threshold.to(I32)
    for known in _with_known_flip(e, keys):
        for at in e.loop(0, whole, CHUNK):
            fails = (chunk_of(known, at).fold(Value.min, LANES) > limit).bitmask()
            marks.store(n_chunks.value, at)
            n_chunks.value = n_chunks.value + (fails < 2**LANES - 1).bitmask()
    marks.store(n_chunks.value, whole)
    for place in e.loop(0, n_chunks.value + (whole < keys.size).bitmask()):
        at = marks.load(place)
        in_key_row = (e.constant(1) << (keys.size - at).min(CHUNK)) - 1
        mask = ~(chunk_of(keys, at) > limit).bitmask() & in_key_row
        marks.store(n_marks.value, at << CHUNK | mask)
        n_marks.value = n_marks.value + (mask > 0).bitmask()
        n_candidates.value = n_candidates.value + mask.count_ones()
    return e.pair(n_marks.value, n_candidates.value)
