"""Searches that are too short to be worth planning: one compiled call checks, searches and votes.

The call runs the stream engine's task, with the usual metric, collector and filter. It makes the
job's record itself, since that takes microseconds in Python.

A radius search is the same call, with lists that start with the radius as their cutoff.

It words no error. If anything is amiss it returns None, and the caller takes the general path.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, raw_bytes
from fastproto._data.table import Table, in_range
from fastproto._dense.votes import Electorate, EqualVote, take_vote
from fastproto._jit import tuning
from fastproto._jit.costs import COSTS
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, PinnedKernel, task_rows
from fastproto._jit.threads import count_workers
from fastproto._jit.tuning import TUNING
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski
from fastproto._metrics.on_entries import reads_entries
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import LONGEST_SHORT_LIST, VACANT
from fastproto._search.collectors.top_k import ShortLists, SortedLists, merged_parts
from fastproto._search.engine import Problem
from fastproto._search.engines.direct import DIRECT
from fastproto._search.engines.stream import estimates
from fastproto._search.engines.stream.coding import WIDEST_ROWS
from fastproto._search.engines.stream.engine import STREAM, can_encode
from fastproto._search.engines.stream.layout import Layout
from fastproto._search.engines.stream.variants import Unscreened, stream
from fastproto._search.filters import ExcludedIds
from fastproto._search.job import KernelJob
from fastproto._search.overrides import BUILDING, FORCED_ENGINE, RECORDERS, Building

_NONE = np.empty(0, np.int64)
_QUERIES_THAT_REPAY_NO_BUILD, _PROTOTYPES_THAT_REPAY_NO_BUILD = 16, 64
_EXPECTED_MATCHES = 8  # for each query of a radius search, however long its list
_REHEARSING = Building.NOW
_BOOL, _INT32, _INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)


@Kernel
def _check_and_search(
    task: int,
    worker: int,
    queries: Array,
    rows: tuple[Array, Array],
    hidden: Array,
    metric: Any,
    sign: float,
    ceiling: float,
    layout: Layout,
    variant: Any,
    scratch: Array,
    lists: Any,
    failed: Array,
    vote: EqualVote | None,
) -> None:
    (prototypes, ids), (scores, found) = rows, lists
    k, width, (lot, part) = scores.shape[2], layout.width, divmod(task, layout.shares)
    no_sections = ids[:0]
    job = KernelJob(
        metric,
        lists,
        ExcludedIds(hidden),
        Rows(queries, queries.shape[1] // width, width),
        Rows(prototypes, prototypes.shape[1] // width, width),
        ids,
        sign,
        k,
        no_sections,
    )
    for query in task_rows(lot, layout.task_queries, len(queries)):
        for place in range(k):
            scores[part, query, place], found[part, query, place] = ceiling, VACANT
    is_sound = stream(task, worker, job, layout, variant, scratch)
    for query in task_rows(lot, layout.task_queries, len(queries)):  # Has any distance overflowed?
        is_sound &= -math.inf < scores[part, query, 0] and scores[part, query, k - 1] < math.inf
    if not is_sound:
        failed[0] = True
    elif vote is not None:
        for query in task_rows(lot, layout.task_queries, len(queries)):
            take_vote(vote, worker, scores[0, query], found[0, query])


@functools.cache
def _kernel_for(variant: str, lists: str, votes: bool) -> Kernel:
    """One for each set of argument types."""
    return PinnedKernel(_check_and_search)


class _Launch(NamedTuple):
    engine: str  # The one that the way taken is most like.
    wants_threads: bool
    kernel: Kernel
    lists: Any  # the collector's class
    n_tasks: int
    workers: int
    scratch_words: int
    result_shape: tuple[int, int, int]
    layout: Layout
    variant: Any


def _variants_for(metric: Metric, n_queries: int) -> tuple[Any, ...]:
    """Those that it may take for up to so many queries."""
    screened = estimates.screened_variants(metric, n_queries) if STREAM.applies(metric) else ()
    return screened if metric.is_product else (Unscreened(), *screened)


def _time_limit(problem: Problem, is_kept: bool) -> float:
    """The longest search that is not worth planning."""
    limit = TUNING.kept_fused_seconds if is_kept else TUNING.fused_seconds
    if not STREAM.applies(problem.metric):
        return limit / 2  # A plan has more to gain, since this has no screen.
    if not (limit and problem.is_ranked):  # A radius search is wasted if a list overflows.
        return limit
    if problem.n_prototypes <= _PROTOTYPES_THAT_REPAY_NO_BUILD:
        return TUNING.step_seconds
    if problem.n_queries <= _QUERIES_THAT_REPAY_NO_BUILD and not is_kept:
        return TUNING.step_seconds * STREAM.step_share
    return limit


@tuning.cached
def _launch_for(
    n_queries: int,
    k: int,
    is_ranked: bool,
    n_hidden: int,
    is_in_place: bool,
    votes: bool,
    workers: int,
    shape: tuple[int, int, float | None, bool, bool],
) -> _Launch | None:
    """None if the search is long enough to plan, or cannot be made. A p of None is the product."""
    n_rows, width, p, is_kept, copies_rows = shape
    if not (n_queries and 0 < k <= n_rows - n_hidden):
        return None
    metric = InnerProduct(width) if p is None else Minkowski(width, p)
    rank, n_kept = (k + n_hidden, k) if is_ranked else (math.inf, min(k, _EXPECTED_MATCHES))
    sizes = n_rows, n_queries, n_kept, NEAREST, workers
    problem = Problem(metric, *sizes, TUNING.plan_for, is_ranked=is_ranked)
    variants = [] if metric.is_product else [estimates.unscreened(problem)]
    variants += [estimates.screened(problem, rank)] if STREAM.applies(metric) else []
    expected = min(variants, key=lambda variant: variant.seconds(problem))
    seconds, variant = expected.seconds(problem), expected.variant
    copied_cells = ((not is_in_place) * n_queries + copies_rows * n_rows) * width
    is_large = 8 * copied_cells > TUNING.chunk_bytes or 16 * k * n_queries > TUNING.shard_bytes
    if is_large or seconds + copied_cells * COSTS.encode_cell > _time_limit(problem, is_kept):
        return None
    layout, workers = expected.layout(problem._replace(k=k), rank)
    lists = ShortLists if k <= LONGEST_SHORT_LIST else SortedLists
    # Threads that share the prototypes cannot vote, and a long list's vote is worth its own call.
    if votes and (layout.shares > 1 or lists is SortedLists):
        return None
    return _Launch(
        engine=(DIRECT if isinstance(variant, Unscreened) else STREAM).name,
        wants_threads=seconds >= 2 * TUNING.task_seconds,
        kernel=_kernel_for(type(variant).__name__, lists.__name__, votes),
        lists=lists,
        n_tasks=layout.n_tasks(n_queries),
        workers=workers,
        scratch_words=workers * layout.scratch_words,
        result_shape=(layout.shares, n_queries, k),
        layout=layout,
        variant=variant,
    )


class Shortcut:
    """For a table's rows, or those of them in `members`, as `Shards` describes."""

    __slots__ = ("_exact", "_ids", "_is_plain", "_members", "_rows", "_shape", "_table", "metric")

    def __init__(
        self, table: Table, metric: Metric, members: Array | None, ids: Array | None, keep: bool
    ) -> None:
        self._table, self.metric, self._members, self._ids = table, metric, members, ids
        self._rows: tuple[Array, Array] | None = None
        self._exact: Any = None  # The metric's record, if it has a shortcut.
        if table.width > WIDEST_ROWS or table.is_mostly_zeros:  # Even its norm would be large.
            return
        # A plain metric can leave the kernel to find any bad value, in the rows as they are.
        if (norm := metric.norm) is not None:
            is_plain, width, p = not (norm.weighted or metric.copies_rows), len(norm.scale), norm.p
        elif metric.is_product:
            is_plain, width, p = True, table.width, None
        else:
            return
        # Kept float16 rows count as copied, so that only a few are ever held as float32.
        is_ready = keep and not table.holds_halves
        copies_rows = not (is_ready or (is_plain and table.is_native and members is None))
        n_rows = table.values.shape[0] if members is None else len(members)
        self._exact, self._is_plain = norm or metric.exact, is_plain
        self._shape = n_rows, width, p, keep, copies_rows

    @property
    def n_rows(self) -> int:
        return len(self._table if self._members is None else self._members)

    @default_float_errors
    def _prepared(self, table: Table, rows: Array | None, queries: bool) -> Array | None:
        """The prepared rows' bytes. None if a value is bad, since preparing might hide that."""
        if queries and reads_entries(self.metric, table, self._table):
            return None
        values = table.native_values(rows)
        if not (self._is_plain or table.checked or in_range(values, 1)):
            return None
        return raw_bytes(self.metric.prepare(values, 1, queries=queries))

    def _prototypes(self) -> tuple[Array, Array] | None:
        """Their bytes and their ids, or None if they do not suit."""
        table, members, ids = self._table, self._members, self._ids
        if self._is_plain and table.is_native and members is None:
            raw: Array | None = raw_bytes(table.values)
        else:
            has_codes = self._is_plain or can_encode(self._exact)
            raw = self._prepared(table, members, False) if has_codes else None
        if members is not None:
            ids = members if ids is None else ids[members]
        if raw is not None:
            self._rows = raw, _NONE if ids is None else np.array(ids, _INT64)
        return self._rows

    def find(
        self,
        queries: Table,
        k: Any,
        sign: float,
        n_jobs: Any,
        progress: Any,
        hidden: Array = _NONE,
        electorate: Electorate | None = None,
        ceiling: float = math.inf,
    ) -> tuple[Array, Array] | None:
        """(m, k) distances and ids, from a public call's own arguments.

        `hidden` is as `ExcludedIds` has it, and in C order. With an `electorate`, only each query's
        first id is of use: it is the class number that won the vote. Rows whose scores are above
        the `ceiling` are left out, and the places that remain are VACANT.
        """
        exact, n_queries, n_hidden = self._exact, queries.values.shape[0], 1 if len(hidden) else 0
        if type(k) is not int and isinstance(k, np.integer):
            k = int(k)
        wants_no_bar = progress is None or progress is False
        if exact is None or type(k) is not int or not wants_no_bar or FORCED_ENGINE.get():
            return None
        shape, is_in_place = self._shape, self._is_plain and queries.is_native
        votes, ranks = electorate is not None, ceiling == math.inf
        launch = _launch_for(n_queries, k, ranks, n_hidden, is_in_place, votes, 1, shape)
        if launch and (launch.wants_threads or n_jobs is not None):
            workers = count_workers(n_jobs)
            launch = _launch_for(n_queries, k, ranks, n_hidden, is_in_place, votes, workers, shape)
        if launch is None or (rows := self._rows or self._prototypes()) is None:
            return None
        raw = raw_bytes(queries.values) if is_in_place else self._prepared(queries, None, True)
        if raw is None:
            return None

        engine, _, kernel, lists, n_tasks, workers, scratch_words, size, layout, variant = launch
        scores, ids, failed = np.empty(size), np.empty(size, _INT64), np.zeros(1, _BOOL)
        scratch, vote = np.empty(scratch_words, _INT32), electorate and electorate.vote_for(workers)
        given = raw, rows, hidden, exact, sign, ceiling
        record = tuple.__new__(lists, (scores, ids))
        kernel(n_tasks, workers, *given, layout, variant, scratch, record, failed, vote)
        if BUILDING.get() is _REHEARSING:  # Another size may take another way.
            for other in _variants_for(self.metric, n_queries):
                _check_and_search(0, 1, *given, layout, other, scratch, record, failed, vote)
        if failed[0]:
            return None
        for note_plan in RECORDERS.get():
            note_plan(engine, shape[0], n_queries, queries.width, k, False, 0)
        found = (scores[0], ids[0]) if size[0] == 1 else merged_parts(SortedLists(scores, ids))
        if sign < 0:
            np.negative(found[0], out=found[0])
        return found
