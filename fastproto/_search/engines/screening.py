"""The base of the engines whose screens bound a norm. They serve any metric that embeds in one."""

from fastproto._dense.norms import Norm
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.metric import EmbeddedQueries, Metric, QueryEmbedder
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan
from fastproto._search.job import Job


class ScreenedShard:
    """What such an engine has made of some embedded prototypes."""

    order: Array

    def search(self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run) -> Array:
        """`BuiltEngine.search`. It encodes `embedded`, and verifies the job's own rows."""
        raise NotImplementedError


class _Embedding(BuiltEngine):
    def __init__(self, shard: ScreenedShard, embed_queries: QueryEmbedder) -> None:
        self._shard, self._embed_queries, self.order = shard, embed_queries, shard.order

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        queries = self._embed_queries(job.queries, run.workers)
        return self._shard.search(job._replace(exact=queries.exact), queries, plan, run)


class ScreeningEngine(Engine):
    def bounds(self, norm: Norm) -> bool:
        """Whether its screen is valid for this norm."""
        return True

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        """`bytes_per_row`, for embedded rows of this width."""
        raise NotImplementedError

    def build_on(
        self, plan: SearchPlan, norm: Norm, rows: Array, workers: int
    ) -> ScreenedShard | None:
        """`build`, for embedded rows."""
        raise NotImplementedError

    def applies(self, metric: Metric) -> bool:
        return metric.screened_norm is not None and self.bounds(metric.screened_norm)

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        assert metric.screened_norm is not None
        return self.code_bytes(plan, len(metric.screened_norm.scale)) + metric.embedded_bytes

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        assert metric.screened_norm is not None
        embedded, embed_queries = metric.embed(rows, workers)
        shard = self.build_on(plan, metric.screened_norm, embedded, workers)
        return None if shard is None else _Embedding(shard, embed_queries)
