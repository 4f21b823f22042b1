"""The keys of a panel of queries, which lie across the vector lanes, and how they are ranked.

Each tile's minimum is stored, so that top-k selection can skip the tile. The whole panel ranks
those minima at once, and each query then looks only into the tiles that pass its threshold.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from numba import types

from fastproto._jit import Array
from fastproto._jit.compiling import ArrayField, IntField, inline
from fastproto._jit.ir import F32, F64, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS
from fastproto._search.engines.stream.coding import ROWS_AT_ONCE
from fastproto._search.engines.stream.key_rows import CHUNK, MARK_BITS, MINIMA_PER_RANK
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.quantize.bounds import ACCEPT_ALL, Bound, thresholds_after
from fastproto._search.quantize.operations import FLOAT_PRODUCTS, INT16_PRODUCTS
from fastproto._search.quantize.tiles import emit_sums, lowest_bit, lowest_set_bit

_ROWS_WORTH_A_LOOK = 96  # Looking into a tile takes as long as masking so many rows.


class KeyMatrix(NamedTuple):
    """A panel's keys. Each array has rows of PANEL words, with a query in each column."""

    n_rows: IntField  # of the range
    rank: IntField
    keys: ArrayField  # a row for each prototype
    minima: ArrayField  # a row for each tile
    best: ArrayField  # the `rank` least keys, ascending
    thresholds: ArrayField
    lone_rows: ArrayField  # each query's only candidate, or -1
    masks: ArrayField  # a row for each CHUNK rows or tiles, with a bit for each that passes


