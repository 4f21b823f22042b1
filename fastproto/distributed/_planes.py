"""Which queries can skip a whole block of prototypes, by the bound that the `clusters` engine uses.

For any unit vector u, a query x is at least u.x - max u.z from every row z of a block. Here u
points from the block's centre to that of the queries which share a home.
docs/proofs.md has the rounding.
"""

from collections.abc import Iterable

import numpy as np

from fastproto._data.sampling import spread_indices
from fastproto._data.table import Table
from fastproto._dense.norms import PLAIN, SQUARED, SQUARES, Norm
from fastproto._dense.tiles import LinearMap
from fastproto._jit import Array, Run
from fastproto._metrics.metric import ExactNorm, Metric

_SAMPLED_ROWS = 256
_MOST_PLANES = 16
_FEWEST_QUERIES = 32  # Fewer take less time to search for than a plane does to place.
_UNDERFLOW = 1e-140


def euclidean_norm(metric: Metric, *tables: Table) -> Norm | None:
    """The metric's norm between prepared rows, if the bound holds for it and these tables."""
    screen = metric.screen
    if not isinstance(screen, ExactNorm) or any(table.is_sparse for table in tables):
        return None
    return screen.norm if screen.norm.kind == SQUARES and screen.has_moderate_weights else None


def sample_of(table: Table, metric: Metric, run: Run) -> Array:
    """Some prepared prototypes. Their mean stands for the block's centre."""
    block = table.block(spread_indices(len(table), _SAMPLED_ROWS), run)
    return metric.prepare(block, run.workers, queries=False)


def _lengths(norm: Norm, cutoffs: Array) -> Array:
    """`Norm.length_of`."""
    if norm.report == PLAIN:
        return cutoffs
    return np.sqrt(cutoffs if norm.report == SQUARED else 2 * cutoffs)


@np.errstate(all="ignore")  # A floor that overflows is NaN, and rules nothing out.
def needs_block(
    queries: Table, homes: Array, cutoffs: Array, block: Table, metric: Metric, run: Run
) -> Array:
    """For each query, False only if no row of the block is within its cutoff.

    `homes` are small numbers from 0, which are the same for queries that lie together.
    """
    sizes = np.bincount(homes)
    largest = np.argsort(-sizes)[:_MOST_PLANES]
    largest = largest[sizes[largest] >= _FEWEST_QUERIES]
    norm = euclidean_norm(metric, queries, block)
    if norm is None or not len(largest) or cutoffs.min() == np.inf:
        return np.ones(len(queries), bool)

    def prepared(rows: Array) -> Array:
        return metric.prepare(queries.block(rows, run), run.workers, queries=True)

    sample = sample_of(block, metric, run)
    centre = sample.mean(axis=0, dtype=np.float64)
    members = [np.flatnonzero(homes == home) for home in largest]
    examples = [rows[spread_indices(len(rows), _FEWEST_QUERIES)] for rows in members]
    normals = np.array([prepared(rows).mean(axis=0, dtype=np.float64) for rows in examples])
    normals = (normals - centre) * norm.scale
    normals /= np.abs(normals).max(axis=1, keepdims=True)  # So that no square underflows.
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    heights_of = LinearMap(normals * norm.scale, centre)
    rounding = (len(centre) + 8) * 2.0**-50

    def reaches_of(pieces: Iterable[Array]) -> Array:
        return np.max([heights_of(piece, run.workers).max(axis=0) for piece in pieces], axis=0)

    def are_beyond(rows: Array, plane: int, reaches: Array) -> Array:
        own = prepared(rows)
        floors = heights_of(own, run.workers)[:, plane] - reaches[plane]
        errors = 2 * rounding * (np.abs(own - centre) * norm.scale).sum(axis=1) + _UNDERFLOW
        is_beyond = (floors - errors) * (1 - 2 * rounding) > _lengths(norm, cutoffs[rows])
        return is_beyond & np.isfinite(floors)

    # The whole block reaches at least as far as its sample, so most rows need no pass over it.
    is_needed = np.ones(len(queries), bool)
    reaches = reaches_of([sample])
    if any(are_beyond(rows, plane, reaches).any() for plane, rows in enumerate(examples)):
        pieces = (metric.prepare(each, run.workers, queries=False) for _, each in block.blocks(run))
        reaches = reaches_of(pieces)
        for plane, rows in enumerate(members):
            for span in run.spans(len(rows), queries.stream_rows):
                is_needed[rows[span]] = ~are_beyond(rows[span], plane, reaches)
    return is_needed
