"""The tasks for each block of queries and each block of prototypes, which skip what they can.

A query can skip a block only once it has a cutoff. A radius is one. A top-k search gets one in a
first round, in which each query searches only its *home*: its own block in a self-search, and
otherwise the block with the nearest centre. Those centres must all be known before any search, so
they are used only if the blocks are in memory already. Blocks that are read as they are needed must
not all be held at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import NEAREST, Collector
from fastproto._search.dataset import Dataset, find_top_k
from fastproto.distributed._blocks import Blocks
from fastproto.distributed._planes import euclidean_norm, needs_block, sample_of
from fastproto.distributed._tasks import Lazy, later, merged, opaque

# search(queries, their extra, prototypes, their extra, only, *shared) fills a compact collector.
# `only` is as `Dataset.search` takes it.
BlockSearch = Callable[..., Collector]
_NO_HOME = -1
# Blocks are taken to be mixed unless their centres spread by this share of the rows' variance.
_LEAST_VARIANCE_SHARE = 0.1


class Side(NamedTuple):
    """The queries or the prototypes, and a value for each block that its searches need too."""

    blocks: Blocks
    extras: Sequence[Any]

    @property
    def arguments(self) -> list[tuple[Lazy, Any]]:
        return list(zip(self.blocks.tables, self.extras, strict=True))


class Skipping(NamedTuple):
    """What a nearest search needs in order to skip blocks."""

    metric: Lazy
    n_jobs: int
    radii: Sequence[Lazy] | None = None  # For each block of queries, in a radius search.


def _merge(first: Collector | None, second: Collector | None) -> Collector | None:
    """None stands for a block that was skipped."""
    return first.merge(second) if first and second else first or second


@np.errstate(all="ignore")
def _summary(table: Table, metric: Metric, n_jobs: int) -> tuple[Array, float] | None:
    """A block's centre, and its rows' variance about that."""
    if (norm := euclidean_norm(metric, table)) is None:
        return None
    sample = sample_of(table, metric, Run(n_jobs)).astype(np.float64)
    return sample.mean(axis=0), float((sample * norm.scale).var(axis=0).sum())


@np.errstate(all="ignore")
def _centres(metric: Metric, *summaries: tuple[Array, float] | None) -> Array | None:
    """None if the blocks' rows are too mixed for a home to mean anything."""
    known = [each for each in summaries if each]
    if (norm := euclidean_norm(metric)) is None or len(known) < len(summaries):
        return None
    centres, variances = map(np.array, zip(*known, strict=True))
    between = (centres * norm.scale).var(axis=0).sum()
    return centres if _LEAST_VARIANCE_SHARE * variances.mean() < between < np.inf else None


def _nearest_centres(queries: Table, centres: Array | None, metric: Metric, n_jobs: int) -> Array:
    homes = np.full(len(queries), _NO_HOME)
    if centres is not None and (norm := euclidean_norm(metric, queries)):
        run = Run(n_jobs)
        dataset = Dataset(Table(centres, "X"), Minkowski(len(norm.scale), scale=norm.scale))
        for span, block in queries.blocks(run):
            prepared = Table(metric.prepare(block, run.workers, queries=True), queries.name)
            homes[span] = find_top_k(dataset, prepared, 1, NEAREST, run)[1][:, 0]
    return homes


def _search_home(
    search: BlockSearch, homes: Array, number: int, *arguments: Any
) -> Collector | None:
    only = np.flatnonzero(homes == number)
    return search(*arguments[:4], only, *arguments[4:]) if len(only) else None


def _cutoffs(found: Collector | None, count: int) -> Array:
    return found.cutoffs(np.arange(count)) if found else np.full(count, np.inf)


def _search_unless_far(
    search: BlockSearch,
    homes: Array,
    number: int,
    cutoffs: Array,
    metric: Metric,
    n_jobs: int,
    *arguments: Any,
) -> Collector | None:
    queries, _, block, _ = arguments[:4]
    from_zero = homes + 1  # So that _NO_HOME is a number like any other.
    is_needed = needs_block(queries, from_zero, cutoffs, block, metric, Run(n_jobs))
    only = np.flatnonzero(is_needed & (homes != number))
    if number and not len(only):  # The first block always answers, so that some collector does.
        return None
    return search(*arguments[:4], None if len(only) == len(homes) else only, *arguments[4:])


def all_pairs(
    search: BlockSearch, asked: Side, held: Side, shared: Sequence[Any], skipping: Skipping | None
) -> list[Lazy]:
    """For each block of queries, its collectors from every block of prototypes, merged."""
    blocks = held.blocks
    is_self = asked.blocks is blocks
    are_large = len(blocks.outline) >= TUNING.least_skipped_rows * len(blocks.tables)
    may_pay = are_large and len(blocks.tables) > 1 and not blocks.outline.is_sparse
    if not (may_pay and skipping and (skipping.radii or is_self or blocks.are_in_memory)):
        return [
            merged(_merge, [later(search, *q, *p, None, *shared) for p in held.arguments])
            for q in asked.arguments
        ]

    metric, n_jobs, radii = skipping
    each_held = list(enumerate(held.arguments))
    summaries = [later(_summary, table, metric, n_jobs) for table in blocks.tables]
    centres = later(_centres, metric, *summaries)
    results = []
    for at, (q, span) in enumerate(zip(asked.arguments, asked.blocks.spans, strict=True)):
        others = each_held
        if radii:
            homes, first_round = opaque(np.broadcast_to(_NO_HOME, len(span))), []
        elif is_self:
            homes = opaque(np.broadcast_to(at, len(span)))
            first_round = [later(search, *q, *each_held[at][1], None, *shared)]
            others = each_held[:at] + each_held[at + 1 :]
        else:
            homes = later(_nearest_centres, q[0], centres, metric, n_jobs)
            each = [later(_search_home, search, homes, b, *q, *p, *shared) for b, p in each_held]
            first_round = [merged(_merge, each)]
        cutoffs = radii[at] if radii else later(_cutoffs, first_round[0], len(span))
        second_round = [
            later(_search_unless_far, search, homes, b, cutoffs, metric, n_jobs, *q, *p, *shared)
            for b, p in others
        ]
        results.append(merged(_merge, first_round + second_round))
    return results