@inline
def key_matrix_in(space: Space, layout: Layout, n_rows: int) -> KeyMatrix:
    best = space.minima[(n_rows + TILE_ROWS - 1) // TILE_ROWS * PANEL :]
    thresholds = best[layout.rank * PANEL :]
    lone_rows = thresholds[PANEL:]
    masks = thresholds[2 * PANEL :]
    return KeyMatrix(
        n_rows, layout.rank, space.key_rows, space.minima, best, thresholds, lone_rows, masks
    )


def _load_row(array: Pointer, row: Value | int) -> list[Value]:
    """Load separate vectors, since LLVM takes one of an odd length apart lane by lane."""
    return [array.load(row * PANEL + first, LANES) for first in range(0, PANEL, LANES)]


def _store_row(array: Pointer, row: Value | int, vectors: Iterable[Value]) -> None:
    for v, vector in enumerate(vectors):
        array.store(row * PANEL + v * LANES, vector)


def _filled_row(e: Emitter, word: int) -> list[Variable]:
    return [Variable(e.constant(word, I32, LANES)) for _ in range(TILE_VECTORS)]


def _n_tiles(matrix: KeyMatrix) -> Value:
    return (matrix.n_rows + (TILE_ROWS - 1)) / TILE_ROWS


@emitted(inline=False)
def fill_key_matrix(
    e: Emitter, matrix: KeyMatrix, space: Space, is_integer: Value, steps: Value, flip: Value
) -> None:
    """Store the keys of the range's row panels with the panel. `flip` is as in key_rows.py."""
    panel = space.panels.reshaped(steps, PANEL)
    p = e.constant(2.0, F64)
    for case in e.cases(is_integer, (False, True)):
        operation = INT16_PRODUCTS if case else FLOAT_PRODUCTS
        for tile in e.loop(0, _n_tiles(matrix)):
            codes = space.row_panels + tile * steps * ROWS_AT_ONCE
            sums = emit_sums(e, operation, p, codes, panel, ROWS_AT_ONCE)
            for known_flip in e.cases(flip, (0, -1)):
                keys = [[vector ^ known_flip for vector in vectors] for vectors in sums]
                for row, vectors in enumerate(keys):
                    _store_row(matrix.keys, tile * TILE_ROWS + row, vectors)
                minima = (reduce(Value.min, column) for column in zip(*keys, strict=True))
                _store_row(matrix.minima, tile, minima)


@emitted()
def rank_keys(e: Emitter, matrix: KeyMatrix, first: Value, stop: Value) -> None:
    """Fill `best` with the keys of different rows among these, and with ACCEPT_ALL if they run out.

    The tiles' minima will do, if these are all the rows and few of the best would share a tile.
    """
    n_tiles = _n_tiles(matrix)
    by_tiles = (stop - first).equals(matrix.n_rows) & (
        n_tiles > (matrix.rank - 1) * MINIMA_PER_RANK
    )
    least = _filled_row(e, ACCEPT_ALL)
    entering = _filled_row(e, ACCEPT_ALL)
    for place in e.loop(1, matrix.rank):
        _store_row(matrix.best, place, (each.value for each in least))
    for case in e.cases(by_tiles, (False, True)):
        for at in e.loop(first, n_tiles if case else stop):
            for v, keys in enumerate(_load_row(matrix.minima if case else matrix.keys, at)):
                entering[v].value = least[v].value.max(keys)
                least[v].value = least[v].value.min(keys)
            for place in e.loop(1, matrix.rank):  # Each keeps the lesser, and passes the other on.
                pairs = list(zip(_load_row(matrix.best, place), entering, strict=True))
                _store_row(matrix.best, place, (held.min(new.value) for held, new in pairs))
                for held, new in pairs:
                    new.value = held.max(new.value)
    _store_row(matrix.best, 0, (each.value for each in least))


@emitted()
def set_thresholds(
    e: Emitter, matrix: KeyMatrix, bound: Bound, sign: Value, biases: Pointer
) -> None:
    """Set each threshold from the query's k-th best key. Every query must have a code."""
    for first in e.loop(0, PANEL, LANES):
        words = biases.load(first, LANES)
        lengths = (bound.integer.choose(words.to(F64), words.view(F32).to(F64)) * 2.0).sqrt()
        keys = matrix.best.load((matrix.rank - 1) * PANEL + first, LANES)
        matrix.thresholds.store(first, thresholds_after(bound, lengths, sign, keys))


def _masks_tiles(matrix: KeyMatrix, first: Value, stop: Value) -> Value:
    """Whether a mask's bits stand for tiles. For a few rows they stand for the rows themselves."""
    return (stop - first).equals(matrix.n_rows) & (matrix.n_rows > matrix.rank * _ROWS_WORTH_A_LOOK)


@emitted()
def fill_masks(e: Emitter, matrix: KeyMatrix, first: Value, stop: Value) -> None:
    """Find which of these rows, or of their tiles, pass each threshold."""
    thresholds = _load_row(matrix.thresholds, 0)
    by_tiles = _masks_tiles(matrix, first, stop)
    for case in e.cases(by_tiles, (False, True)):
        source, end = (matrix.minima, _n_tiles(matrix)) if case else (matrix.keys, stop)
        for start in e.loop(first, end, CHUNK):
            masks = _filled_row(e, 0)
            bit = Variable(e.constant(1, I32, LANES))
            for at in e.loop(start, (start + CHUNK).min(end)):
                for mask, keys, threshold in zip(
                    masks, _load_row(source, at), thresholds, strict=True
                ):
                    mask.value = (keys <= threshold).choose(mask.value | bit.value, mask.value)
                bit.value = bit.value << 1
            _store_row(matrix.masks, (start - first) / CHUNK, (mask.value for mask in masks))


def _n_masks(matrix: KeyMatrix, first: Value, stop: Value) -> Value:
    count = _masks_tiles(matrix, first, stop).choose(_n_tiles(matrix), stop - first)
    return (count + (CHUNK - 1)) / CHUNK


@emitted(types.int64)
def count_crowded_lanes(e: Emitter, matrix: KeyMatrix, first: Value, stop: Value) -> Value:
    """How many queries have more than one bit in their masks."""
    seen = _filled_row(e, 0)
    extra = _filled_row(e, 0)
    for at in e.loop(0, _n_masks(matrix, first, stop)):
        for earlier, more, mask in zip(seen, extra, _load_row(matrix.masks, at), strict=True):
            more.value = more.value | earlier.value.equals(0).choose(mask & (mask - 1), mask)
            earlier.value = earlier.value | mask
    return reduce(Value.__add__, ((~more.value.equals(0)).bitmask().count_ones() for more in extra))


@emitted()
def keep_first_bits(e: Emitter, matrix: KeyMatrix, first: Value, stop: Value) -> None:
    """Clear every bit of a query's masks but the first."""
    seen = _filled_row(e, 0)
    for at in e.loop(0, _n_masks(matrix, first, stop)):
        pairs = list(zip(seen, _load_row(matrix.masks, at), strict=True))
        firsts = (each.value.equals(0).choose(mask & ~(mask - 1), 0) for each, mask in pairs)
        _store_row(matrix.masks, at, firsts)
        for earlier, mask in pairs:
            earlier.value = earlier.value | mask


def _look_into_tiles(
    e: Emitter, matrix: KeyMatrix, lane: Value, tile_marks: Pointer, count: Value, marks: Pointer
) -> tuple[Value, Value]:
    """Turn marks of tiles into marks of rows. Returns how many marks and candidates there are."""
    n_marks, n_passed = Variable(e.constant(0)), Variable(e.constant(0))
    tiles = Variable(e.constant(0))
    for at in e.loop(0, count):
        first = tile_marks.load(at) >> CHUNK
        tiles.value = tile_marks.load(at) & MARK_BITS
        with e.repeat(lambda: tiles.value > 0):
            top = (first + lowest_set_bit(e, tiles.value)) * TILE_ROWS
            cells = matrix.keys + (top * PANEL + lane)
            rows = (min(row, TILE_ROWS - 1) for row in range(ROWS_AT_ONCE))
            keys = Value.concatenate([cells.load(row * PANEL) for row in rows])
            in_tile = (e.constant(1) << (matrix.n_rows - top).min(TILE_ROWS)) - 1
            mask = (keys <= matrix.thresholds.load(lane)).bitmask() & in_tile
            marks.store(n_marks.value, top << CHUNK | mask)
            n_marks.value, n_passed.value = n_marks.value + 1, n_passed.value + mask.count_ones()
            tiles.value = tiles.value & (tiles.value - 1)
    return n_marks.value, n_passed.value


@emitted(types.UniTuple(types.int64, 2))
def mark_lane(
    e: Emitter, matrix: KeyMatrix, lane: Value, first: Value, stop: Value, marks: Pointer
) -> Value:
    """What `mark_candidates` does for a key row, from one query's masks."""
    by_tiles = _masks_tiles(matrix, first, stop)
    n_tiles = _n_tiles(matrix)
    listed = marks + by_tiles.choose(n_tiles, 0)
    n_marks = Variable(e.constant(0))
    n_passed = Variable(e.constant(0))
    masks = Variable(lane)
    for start in e.loop(first, by_tiles.choose(n_tiles, stop), CHUNK):
        mask = matrix.masks.load(masks.value).to(I64, unsigned=True)
        listed.store(n_marks.value, start << CHUNK | mask)
        n_marks.value = n_marks.value + (mask > 0).bitmask()
        n_passed.value = n_passed.value + mask.count_ones()
        masks.value = masks.value + PANEL
    with e.when(by_tiles):
        counts = _look_into_tiles(e, matrix, lane, listed, n_marks.value, marks)
        n_marks.value, n_passed.value = counts
    return e.pair(n_marks.value, n_passed.value)


@inline
def drop_late_ties_in_lane(matrix: KeyMatrix, lane: int, marks: Array, n_marks: int) -> None:
    """What `drop_late_ties` does for a key row, except that the emptied marks stay."""
    last_key = matrix.best[(matrix.rank - 1) * PANEL + lane]
    n_kept = 0
    for at in range(n_marks):
        rows = marks[at] & MARK_BITS
        while rows:
            row, rows = lowest_bit(rows), rows & (rows - 1)
            key = matrix.keys[((marks[at] >> CHUNK) + row) * PANEL + lane]
            is_kept = (key < last_key) | ((key == last_key) & (n_kept < matrix.rank))
            marks[at] ^= (not is_kept) << row
            n_kept += is_kept
