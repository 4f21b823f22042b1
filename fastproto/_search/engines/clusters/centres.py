"""Cluster centres: fitting them by k-means, and the keys between them and rows.

Rows and centres have the same 16-bit codes, so a key is an exact integer: x.x / 2 + c.c / 2 - x.c,
with the first two terms each rounded up. `codes` is always int32 (rows, words), in the encoding for
queries. Centres are packed in whole panels.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import as_rows
from fastproto._data.sampling import spread_indices
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import inline
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE, aligned_zeros
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import LANES, PANEL, TILE_ROWS
from fastproto._jit.tuning import rows_per_task
from fastproto._search.quantize.encoding import Encoding
from fastproto._search.quantize.operations import INT16_PRODUCTS
from fastproto._search.quantize.packing import pack
from fastproto._search.quantize.tiles import emit_sums, lowest_set_bit

SAMPLED_PER_CENTRE = 24
KMEANS_ROUNDS = 4  # A better fit hardly tightens the bound.


class Encoded(NamedTuple):
    codes: Array
    error_scales: Array


def encode(encoding: Encoding, rows: Array, workers: int, order: Array | None = None) -> Encoded:
    """The `codes` of these rows, or of those in `order`."""
    panels, error_scales = pack(encoding, as_rows(rows), 1, workers, order, queries=True)
    return Encoded(panels[:, :, 0], error_scales)


class KeySpace(NamedTuple):
    """Scratch, for each worker."""

    row_panels: Array  # int32 (workers, words, TILE_ROWS)
    keys: Array  # int32 (workers, TILE_ROWS, centres)

    @classmethod
    def for_centres(cls, centres: Array, workers: int) -> "KeySpace":
        n_panels, n_words, _ = centres.shape
        row_panels = (workers, round_up(n_words, CACHE_LINE), TILE_ROWS)
        keys = (workers, TILE_ROWS, n_panels * PANEL)
        return cls(aligned_zeros(row_panels, np.int32), aligned_zeros(keys, np.int32))


@emitted()
def put_in_row_panel(e: Emitter, code: Pointer, row_panel: Pointer, row: Value) -> None:
    for start, count in e.spans(code.shape[0], (4, 1)):
        for offset in range(count):
            row_panel.row(start + offset).store(row, code.load(start + offset))


@emitted(inline=False)
def take_keys(e: Emitter, row_panel: Pointer, centres: Pointer, keys: Pointer) -> None:
    """The keys between each row of a row panel and every centre."""
    for panel in e.loop(0, centres.shape[0]):
        sums = emit_sums(e, INT16_PRODUCTS, e.constant(2.0, F64), row_panel, centres.row(panel))
        for row, vectors in enumerate(sums):
            for v, vector in enumerate(vectors):
                keys.row(row).store(panel * PANEL + v * LANES, vector)


@inline
def next_keys(
    codes: Array, row: int, rows: range, centres: Array, space: KeySpace, worker: int
) -> int:
    """Where a row's keys are in `space.keys[worker]`.

    Ask for each of `rows` in turn, since the keys of a whole row panel are taken at once.
    """
    place = (row - rows.start) % TILE_ROWS
    if place == 0:
        for each in range(row, min(row + TILE_ROWS, rows.stop)):
            put_in_row_panel(codes[each], space.row_panels[worker], each - row)
        take_keys(space.row_panels[worker], centres, space.keys[worker])
    return place


@emitted(types.int64)
def _place_of_least(e: Emitter, keys: Pointer) -> Value:
    least = Variable(keys.load(0, LANES))
    for at in e.loop(LANES, keys.shape[0], LANES):
        least.value = least.value.min(keys.load(at, LANES))
    key = least.value.fold(Value.min)
    start = Variable(e.constant(0))
    with e.repeat(lambda: ~keys.load(start.value, LANES).equals(key).any()):
        start.value = start.value + LANES
    return start.value + lowest_set_bit(e, keys.load(start.value, LANES).equals(key).bitmask())


@Kernel
def _find_homes(
    task: int, worker: int, codes: Array, centres: Array, space: KeySpace, step: int, homes: Array
) -> None:
    rows = task_rows(task, step, len(codes))
    for row in rows:
        place = next_keys(codes, row, rows, centres, space, worker)
        homes[row] = _place_of_least(space.keys[worker, place])


@Kernel
def _fill_keys(
    task: int, worker: int, codes: Array, centres: Array, space: KeySpace, step: int, out: Array
) -> None:
    rows = task_rows(task, step, len(codes))
    for row in rows:
        keys = space.keys[worker, next_keys(codes, row, rows, centres, space, worker)]
        for centre in range(len(keys)):
            out[row, centre] = keys[centre]


def seconds_per_row(centres: Array) -> float:
    return centres.size * COSTS.tile_step / LANES


def _for_each_row(kernel: Kernel, codes: Array, centres: Array, workers: int, out: Array) -> Array:
    step = rows_per_task(len(codes), seconds_per_row(centres), workers, TILE_ROWS)
    space = KeySpace.for_centres(centres, workers)
    kernel(ceil_div(len(codes), step), workers, codes, centres, space, step, out)
    return out


def homes_of(codes: Array, centres: Array, workers: int) -> Array:
    """Each row's home: the number of its nearest centre. FAISS calls this the coarse assignment."""
    return _for_each_row(_find_homes, codes, centres, workers, np.empty(len(codes), np.int32))


def key_matrix(codes: Array, centres: Array, workers: int) -> Array:
    out = np.empty((len(codes), len(centres) * PANEL), np.int32)
    return _for_each_row(_fill_keys, codes, centres, workers, out)


def by_home(homes: Array) -> Array:
    """The rows in order of their homes. NumPy sorts 16-bit keys in linear time."""
    return np.argsort(homes.astype(np.uint16), kind="stable").astype(np.int32)


def _chain_of_neighbors(keys: Array) -> Array:
    """An order of the centres in which each is followed by the nearest of those that are left."""
    penalties = np.zeros(len(keys), np.uint32)
    order = [0]
    for _ in range(len(keys) - 1):
        penalties[order[-1]] = 2**31
        order.append(int((keys[order[-1]].view(np.uint32) + penalties).argmin()))
    return np.array(order)


def fit_centres(encoding: Encoding, rows: Array, count: int, workers: int) -> tuple[Array, Array]:
    """`count` centres, rounded up to whole panels, and the keys between them.

    Consecutive centres are mostly close, so queries in order of home need the same clusters.
    """
    count = round_up(count, PANEL)
    sample = rows[spread_indices(len(rows), SAMPLED_PER_CENTRE * count)]
    codes = encode(encoding, sample, workers).codes
    means = sample[np.resize(spread_indices(len(sample), count), count)].astype(np.float64)
    for _ in range(KMEANS_ROUNDS):
        homes = homes_of(codes, pack(encoding, as_rows(means), PANEL, workers).panels, workers)
        sizes = np.bincount(homes, minlength=count)
        (used,) = sizes.nonzero()
        starts = (sizes.cumsum() - sizes)[used]
        sums = np.add.reduceat(sample[by_home(homes)], starts, dtype=np.float64)
        means[used] = sums / sizes[used, None]

    def packed(means: Array) -> tuple[Array, Array]:
        centres = pack(encoding, as_rows(means), PANEL, workers).panels
        return centres, key_matrix(encode(encoding, means, workers).codes, centres, workers)

    return packed(means[_chain_of_neighbors(packed(means)[1])])
