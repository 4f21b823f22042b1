"""The scans on float32 and on integer codes: what each would cost, and how it is built."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fastproto._data.sampling import spread_sample
from fastproto._dense.norms import ABSOLUTE, LARGEST, SQUARES, Norm
from fastproto._jit import COSTS, TUNING, Array
from fastproto._search.engine import Engine, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.scan.packed import PackedShard
from fastproto._search.engines.screening import ScreeningEngine
from fastproto._search.problem import PlanningContext, Probe, Problem
from fastproto._search.quantize import integer_encodings as integer_encodings
from fastproto._search.quantize.encoding import Encoding, float_encoding, tile_operation
from fastproto._search.quantize.integer_encodings import Extent, IntegerFormat, integer_encoding
from fastproto._search.quantize.operations import Operation
from fastproto._search.quantize.packing import encoding_seconds

_SAMPLED_ROWS = 256
_FINE_HEADROOM = 4.0  # 16-bit codes can afford this many times the range that the prototypes need.
_BEYOND_SAMPLE = 1.2  # All the rows reach about this much further than the probe's sample does.
# The estimate no longer holds if the codes come out so coarse that this many times as many pass.
_MOST_EXTRA_CROWDING = 6.0
_MOST_CROWDING_BY_KEYS = 2.5  # as a multiple of that by distances
# Long tails spoil integer codes. Unless a probe has looked, these must promise to win by this much.
_RISK_WITHOUT_A_PROBE = 1.2


class Crowding(NamedTuple):
    """How many rows pass the screen for each true neighbour."""

    # When the threshold follows verified distances, the screen's slack counts once. When it follows
    # keys the slack counts twice: from a key to a distance, and back.
    by_distances: float
    by_keys: float
    # In a count: the rows whose keys cannot show whether they are inside the radius, per match.
    verified_per_match: float = 0.002


def _scan_plans(
    engine: Engine,
    problem: Problem,
    operation: Operation,
    crowding: Crowding,
    encode_seconds: float,
    build_seconds: float,
    allowance: float = math.inf,
) -> Iterator[SearchPlan]:
    """A plain scan, which counts by keys if it may, and for a self-search a symmetric one.

    A query is given up once its candidates have taken `allowance` seconds, or made its task too
    long.
    """
    count = problem.n_prototypes
    k = problem.k
    tiles = cost_model.tile_seconds(operation, problem.width, count, problem.target)
    verification = cost_model.verification_seconds(problem.metric)
    changes = cost_model.ranking_changes(problem, count)
    if not problem.is_ranked:  # Its thresholds never follow keys.
        crowding = crowding._replace(by_keys=crowding.by_distances)
    fixed = (
        COSTS.query
        + encode_seconds
        + changes * COSTS.ranking
        + cost_model.neighbor_seconds(problem)
    )
    candidate_seconds = COSTS.candidate + verification
    extra_candidates = 2 * k * (crowding.by_distances - 1)
    # The more that keys let through, the more often a buffer fills and has its best verified.
    per_change = min(crowding.by_keys, _MOST_CROWDING_BY_KEYS * crowding.by_distances)
    offering = min(count, changes * per_change) * COSTS.candidate
    verified = k * (crowding.by_distances + math.log(crowding.by_keys / crowding.by_distances))

    def plan(seconds: float, build_seconds: float, symmetric: bool) -> SearchPlan:
        queries_per_task = 2 * TUNING.symmetric_block_rows if symmetric else TUNING.block_rows
        affordable = min(allowance, TUNING.step_seconds / queries_per_task) / candidate_seconds
        return SearchPlan(
            engine,
            seconds,
            build_seconds,
            cost_model.tiled_call_seconds(problem, operation, seconds),
            symmetric=symmetric,
            extra_candidates=extra_candidates,
            candidate_seconds=candidate_seconds,
            candidate_budget=cost_model.candidate_budget(problem, affordable, extra_candidates),
        )

    if problem.may_count_by_keys:
        n_verified = k * crowding.verified_per_match
        panels_with_matches = min(k, count / operation.panel_lanes(problem.target))
        seconds = COSTS.query + encode_seconds + tiles + n_verified * candidate_seconds
        seconds += panels_with_matches * COSTS.counted_panel
        counting = plan(seconds, build_seconds, symmetric=False)
        yield counting._replace(counts_by_keys=True, extra_candidates=n_verified)
    else:
        seconds = fixed + tiles + offering + min(count, verified) * verification
        yield plan(seconds, build_seconds, symmetric=False)
    if problem.is_self:
        # Each pair of blocks opens its queries' buffers again, and verifies its own survivors.
        blocks = max(8 * problem.workers, count / TUNING.symmetric_block_rows)
        verified += problem.is_ranked * k * crowding.by_distances * math.log(blocks)
        seconds = fixed + COSTS.symmetric_tile_ratio * tiles + min(count, verified) * verification
        seconds += COSTS.symmetric_candidate_ratio * offering
        # Every tile's sums are stored, to be compared with the thresholds of both sides.
        pairs_per_tile = operation.tile_height(problem.target) * operation.panel_lanes(
            problem.target
        )
        seconds += count / (2 * pairs_per_tile) * COSTS.symmetric_tile
        seconds += blocks * (COSTS.reopen_query + k * COSTS.reopen_neighbor)
        yield plan(seconds, build_seconds + blocks * COSTS.call, symmetric=True)


def _packed_from_sample(encoding: Encoding | None, rows: Array, workers: int) -> PackedShard | None:
    """Codes with range to spare can be fitted to a sample, which saves a pass over the rows."""
    shard = encoding and PackedShard(encoding, rows, workers)
    return shard if shard and shard.covers_all_rows else None


class FloatScan(ScreeningEngine):
    name = "float32"
    is_fallback = True
    takes_own_steps = True

    def plans(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        encode_seconds = encoding_seconds(problem.width)
        setup = cost_model.python_seconds(problem, COSTS.float_scan_setup)
        ties = context.probe.ties_per_neighbor if context.probe else 1.0
        operation = tile_operation(problem.norm)
        crowding = Crowding(1.02 * ties, 1.04 * ties)
        build_seconds = setup + problem.n_prototypes * encode_seconds
        for plan in _scan_plans(self, problem, operation, crowding, encode_seconds, build_seconds):
            yield plan._replace(settings=context.may_decline, build_key=context.may_decline)

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        return 4 * width * (1 + plan.symmetric) + 40

    def build_on(
        self, plan: SearchPlan, norm: Norm, rows: Array, workers: int
    ) -> PackedShard | None:
        if len(rows) > 4 * _SAMPLED_ROWS:
            guess = float_encoding(norm, spread_sample(rows, _SAMPLED_ROWS), 1)
            if shard := _packed_from_sample(guess, rows, workers):
                return shard
        encoding = float_encoding(norm, rows, workers, may_decline=plan.settings)
        return encoding and PackedShard(encoding, rows, workers)


class _CodeRange(NamedTuple):
    """What a plan asks of integer codes."""

    headroom: float  # How many times the prototypes' extent they cover, to hold the queries too.
    least_scale: float = 0.0  # The engine declines, rather than build coarser codes than this.


def _least_scale(norm: Norm, encoding: Encoding, probe: Probe, expected: Crowding) -> float:
    """Rows that the sample missed may be far out, and force coarser codes than were planned for."""
    slack_at_scale_one = (
        integer_encodings.typical_slack(norm, encoding, False) * encoding.bound.scale
    )
    most_slack = probe.slack_for(_MOST_EXTRA_CROWDING * expected.by_distances)
    least_scale = slack_at_scale_one / most_slack if most_slack else math.inf
    # Whole numbers lose nothing at a scale of 1 or more.
    return min(least_scale, 1.0 if probe.extent.is_whole else math.inf, encoding.bound.scale / 2)


class IntegerScan(ScreeningEngine):
    takes_own_steps = True

    def __init__(self, name: str, formats: Mapping[int, IntegerFormat]) -> None:
        """`formats` has one for each kind of norm that the engine serves."""
        self.name = name
        self._formats = formats

    def bounds(self, norm: Norm) -> bool:
        return norm.kind in self._formats

    def expected_codes(
        self, problem: Problem, context: PlanningContext
    ) -> tuple[Crowding, _CodeRange] | None:
        """How well its codes would screen, and the range to build. None if they cannot be used."""
        norm = problem.norm
        probe = context.probe
        form = self._formats[norm.kind]
        if probe and (encoding := integer_encoding(form, norm, probe.extent, probe.headroom)):
            slack = integer_encodings.typical_slack(norm, encoding, probe.extent.is_whole)
            slack *= _BEYOND_SAMPLE
            crowding = Crowding(*map(probe.candidates_per_neighbor, (slack, 2 * slack)))
            if problem.may_count_by_keys:
                crowding = crowding._replace(verified_per_match=probe.verified_per_match(slack))
            headroom = probe.headroom if form.is_coarse else _FINE_HEADROOM
            least_scale = (
                0.0 if context.is_forced else _least_scale(norm, encoding, probe, crowding)
            )
            return crowding, _CodeRange(headroom, least_scale)
        # With no look at the data, only 16-bit codes can be trusted to be fine enough.
        if (probe or form.is_coarse) and not context.is_forced:
            return None
        return Crowding(1.1, 1.2, verified_per_match=0.1), _CodeRange(_FINE_HEADROOM)

    def encoding_for(
        self, code_range: _CodeRange, norm: Norm, rows: Array, workers: int
    ) -> Encoding | None:
        """Codes that cover all the rows. None if those would be coarser than was planned."""
        extent = Extent.of(norm, rows, workers)
        encoding = integer_encoding(self._formats[norm.kind], norm, extent, code_range.headroom)
        return encoding if encoding and encoding.bound.scale >= code_range.least_scale else None

    def plans(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        probe = context.probe
        form = self._formats[problem.norm.kind]
        if form.operation.is_matrix and not (problem.target.has_matrix_unit or context.is_forced):
            return
        if (expected := self.expected_codes(problem, context)) is None:
            return
        crowding, code_range = expected
        encode_seconds = encoding_seconds(problem.width) * COSTS.integer_encoding_ratio
        passes = COSTS.measured_encoding_ratio if form.is_coarse else 1
        build_seconds = cost_model.python_seconds(problem, COSTS.integer_scan_setup)
        build_seconds += problem.n_prototypes * encode_seconds * passes
        allowance = cost_model.WASTE_ALLOWED * context.fallback_seconds
        operation = form.operation
        for plan in _scan_plans(
            self, problem, operation, crowding, encode_seconds, build_seconds, allowance
        ):
            yield plan._replace(
                query_seconds=plan.query_seconds * (1.0 if probe else _RISK_WITHOUT_A_PROBE),
                settings=code_range,
                build_key=code_range.least_scale > 0,
            )

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        return 2 * width * (1 + plan.symmetric) + 24

    def build_on(
        self, plan: SearchPlan, norm: Norm, rows: Array, workers: int
    ) -> PackedShard | None:
        form = self._formats[norm.kind]
        if not form.is_coarse and len(rows) > 4 * _SAMPLED_ROWS:
            sampled = Extent.of(norm, spread_sample(rows, _SAMPLED_ROWS), 1)
            guess = integer_encoding(form, norm, sampled, plan.settings.headroom)
            if shard := _packed_from_sample(guess, rows, workers):
                return shard
        encoding = self.encoding_for(plan.settings, norm, rows, workers)
        return encoding and PackedShard(encoding, rows, workers)


FLOAT32 = FloatScan()
INT16 = IntegerScan("int16", {SQUARES: integer_encodings.INT16})
INT8 = IntegerScan("int8", {SQUARES: integer_encodings.INT8})
MATRIX = IntegerScan("matrix", {SQUARES: integer_encodings.MATRIX})
NARROW = IntegerScan(
    "narrow",
    {
        SQUARES: integer_encodings.NARROW_SQUARES,
        ABSOLUTE: integer_encodings.NARROW_ABSOLUTE,
        LARGEST: integer_encodings.NARROW_LARGEST,
    },
)
