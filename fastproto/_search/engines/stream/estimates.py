"""What each way of streaming is expected to take."""

import math
from typing import Any, NamedTuple

from fastproto._jit.costs import COSTS
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.sorted_lists import LONGEST_SHORT_LIST
from fastproto._search.engine import Problem
from fastproto._search.engines import cost_model
from fastproto._search.engines.stream.coding import SAMPLED_ROWS
from fastproto._search.engines.stream.key_rows import MINIMA_PER_RANK
from fastproto._search.engines.stream.layout import (
    FEW_QUERIES,
    Layout,
    lay_out,
    lay_out_per_lane,
    lay_out_products,
    packed_rows_for,
    product_block,
    range_rows_for,
    range_rows_per_lane,
)
from fastproto._search.engines.stream.variants import (
    InnerProducts,
    QueryMajor,
    QueryPerLane,
    SingleQuery,
    Unscreened,
)
from fastproto._search.quantize.operations import FLOAT_PRODUCTS, INT16_PRODUCTS

_MOST_RANK_ACROSS, _FEWEST_QUERIES_ACROSS = 64, 4
_STEPS_TO_SUM_THE_LANES = 4  # What that adds to each inner product.


class Estimate(NamedTuple):
    variant: Any
    query_seconds: float
    call_seconds: float = 0.0  # Encoding the prototypes once.
    tries_integers: bool = False

    def seconds(self, problem: Problem) -> float:
        return self.call_seconds + problem.n_queries * self.query_seconds

    def layout(self, problem: Problem, rank: float) -> tuple[Layout, int]:
        """The layout and the number of threads, if the best `rank` keys hold every wanted pair."""
        rank = int(rank) if rank < problem.n_prototypes else 0
        if isinstance(self.variant, QueryPerLane):
            return lay_out_per_lane(problem, rank, self.seconds(problem), self.tries_integers)
        if isinstance(self.variant, InnerProducts):
            return lay_out_products(problem, rank, self.seconds(problem))
        in_tiles = isinstance(self.variant, QueryMajor)
        return lay_out(problem, rank, self.seconds(problem), self.tries_integers, in_tiles)


def _ranking_seconds(problem: Problem) -> float:
    """For one candidate. Long lists are sorted by buckets, so the cost stops growing with k."""
    return COSTS.stream_ranking * math.log2(2 * min(problem.k, LONGEST_SHORT_LIST))


def _verifying_seconds(problem: Problem, n_ranges: float, is_integer: bool) -> float:
    """For one query."""
    thousands = problem.width / 1000
    # Integer codes are coarser, and the more so the wider the rows.
    crowding = 1.1 + is_integer * (thousands + thousands**2)
    rounds = 1 + problem.is_ranked * math.log(n_ranges)
    verified = min(problem.n_prototypes, problem.k * crowding * rounds)
    return verified * (problem.metric.seconds_per_distance + _ranking_seconds(problem))


def _picking_seconds(problem: Problem, n_ranges: float, is_integer: bool) -> float:
    pruning = n_ranges * COSTS.stream_query + problem.n_prototypes * COSTS.stream_key
    return pruning + _verifying_seconds(problem, n_ranges, is_integer)


def _in_tiles(problem: Problem, is_integer: bool) -> Estimate:
    count, n_queries, width = problem.n_prototypes, problem.n_queries, problem.width
    encoding = COSTS.stream_row + width * COSTS.stream_cell
    packed_rows = packed_rows_for(n_queries, width, FLOAT_PRODUCTS.panel_lanes(problem.target))
    n_ranges = count / range_rows_for(count, n_queries, problem.k, packed_rows)
    seconds = _picking_seconds(problem, n_ranges, is_integer) + n_ranges * encoding
    operation = INT16_PRODUCTS if is_integer else FLOAT_PRODUCTS
    padding = round_up(n_queries, problem.target.tile_rows) / n_queries
    seconds += padding * cost_model.tile_seconds(operation, width, count, problem.target)
    if count > packed_rows and n_queries > FEW_QUERIES:  # Each block encodes them again.
        seconds += count * encoding / (2 * FEW_QUERIES)
    sampled = is_integer * 2 * SAMPLED_ROWS * n_ranges
    return Estimate(QueryMajor(), seconds, (count + sampled) * encoding, is_integer)


