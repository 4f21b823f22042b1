"""The one search: shards of prototypes against chunks of queries, each step of bounded size."""

from typing import NamedTuple

import numpy as np

from fastproto._engines import catalogue, planner
from fastproto._engines.best import Best
from fastproto._engines.engine import Engine, Tactics
from fastproto._engines.metric import Metric
from fastproto._engines.plans import FORCED, RECORDS, Plan
from fastproto._engines.scan import Scan
from fastproto._engines.screens import spread_indices
from fastproto._engines.table import Table, is_mapped
from fastproto._jit.memory import Array
from fastproto._jit.run import Run, ceil_div
from fastproto._jit.tuning import TUNING
from fastproto._kernels.collect import Job
from fastproto._kernels.exact import COSINE
from fastproto._kernels.rows import as_rows

# With few queries, a shard that is not kept should stay in cache between its making and its use.
_SHARD_BYTES_PER_QUERY = 2**16


class _Shard(NamedTuple):
    rows: Array
    ids: Array
    engine: Engine


class _Request(NamedTuple):
    best: Best
    queries: Table
    skip: Array | None
    chosen: Array | None = None  # The queries to search for, if not all.

    @property
    def size(self) -> int:
        return len(self.queries if self.chosen is None else self.chosen)


class Searcher:
    """Searches a table's rows, or those of them in `members`.

    A row is reported by its entry in `ids`, or else its index, and ties go to the lower.
    With `keep`, prepared shards stay for the next call, unless they come from a large memory map.
    """

    def __init__(
        self,
        table: Table,
        metric: Metric,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        keep: bool,
    ) -> None:
        self.table, self.metric, self.members, self._ids = table, metric, members, ids
        too_large = is_mapped(table.values) and 8 * table.values.size > TUNING.shard_bytes
        self._keep, self._calls = keep and not too_large, 0
        self._shards: dict[tuple[str, range, bool], _Shard] = {}
        self._tactics: dict[tuple[object, ...], Tactics] = {}

    def __len__(self) -> int:
        return len(self.table if self.members is None else self.members)

    def improve(self, best: Best, queries: Table, skip: Array | None, run: Run) -> None:
        """Offer every prototype to each query's list, except the one whose index it skips."""
        request = _Request(best, queries, skip)
        self._cover(range(len(self)), request, self._plan(request, run), run)
        queries.checked = True

    def _problem(self, count: int, request: _Request, run: Run) -> planner.Problem:
        k = min(request.best.scores.shape[1], count)
        return planner.Problem(
            self.metric.norm, count, request.size, k, request.best.sign, run.workers
        )

    def _plan(self, request: _Request, run: Run) -> Tactics:
        """A kept index expects as many calls again as it has had, so it earns costlier engines."""
        self._calls += self._keep
        problem, queries = self._problem(len(self), request, run), request.queries
        is_self = self.members is None and queries.is_same(self.table)
        key = (
            problem.queries.bit_length(),
            *problem[3:],
            is_self,
            self._calls.bit_length(),
            FORCED.get(),
        )
        if (tactics := self._tactics.get(key)) is None:

            def sample(count: int, of_queries: bool, passed: int) -> Array:
                rows = spread_indices(len(queries if of_queries else self), count, passed)
                block = queries.block(rows, run) if of_queries else self._block(rows, run)
                return self.metric.prepare(block, run.workers, queries=of_queries)

            built = {shard[0] for shard in list(self._shards)}
            problem = problem._replace(is_self=is_self, uses=max(1, self._calls), built=built)
            tactics = planner.choose(problem, sample, FORCED.get())
            if tactics.symmetric and self._shard_rows(tactics, len(self), len(self)) < len(self):
                tactics = planner.choose(problem._replace(is_self=False), sample, FORCED.get())
            if self._keep:
                self._tactics = dict(list(self._tactics.items())[-15:]) | {key: tactics}
        return tactics

    def _cover(self, rows: range, request: _Request, tactics: Tactics, run: Run) -> None:
        for span in run.spans(len(rows), self._shard_rows(tactics, len(rows), request.size)):
            part = rows[span]
            if rest := self._finish(part, request, tactics.share(len(part) / len(rows)), run):
                self._cover(part, *rest, run.without_progress())

    def _finish(
        self, rows: range, request: _Request, tactics: Tactics, run: Run
    ) -> tuple[_Request, Tactics] | None:
        """One shard, which is let go on return. Gives what is left for a plainer engine to do."""
        shard = self._shard(rows, tactics, run)
        if not len(failed := self._pass(shard, request, tactics, run)):
            return None
        rest = request._replace(chosen=failed)
        retry = planner.after_giving_up(self._problem(len(rows), rest, run), tactics)
        if retry.engine != tactics.engine:
            return rest, retry
        self._pass(shard, rest, retry, run.without_progress())
        return None

    def _pass(self, shard: _Shard, request: _Request, tactics: Tactics, run: Run) -> Array:
        """One shard against the queries. Returns those that its engine gave up on."""
        best, queries, skip, chosen = request
        norm, engine, k = self.metric.norm, shard.engine, best.scores.shape[1]

        def job_for(block: Array, lists: Best, which: slice | Array) -> Job:
            skipped = np.full(len(block), -1) if skip is None else skip[which]
            sides = as_rows(block), as_rows(shard.rows), shard.ids, skipped
            return Job(norm, *sides, best.sign, lists.scores[None], lists.indices[None])

        # Under the cosine metric a zero row is prepared differently as a query.
        symmetric = tactics.symmetric and not (norm.report == COSINE and shard.rows[:, -2].any())
        if symmetric and isinstance(engine, Scan):
            failed = [engine.search_self(job_for(shard.rows, best, slice(None)), tactics, run)]
        else:
            failed, step = [], self._chunk_rows(request, tactics, engine, run.workers)
            for chunk in run.spans(request.size, _even(request.size, step)):
                which = chunk if chosen is None else chosen[chunk]
                block = self.metric.prepare(queries.block(which, run), run.workers, queries=True)
                lists = best.part(which)
                failed.append(
                    chunk.start + engine.search(job_for(block, lists, which), tactics, run)
                )
                if chosen is not None:
                    best.scores[which], best.indices[which] = lists.scores, lists.indices
        given_up = np.concatenate(failed)
        for plans in RECORDS.get():
            plans.append(
                Plan(
                    engine.name,
                    len(shard.ids),
                    request.size,
                    queries.width,
                    k,
                    symmetric,
                    len(given_up),
                )
            )
        return given_up

    def _chunk_rows(self, request: _Request, tactics: Tactics, engine: Engine, workers: int) -> int:
        queries, norm = request.queries, self.metric.norm
        size = catalogue.bytes_per_row(tactics, norm) + 16 * request.best.scores.shape[1] + 64
        if request.chosen is not None or not queries.is_native:
            size += queries.width * queries.dtype.itemsize
        size += 8 * len(norm.scale) * self.metric.changes_rows
        # A scan takes its own bounded steps, and orders a large chunk to better effect.
        by_time = (
            np.inf if isinstance(engine, Scan) else TUNING.step_seconds * workers / tactics.seconds
        )
        return max(1, int(min(by_time, 2 * TUNING.chunk_bytes / size, 2**17)))

    def _shard_rows(self, tactics: Tactics, count: int, queries: int) -> int:
        table, norm = self.table, self.metric.norm
        copied = self.members is not None or not table.is_native
        size = (
            8 + catalogue.bytes_per_row(tactics, norm) + copied * table.width * table.dtype.itemsize
        )
        size += self.metric.changes_rows * 8 * len(norm.scale)
        budget = TUNING.kept_shard_bytes if self._keep else TUNING.shard_bytes
        if not self._keep and tactics.engine not in ("tree", "projection"):
            budget = min(budget, max(TUNING.stream_bytes, queries * _SHARD_BYTES_PER_QUERY))
        most = (
            min(budget // size, table.stream_rows) if tactics.engine == "direct" else budget // size
        )
        return _even(count, max(1, most))

    def _block(self, rows: slice | Array, run: Run) -> Array:
        return self.table.block(rows if self.members is None else self.members[rows], run)

    def _shard(self, rows: range, tactics: Tactics, run: Run) -> _Shard:
        key = tactics.engine, rows, tactics.basis is None or tactics.basis.serves_furthest
        if (shard := self._shards.get(key)) is None:
            span = slice(rows.start, rows.stop)
            ids = np.arange(rows.start, rows.stop) if self.members is None else self.members[span]
            prepared = self.metric.prepare(self._block(span, run), run.workers, queries=False)
            engine = catalogue.build(tactics, self.metric.norm, prepared, run.workers)
            ids = ids if engine.order is None else ids[engine.order]
            shard = _Shard(prepared, ids if self._ids is None else self._ids[ids], engine)
            if self._keep:
                self._shards[key] = shard
        return shard


def _even(total: int, most: int) -> int:
    """The step, at most `most`, that covers `total` without a small last piece."""
    return ceil_div(total, max(1, ceil_div(total, most)))
