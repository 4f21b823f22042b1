"""The base of the engines whose screens bound a norm. They serve any metric that embeds in one."""

from collections.abc import Iterable, Iterator

from fastproto._dense.norms import Norm
from fastproto._jit import COSTS, Array, Run
from fastproto._metrics.metric import EmbeddedQueries, Metric, NormScreen, QueryEmbedder
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan
from fastproto._search.job import Job
from fastproto._search.problem import PlanningContext, Problem


class ScreenedShard:
    """What such an engine has built on some embedded prototypes."""

    order: Array

    def search(self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run) -> Array:
        """`BuiltEngine.search`. It encodes `embedded`, and verifies the job's own rows."""
        raise NotImplementedError


def screen_of(metric: Metric) -> NormScreen:
    assert isinstance(metric.screen, NormScreen)
    return metric.screen


class _Embedding(BuiltEngine):
    def __init__(self, shard: ScreenedShard, embed_queries: QueryEmbedder) -> None:
        self._shard = shard
        self._embed_queries = embed_queries
        self.order = shard.order

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        queries = self._embed_queries(job.queries, run.workers)
        job = job if queries.exact is None else job._replace(exact=queries.exact)
        return self._shard.search(job, queries, plan, run)


class ScreeningEngine(Engine):
    """A subclass works on embedded rows alone, through the first four methods."""

    def bounds(self, norm: Norm) -> bool:
        """Whether this engine's codes can bound the norm."""
        return True

    def plans(self, problem: Problem, context: PlanningContext) -> Iterable[SearchPlan]:
        """`estimate`, without the time that embedding takes."""
        raise NotImplementedError

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        """`bytes_per_row`, for embedded rows of this width."""
        raise NotImplementedError

    def build_on(
        self, plan: SearchPlan, norm: Norm, rows: Array, workers: int
    ) -> ScreenedShard | None:
        """`build`, for embedded rows."""
        raise NotImplementedError

    def applies(self, metric: Metric, sign: float) -> bool:
        screen = metric.screen
        if not isinstance(screen, NormScreen) or (screen.is_lower_bound and sign != NEAREST):
            return False
        return self.bounds(screen.norm)

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        seconds = screen_of(problem.metric).embedded_bytes * COSTS.embedded_byte
        for plan in self.plans(problem, context):
            yield plan._replace(
                query_seconds=plan.query_seconds + seconds,
                build_seconds=plan.build_seconds + problem.n_prototypes * seconds,
            )

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        screen = screen_of(metric)
        return self.code_bytes(plan, len(screen.norm.scale)) + screen.embedded_bytes

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        screen = screen_of(metric)
        embedded, embed_queries = screen.embed(rows, workers)
        shard = self.build_on(plan, screen.norm, embedded, workers)
        return None if shard is None else _Embedding(shard, embed_queries)
