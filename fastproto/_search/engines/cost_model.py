"""The parts of an estimate that several engines share. `_jit/tuning.py` has the constants."""

import math

from fastproto._jit import COSTS
from fastproto._jit.run import round_up
from fastproto._jit.target import Target
from fastproto._metrics.metric import Metric
from fastproto._search.problem import Problem
from fastproto._search.quantize.operations import Operation

# A screen may waste this share of the fallback's time on a query before it gives the query up.
WASTE_ALLOWED = 0.3
_STEPS_TO_START_A_TILE = 3  # Adding the biases and comparing with the thresholds.
_STEPS_THROUGH_MEMORY = 4  # More for the matrix unit, whose sums must be stored to be compared.


def ranking_changes(problem: Problem, n_prototypes: int) -> float:
    """How often the collector keeps a pair, when so many prototypes come in random order."""
    return problem.k * (1 + problem.is_ranked * math.log(max(1.0, n_prototypes / problem.k)))


def verification_seconds(metric: Metric) -> float:
    """The exact distance to a candidate, whose row has to be fetched."""
    return COSTS.verification + COSTS.verification_ratio * metric.seconds_per_distance


def neighbor_seconds(problem: Problem) -> float:
    """One query's k exact distances. No screen pays once k is a large share of the rows."""
    return problem.k * COSTS.neighbor_ratio * problem.metric.seconds_per_distance


def tile_seconds(operation: Operation, width: int, n_prototypes: int, target: Target) -> float:
    """One query's share of the tiles over these prototypes."""
    cost = operation.cost(target)
    steps = operation.steps(width) * cost + _STEPS_TO_START_A_TILE * min(cost, 1.0)
    steps += _STEPS_THROUGH_MEMORY * operation.is_matrix
    padded = round_up(n_prototypes, operation.panel_lanes(target))
    return padded * steps * COSTS.tile_step / target.lanes


def python_seconds(problem: Problem, seconds: float) -> float:
    """Time in Python as one thread's time, since all the other threads wait for it."""
    return seconds * problem.workers


def tiled_call_seconds(problem: Problem, operation: Operation, query_seconds: float) -> float:
    """A tiled search's fixed cost. A tile takes as long for one query as for a full row panel."""
    missing_queries = max(0, operation.tile_height(problem.target) - problem.n_queries)
    return python_seconds(problem, COSTS.call) + missing_queries * query_seconds


def candidate_budget(problem: Problem, affordable: float, extra_candidates: float) -> float:
    """The candidates that a query may verify: those affordable, or well over those expected."""
    expected = ranking_changes(problem, problem.n_prototypes) + min(extra_candidates, affordable)
    return max(affordable, 2 * expected + 32)
