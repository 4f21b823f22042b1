"""A shard's projections, packed for the tiles, with byte codes of its whole rows behind them.

Both sides go in k-d order, and each query starts at its *start panel*, among its likely neighbours.
Thresholds are then tight from the start, and similar queries verify the same rows while those are
in cache.
"""

from typing import NamedTuple

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._data.sampling import spread_sample
from fastproto._dense.norms import PLAIN, SQUARED, Norm
from fastproto._jit import Array
from fastproto._metrics.metric import EmbeddedQueries, ExactNorm
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.engine import SearchPlan
from fastproto._search.engines.candidates import SecondScreen
from fastproto._search.engines.projection.basis import Basis
from fastproto._search.engines.projection.projector import Projector
from fastproto._search.engines.scan.packed import PackedQueries, PackedShard
from fastproto._search.engines.tree.partition import Partition
from fastproto._search.job import Job
from fastproto._search.quantize import integer_encodings as integer_encodings
from fastproto._search.quantize.encoding import Encoding, float_encoding, underflow_slack
from fastproto._search.quantize.integer_encodings import Extent, IntegerFormat
from fastproto._search.quantize.packing import pack_bytes

_SAMPLED_ROWS = 256
_BYTE_SAMPLE = 64
# Codes that may wrap span this share of the greatest distance between sampled rows, as a radius.
_WRAPPING_RADIUS = 0.54
_NARROWEST_WITH_PREFIX, _WIDEST_PREFIX = 64, 48


class ProjectionSettings(NamedTuple):
    basis: Basis
    has_tail: bool
    serves_furthest: bool
    form: IntegerFormat | None  # of the projections' codes; None is float32
    headroom: float
    projects_in_integers: bool

    @property
    def prefix_width(self) -> int:
        """The strongest coordinates, which alone rule out most tiles. 0 if codes have no prefix."""
        width = len(self.basis.directions) + 1
        form = self.form
        can_stop_early = form is not None and form.is_coarse and not form.operation.is_matrix
        has_prefix = can_stop_early and not self.serves_furthest and width >= _NARROWEST_WITH_PREFIX
        return min(_WIDEST_PREFIX, width // 8 * 4) if has_prefix else 0  # In whole words.


def _encoding_for(vectors: Array, settings: ProjectionSettings, workers: int) -> Encoding | None:
    """Codes for the projected prototypes."""
    norm = Minkowski(vectors.shape[1]).norm
    form = settings.form
    if form is None:
        return float_encoding(norm, vectors, workers)
    if settings.serves_furthest:  # The queries' tails will be negated, so centre the codes on zero.
        extent = Extent.of(norm, vectors, workers, np.zeros(vectors.shape[1]))
        reach = np.maximum(extent.high, -extent.low)
        extent = extent._replace(low=-reach, high=reach)
    else:
        extent = Extent.of(norm, vectors, workers)
    # A 16-bit sum that wraps only looks nearer, which a nearest search's lower bound allows.
    # So its codes need only keep most pairs from wrapping, and can be finer.
    may_wrap = form.operation.is_narrow and not settings.serves_furthest
    if may_wrap:
        sample = spread_sample(vectors, _SAMPLED_ROWS).astype(np.float64)
        across = np.linalg.norm(sample - np.roll(sample[::-1], 3, axis=0), axis=1).max()
        extent = extent._replace(radius=min(extent.radius, _WRAPPING_RADIUS * across))
    encoding = integer_encodings.integer_encoding(form, norm, extent, settings.headroom)
    if encoding is None:
        return float_encoding(norm, vectors, workers)
    if may_wrap:
        encoding = encoding._replace(quantizer=encoding.quantizer._replace(longest=np.inf))
    return encoding._replace(prefix_width=settings.prefix_width)


def _second_screen(
    norm: Norm, rows: Array, order: Array, workers: int
) -> tuple[Encoding, SecondScreen] | None:
    """Byte codes of the whole rows. Rows that are bytes already become their own codes."""
    sample = spread_sample(rows, _BYTE_SAMPLE)
    looks_like_bytes = not norm.weighted and (sample == sample.clip(0, 255).round()).all()
    if looks_like_bytes and (encoding := integer_encodings.byte_encoding(norm, None)):
        codes, residuals = pack_bytes(encoding, as_rows(rows), workers, order)
        if not residuals.any():
            is_exact = norm.report in (PLAIN, SQUARED)
            bound = encoding.bound_for(residuals)
            return encoding, SecondScreen(bound, codes, is_exact, norm.report == SQUARED)
    if encoding := integer_encodings.byte_encoding(norm, Extent.of(norm, rows, workers)):
        codes, residuals = pack_bytes(encoding, as_rows(rows), workers, order)
        return encoding, SecondScreen(encoding.bound_for(residuals), codes)
    return None


class ProjectedShard(PackedShard):
    _projector: Projector
    _partition: Partition
    _margin: float  # The most distance that projecting any prototype may have lost.
    _byte_codes: tuple[Encoding, SecondScreen] | None

    @classmethod
    def of(
        cls, norm: Norm, rows: Array, settings: ProjectionSettings, workers: int
    ) -> "ProjectedShard | None":
        """Build a shard, or return None if some prototype has no code, as a bad one has not."""
        projector = Projector(
            norm,
            settings.basis,
            settings.has_tail,
            settings.prefix_width,
            settings.projects_in_integers,
        )
        vectors, errors, leading = projector(rows, workers)
        margin = errors.max() + underflow_slack(norm, settings.basis.scale) / settings.basis.scale
        if (
            not np.isfinite(margin)
            or (encoding := _encoding_for(vectors, settings, workers)) is None
        ):
            return None
        encoding = encoding._replace(
            bound=encoding.bound._replace(scale=encoding.bound.scale * settings.basis.scale)
        )
        partition = Partition(leading, workers)
        shard = cls(encoding, vectors, workers, partition.order)
        shard._projector = projector
        shard._partition = partition
        shard._margin = margin
        shard._byte_codes = _second_screen(norm, rows, partition.order, workers)
        return shard

    def _share_out(self, job: Job, plan: SearchPlan, workers: int) -> tuple[int, int]:
        """Avoid dividing the prototypes, since a part without the start panel prunes badly."""
        return job.share_out(plan.query_seconds, workers, least_queries=self._tile_height // 2 + 1)

    def _pack_queries(
        self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, workers: int
    ) -> PackedQueries:
        sign = job.collector.sign
        vectors, errors, leading = self._projector(embedded.rows, workers, tail_sign=sign)
        if errors.max() == np.inf:  # As it is for a query with a bad value.
            job.check_rows()
        order, likely_neighbors = self._partition.order_queries(leading, sign < 0, workers)
        queries = self._encode(job, embedded._replace(rows=vectors), order, plan, workers)
        pruning = queries.pruning._replace(margins=errors + self._margin, is_lower_bound=True)
        if self._byte_codes is not None:
            encoding, second = self._byte_codes
            codes, residuals = pack_bytes(encoding, as_rows(embedded.rows), workers)
            second = second._replace(
                bound=second.bound.widened(embedded.margin),
                is_exact=second.is_exact and isinstance(job.metric.screen, ExactNorm),
                queries=codes,
                error_scales=residuals,
            )
            pruning = pruning._replace(second=second)
        return queries._replace(pruning=pruning, start_panels=likely_neighbors // self._lanes)
