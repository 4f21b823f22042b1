"""What a projection would cost, judged by fitting one to a sample."""

import math
from collections.abc import Iterator

import numpy as np

from fastproto._dense.norms import SQUARES, Norm
from fastproto._jit import COSTS, Array
from fastproto._jit.numpy_state import one_blas_thread
from fastproto._search.engine import SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.projection.basis import Basis
from fastproto._search.engines.projection.packed import ProjectedShard, ProjectionSettings
from fastproto._search.engines.screening import ScreeningEngine
from fastproto._search.problem import PlanningContext, Probe, Problem
from fastproto._search.quantize import integer_encodings as integer_encodings
from fastproto._search.quantize.integer_encodings import IntegerFormat
from fastproto._search.quantize.operations import FLOAT_PRODUCTS, INT16_PRODUCTS
from fastproto._search.quantize.packing import encoding_seconds

_RANKS = (31, 63, 95, 127)  # With the tail, each fills whole panels and words.
_LEAST_SAVING = 2.5  # A projection pays only if the rows are this many times as wide.
_LEAST_RANK_PER_DIMENSION = 1.5
_FITTED_ROWS = 1200
_LEAST_TAIL_SHARE = 0.003  # of the variance
# The projection's own tiles take little time, and a query that has had many candidates is mostly
# near its end. So it may waste more than other screens do.
_WASTE_ALLOWED = 3 * cost_model.WASTE_ALLOWED
# The flatter the rows look, the likelier they are to repay a fit. So it is counted at its full time
# only where the rank is this multiple of their dimension, and at less for flatter ones.
_DOUBTFUL_RANK_PER_DIMENSION = 2.0


