"""The clusters of some prototypes, and the bound that rules a whole cluster out.

Write K for a key, and take a query x with home a, and a prototype z of cluster b. Then

    (K(x, b) - K(x, a)) - (K(z, b) - K(z, a))  =  (x - z) . (centre a - centre b)

exactly, in integers. The *reach* of b towards a is the greatest K(z, b) - K(z, a) among its rows.
That is b's largest projection towards a, in units of keys. It places a plane at right angles to the
line between the two centres, with all of b behind it. If K(x, b) - K(x, a) exceeds the reach by 2h,
then every K(x, z) is at least h^2 / K(a, b). That lower bound is the query's *floor* for cluster
b. docs/proofs.md has the proof.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastproto._jit import TUNING, Array, Run
from fastproto._jit.compiling import ArrayField
from fastproto._jit.ir import F32, Emitter, Pointer, Value, emitted
from fastproto._jit.parallel import Kernel
from fastproto._jit.target import LANES
from fastproto._search.engines.clusters.centres import (
    KeySpace,
    by_home,
    encode,
    fit_centres,
    homes_of,
    key_matrix,
    next_keys,
    seconds_per_row,
)
from fastproto._search.quantize.encoding import Encoding

_ROUNDING_MARGIN = 1 - 2.0**-20
_LEAST_HALF = -(2**30)  # Where each maximum starts. An empty cluster keeps it.


class Clusters(NamedTuple):
    centres: ArrayField  # packed
    centre_keys: ArrayField  # int32 (C, C): the keys between the centres
    # int32 (C, C). Entry (a, b) is half of b's reach towards a, rounded up. Taking h keeps the
    # bound's differences within 32 bits.
    half_reaches: ArrayField
    starts: ArrayField  # int64 (C + 1,): the position of each cluster's first row


@emitted()
def _extend_reaches(e: Emitter, keys: Pointer, own: Value, half_reaches: Pointer) -> None:
    own_key = keys.load(own).splat(LANES)
    for at in e.loop(0, keys.shape[0], LANES):
        half = (own_key - keys.load(at, LANES) + 1) >> 1
        half_reaches.store(at, half.max(half_reaches.load(at, LANES)))


@Kernel
def _measure_reaches(
    cluster: int,
    worker: int,
    codes: Array,
    starts: Array,
    centres: Array,
    space: KeySpace,
    out: Array,
) -> None:
    rows = range(starts[cluster], starts[cluster + 1])
    for row in rows:
        place = next_keys(codes, row, rows, centres, space, worker)
        _extend_reaches(space.keys[worker, place], cluster, out[cluster])


def cluster(encoding: Encoding, rows: Array, count: int, workers: int) -> tuple[Clusters, Array]:
    """About `count` clusters, and the row at each position."""
    centres, centre_keys = fit_centres(encoding, rows, count, workers)
    count = len(centre_keys)
    by_time = TUNING.step_seconds * workers / (2 * seconds_per_row(centres))
    step = int(min(by_time, TUNING.chunk_bytes / (4 * centres.shape[1])))
    spans = list(Run().spans(len(rows), step))
    homes = np.concatenate(
        [homes_of(encode(encoding, rows[span], workers).codes, centres, workers) for span in spans]
    )
    order = by_home(homes)
    starts = np.append(0, np.bincount(homes, minlength=count).cumsum()).astype(np.int64)

    half_reaches = np.full((count, count), _LEAST_HALF, np.int32)
    space = KeySpace.for_centres(centres, workers)
    for span in spans:
        codes = encode(encoding, rows, workers, order[span]).codes
        own_starts = starts.clip(span.start, span.stop) - span.start
        _measure_reaches(count, workers, codes, own_starts, centres, space, half_reaches)
    return Clusters(centres, centre_keys, half_reaches.T.copy(), starts), order


def emit_floors(clusters: Clusters, keys: Pointer, home: Value, first: Value) -> Value:
    """A query's float32 floors for the LANES clusters from `first` on."""
    half_excess = (keys.load(first, LANES) - keys.load(home)) >> 1
    half_excess = half_excess - clusters.half_reaches.row(home).load(first, LANES)
    h = half_excess.max(0).to(F32)
    between_centres = clusters.centre_keys.row(home).load(first, LANES).max(1).to(F32)
    return h * h * _ROUNDING_MARGIN / between_centres


@emitted()
def _store_floors(e: Emitter, clusters: Clusters, keys: Pointer, home: Value, out: Pointer) -> None:
    for first in e.loop(0, keys.shape[0], LANES):
        out.store(first, emit_floors(clusters, keys, home, first))


@Kernel
def _fill_floors(
    query: int, worker: int, clusters: Clusters, keys: Array, homes: Array, out: Array
) -> None:
    _store_floors(clusters, keys[query], homes[query], out[query])


def floor_matrix(clusters: Clusters, codes: Array, workers: int) -> Array:
    """Each query's floor for each cluster."""
    keys = key_matrix(codes, clusters.centres, workers)
    out = np.empty(keys.shape, np.float32)
    _fill_floors(len(keys), 1, clusters, keys, keys.argmin(axis=1).astype(np.int64), out)
    return out