def _across(problem: Problem, rank: float, is_integer: bool) -> Estimate:
    count, width, target = problem.n_prototypes, problem.width, problem.target
    operation = INT16_PRODUCTS if is_integer else FLOAT_PRODUCTS
    encoding, lanes = COSTS.stream_row + width * COSTS.stream_cell, operation.panel_lanes(target)
    range_rows = range_rows_per_lane(count, width, lanes)
    n_ranges, range_tiles = count / range_rows, ceil_div(range_rows, target.tile_rows)
    tiles = (
        range_tiles * target.tile_rows * cost_model.tile_seconds(operation, width, lanes, target)
    )
    by_tiles = range_tiles > (rank - 1) * MINIMA_PER_RANK and not problem.has_sections
    compared = (range_tiles if by_tiles else range_rows) * rank + range_tiles
    seconds = n_ranges * (encoding + tiles / lanes + compared * COSTS.per_lane_keys / target.lanes)
    seconds *= round_up(problem.n_queries, lanes) / problem.n_queries
    seconds += n_ranges * COSTS.per_lane_query + rank * COSTS.per_lane_tile * (
        1 + math.log(n_ranges)
    )
    seconds += _verifying_seconds(problem, n_ranges, is_integer)
    sampled = is_integer * 2 * SAMPLED_ROWS * n_ranges
    return Estimate(QueryPerLane(), seconds, (count + sampled) * encoding, is_integer)


def _by_products(problem: Problem) -> Estimate:
    count, width = problem.n_prototypes, problem.width
    block = product_block(problem.n_queries, width)
    n_ranges = count / range_rows_for(count, block, problem.k, 0)
    steps = COSTS.product_step_ratio * (width / problem.target.lanes + _STEPS_TO_SUM_THE_LANES)
    each_row = steps * COSTS.tile_step + (COSTS.product_row + width * COSTS.single_cell) / block
    seconds = count * each_row + _picking_seconds(problem, n_ranges, False)
    return Estimate(InnerProducts(), seconds, COSTS.stream_screen)


def screened_variants(
    metric: Metric, n_queries: int, filters_first: bool = False
) -> tuple[Any, ...]:
    """Those that may be taken for up to so many queries.

    `QueryPerLane` cannot apply_filter out hidden rows.
    """
    if metric.is_product:
        return (InnerProducts(),)
    has_enough = n_queries >= _FEWEST_QUERIES_ACROSS or TUNING.stream_variant == "QueryPerLane"
    return (
        (QueryMajor(), SingleQuery(), QueryPerLane())
        if has_enough and not filters_first
        else (QueryMajor(), SingleQuery())
    )


def _kinds_of_code() -> tuple[bool, ...]:
    """Whether each is integer."""
    return (False, True) if TUNING.streams_integers is None else (TUNING.streams_integers,)


def across(problem: Problem, rank: float) -> Estimate:
    """With the queries across the lanes, in whichever codes are quicker."""
    variants = (_across(problem, rank, is_integer) for is_integer in _kinds_of_code())
    return min(variants, key=lambda each: each.seconds(problem))


def screened(problem: Problem, rank: float, filters_first: bool = False) -> Estimate:
    """The quickest way that has a screen, if the best `rank` keys hold every wanted pair."""
    if problem.metric.is_product:
        return _by_products(problem)
    variants = [_in_tiles(problem, is_integer) for is_integer in _kinds_of_code()]
    allowed = screened_variants(problem.metric, problem.n_queries, filters_first)
    may_go_across = any(type(variant) is QueryPerLane for variant in allowed)
    if may_go_across and rank < min(problem.n_prototypes, _MOST_RANK_ACROSS):
        variants.append(across(problem, rank))
    if not problem.has_sections:
        keys = problem.n_prototypes * (COSTS.single_row + problem.width * COSTS.single_cell)
        variants.append(Estimate(SingleQuery(), keys + _picking_seconds(problem, 1, False)))
    variants = [
        each for each in variants if type(each.variant).__name__ == TUNING.stream_variant
    ] or variants
    best = min(variants, key=lambda each: each.seconds(problem))
    return best._replace(call_seconds=best.call_seconds + COSTS.stream_screen)


def unscreened(problem: Problem) -> Estimate:
    count = problem.n_prototypes
    ranking = min(count, cost_model.ranking_changes(problem, count)) * _ranking_seconds(problem)
    return Estimate(Unscreened(), count * problem.metric.seconds_per_distance + ranking)
