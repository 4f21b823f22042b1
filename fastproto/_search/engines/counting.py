"""Counting the pairs within a radius by their keys, with no exact distance.

A screen that bounds a distance from both sides can prove that a pair is inside a radius, just as it
can prove that one is outside. A query's *inner key* is the least key that a pair on or beyond its
radius can have. So pairs with lower keys are only counted, and the candidates are those in the thin
shell between the inner key and the threshold.

`context` is as in candidates.py.
"""

from typing import Any

from numba import types

from fastproto._jit.compiling import contents_of, inline, serial
from fastproto._jit.ir import Emitter, Value, emitted
from fastproto._search.collectors.collector import FURTHEST, add_count, cutoff
from fastproto._search.engines import candidates
from fastproto._search.engines.candidates import PART, QUERY
from fastproto._search.filters import allows, allows_all
from fastproto._search.quantize.bounds import worst_key
from fastproto._search.quantize.tiles import lowest_bit

# This stands in for an infinite radius, which has no key. A smaller radius is always safe.
_LONGEST_LENGTH = 1e150
_ROWS_PER_VERIFICATION = 8  # Filtering this many rows costs as much as one exact distance.


@emitted(types.int64)
def _count_ones(e: Emitter, mask: Value) -> Value:
    return mask.count_ones()


@serial
def inner_key(context: Any, buffer: int) -> int:
    """The inner key of the query that has this buffer."""
    job, pruning, buffers = contents_of(context)
    query = buffers.states[buffer, QUERY]
    radius = cutoff(job.collector, buffers.states[buffer, PART], query)
    length = pruning.bound.scale * candidates.screened_length(context, query, radius)
    length = min(length, _LONGEST_LENGTH)
    # This is a furthest search's threshold for the radius. `~` undoes its inversion of the keys.
    return ~worst_key(pruning.bound, pruning.error_scales[query], FURTHEST, length)


@inline
def count_allowed(context: Any, buffer: int, first: int, stop: int) -> int:
    """How many of the prototypes at these positions the query may see. Padding is left out."""
    job, pruning, buffers = contents_of(context)
    ids = job.ids[first : min(stop, len(pruning.order))]
    if allows_all(job.row_filter):
        return len(ids)
    query = buffers.states[buffer, QUERY]
    buffers.launch_verified[0] += len(ids) // _ROWS_PER_VERIFICATION
    count = 0
    for at in range(len(ids)):
        count += allows(job.row_filter, query, ids[at])
    return count


@inline
def count_allowed_lanes(context: Any, buffer: int, first: int, n_lanes: int, lanes: int) -> int:
    """Count the set lanes that the filter allows, but not padding. Lane 0 is position `first`."""
    if count_allowed(context, buffer, first, first + n_lanes) == n_lanes:
        return _count_ones(lanes)
    count = 0
    while lanes:
        position, lanes = first + lowest_bit(lanes), lanes & (lanes - 1)
        count += count_allowed(context, buffer, position, position + 1)
    return count


@inline
def report(context: Any, buffer: int, count: int) -> None:
    """Give the collector the number of pairs that were counted for a buffer's query."""
    job, _, buffers = contents_of(context)
    add_count(job.collector, buffers.states[buffer, PART], buffers.states[buffer, QUERY], count)