def _ranks_for(width: int) -> list[int]:
    return [rank for rank in _RANKS if _LEAST_SAVING * rank <= width] or [max(1, width // 2)]


def _quickest_format(problem: Problem) -> IntegerFormat | None:
    """The projection's own looseness hides that of coarse codes, so speed alone decides."""
    target = problem.target
    # A few queries wait on memory, and do better with codes that have prefixes.
    if target.has_matrix_unit and problem.n_queries >= target.tile_rows:
        return integer_encodings.MATRIX
    if target.has_int8_dots:
        return integer_encodings.INT8
    if target.has_narrow_dots:
        return integer_encodings.NARROW_SQUARES
    return integer_encodings.INT16 if target.has_int16_dots else None


def _rank_quality(
    basis: Basis, ranks: list[int], problem: Problem, probe: Probe
) -> list[tuple[float, float]]:
    """For each rank: the candidates for each neighbour, and the tail's share of the variance."""
    qualities = []
    n_queries = len(probe.queries)
    rows = np.concatenate([probe.queries, probe.rows])
    vectors, lengths = basis.coordinates(problem.norm, rows, problem.workers)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = (lengths**2).astype(np.float32)
        for rank in ranks:
            prefixes = vectors[:, :rank]
            tails = np.sqrt(np.maximum(0, squares - np.einsum("ij,ij->i", prefixes, prefixes)))
            products = prefixes[:n_queries] @ prefixes[n_queries:].T
            products += problem.sign * np.outer(tails[:n_queries], tails[n_queries:])
            squared_bounds = squares[:n_queries, None] + squares[n_queries:] - 2 * products
            crowding = probe.candidates_under(
                np.sqrt(np.abs(squared_bounds), dtype=np.float64) / basis.scale
            )
            qualities.append((crowding, float(np.sum(tails**2) / (np.sum(squares) or math.inf))))
    return qualities


class Projection(ScreeningEngine):
    name = "projection"
    prefers_large_shards = True
    takes_own_steps = True

    def bounds(self, norm: Norm) -> bool:
        return norm.kind == SQUARES

    def plans(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        if not (context.is_forced or self._is_promising(problem, context)):
            return
        norm = problem.norm
        ranks = _ranks_for(problem.width)
        furthest = problem.sign < 0
        probe = context.probe  # A forced search has none if the rows are too few to learn from.
        # The bound must see the queries' own directions too. The probe's rows will judge the fit.
        sample = np.concatenate(context.embedded_samples(_FITTED_ROWS * 3 // 4, _FITTED_ROWS // 4))
        with one_blas_thread():
            if (basis := Basis.fit(norm, sample, ranks[-1], problem.workers)) is None:
                return
            unknown = [(float(problem.n_prototypes), 1.0)] * len(ranks)
            qualities = _rank_quality(basis, ranks, problem, probe) if probe else unknown
        for rank, (crowding, tail_share) in zip(ranks, qualities, strict=True):
            settings = ProjectionSettings(
                basis=basis._replace(directions=basis.directions[:rank]),
                has_tail=furthest or tail_share > _LEAST_TAIL_SHARE,
                serves_furthest=furthest,
                form=_quickest_format(problem),
                headroom=probe.headroom if probe else 1.0,
                projects_in_integers=problem.target.has_int16_dots,
            )
            yield self._plan(problem, settings, crowding, context.fallback_seconds)

    def _is_promising(self, problem: Problem, context: PlanningContext) -> bool:
        width = problem.width
        rank = _ranks_for(problem.width)[-1]
        if width < _LEAST_SAVING * _RANKS[0] or context.probe is None:
            return False
        per_cell = COSTS.fit_basis_cell + rank * COSTS.fit_basis_term
        is_flat = rank > _LEAST_RANK_PER_DIMENSION * context.probe.dimension
        seconds = COSTS.fit_basis + _FITTED_ROWS * width * per_cell
        risk = _DOUBTFUL_RANK_PER_DIMENSION * context.probe.dimension / rank
        return is_flat and context.can_afford(risk * seconds)

    def _plan(
        self, problem: Problem, settings: ProjectionSettings, crowding: float, fallback: float
    ) -> SearchPlan:
        count = problem.n_prototypes
        k = problem.k
        target = problem.target
        projected_width = len(settings.basis.directions) + 1
        operation = settings.form.operation if settings.form else FLOAT_PRODUCTS
        # The codes' own slack, and thresholds that start out open, let more through than the bound
        # does.
        candidates = min(count, k * crowding * (1.9 if operation.is_narrow else 1.6))
        candidate_seconds = (
            COSTS.candidate + COSTS.second_screen + problem.width * COSTS.second_screen_feature
        )
        encode_seconds = 2 * encoding_seconds(problem.width) + COSTS.project_row
        product = INT16_PRODUCTS if settings.projects_in_integers else FLOAT_PRODUCTS
        encode_seconds += cost_model.tile_seconds(product, problem.width, projected_width, target)
        tiles = cost_model.tile_seconds(operation, projected_width, count, target)
        seconds = encode_seconds + tiles * (
            COSTS.prefixed_tile_ratio if settings.prefix_width else 1
        )
        seconds += candidates * (COSTS.candidate + candidate_seconds)
        seconds += k * (3 * COSTS.ranking + 4 * cost_model.verification_seconds(problem.metric))
        setup = cost_model.python_seconds(problem, COSTS.projection_setup)
        affordable = _WASTE_ALLOWED * fallback / candidate_seconds
        return SearchPlan(
            self,
            seconds,
            build_seconds=setup + count * encode_seconds,
            call_seconds=cost_model.tiled_call_seconds(problem, operation, seconds),
            skips_check=problem.metric.is_euclidean,
            extra_candidates=candidates,
            candidate_seconds=candidate_seconds,
            candidate_budget=cost_model.candidate_budget(problem, affordable, candidates),
            settings=settings,
            build_key=(settings.serves_furthest, projected_width),
        )

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        return width + 8 * len(plan.settings.basis.directions) + 160

    def build_on(
        self, plan: SearchPlan, norm: Norm, rows: Array, workers: int
    ) -> ProjectedShard | None:
        return ProjectedShard.of(norm, rows, plan.settings, workers)


PROJECTION = Projection()
