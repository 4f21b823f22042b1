"""Which of the stream's kernel variants can serve a search, and what each is expected to take."""

import math
from typing import NamedTuple

from fastproto._jit import COSTS, TUNING
from fastproto._jit.run import ceil_div, round_up
from fastproto._metrics.metric import ProductScreen, Screen, SectionScreen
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
from fastproto._search.engines.stream.products import InnerProducts
from fastproto._search.engines.stream.query_major import QueryMajor
from fastproto._search.engines.stream.single_query import SingleQuery
from fastproto._search.engines.stream.variants import EachSection, QueryPerLane, Unscreened
from fastproto._search.problem import Problem
from fastproto._search.quantize.operations import FLOAT_PRODUCTS, INT16_PRODUCTS

_MOST_RANK_PER_LANE = 64
_LONGEST_INSERTED_LIST = 16
_FEWEST_QUERIES_PER_LANE = 4
_STEPS_TO_SUM_THE_LANES = 4  # What that adds to each inner product.


class Choice(NamedTuple):
    variant: type  # The class of the variant's record.
    tries_integers: bool = False


class Estimate(NamedTuple):
    choice: Choice
    query_seconds: float
    call_seconds: float = 0.0  # Encoding the prototypes once.

    def seconds(self, problem: Problem) -> float:
        return self.call_seconds + problem.n_queries * self.query_seconds

    def layout(self, problem: Problem) -> tuple[Layout, int]:
        """The layout, and the number of threads."""
        variant, tries_integers = self.choice
        seconds = self.seconds(problem)
        if variant is EachSection:  # It needs a rank, however few the rows are.
            rows = max(problem.n_prototypes, _MOST_RANK_PER_LANE)
            problem = problem._replace(n_prototypes=rows, allows_parts=False)
        rank = int(_rank(problem)) if _rank(problem) < problem.n_prototypes else 0
        if variant in (QueryPerLane, EachSection):
            layout, workers = lay_out_per_lane(problem, rank, seconds, tries_integers)
        elif variant is InnerProducts:
            layout, workers = lay_out_products(problem, rank, seconds)
        else:
            layout, workers = lay_out(problem, rank, seconds, tries_integers, variant is QueryMajor)
        return layout._replace(filters_first=filters_first(problem) or None), workers


def filters_first(problem: Problem) -> bool:
    """Whether the filter may hide so many rows that it must be applied before keys are ranked."""
    return problem.max_excluded == math.inf


def _rank(problem: Problem) -> float:
    """How many of a query's best keys are sure to include every pair that is wanted."""
    if not problem.is_ranked:
        return math.inf
    return problem.k + (0 if filters_first(problem) else problem.max_excluded)


def _ranking_seconds(problem: Problem) -> float:
    """The time to rank one candidate. Bucket sorting stops that from growing with k."""
    return COSTS.stream_ranking * math.log2(2 * min(problem.k, _LONGEST_INSERTED_LIST))


def _verifying_seconds(problem: Problem, n_ranges: float, is_integer: bool) -> float:
    """The time to verify and rank one query's candidates."""
    thousands = problem.width / 1000
    # Integer codes are coarser, and the more so the wider the rows.
    crowding = 1.1 + is_integer * (thousands + thousands**2)
    rounds = 1 + problem.is_ranked * math.log(n_ranges)
    verified = min(problem.n_prototypes, problem.k * crowding * rounds)
    return verified * (problem.metric.seconds_per_distance + _ranking_seconds(problem))


def _selection_seconds(problem: Problem, n_ranges: float, is_integer: bool) -> float:
    pruning = n_ranges * COSTS.stream_query + problem.n_prototypes * COSTS.stream_key
    return pruning + _verifying_seconds(problem, n_ranges, is_integer)


def _query_major(problem: Problem, is_integer: bool) -> Estimate:
    count = problem.n_prototypes
    n_queries = problem.n_queries
    width = problem.width
    encoding = COSTS.stream_row + width * COSTS.stream_cell
    packed_rows = packed_rows_for(n_queries, width, FLOAT_PRODUCTS.panel_lanes(problem.target))
    n_ranges = count / range_rows_for(count, n_queries, problem.k, packed_rows)
    seconds = _selection_seconds(problem, n_ranges, is_integer) + n_ranges * encoding
    operation = INT16_PRODUCTS if is_integer else FLOAT_PRODUCTS
    padding = round_up(n_queries, problem.target.tile_rows) / n_queries
    seconds += padding * cost_model.tile_seconds(operation, width, count, problem.target)
    if count > packed_rows and n_queries > FEW_QUERIES:  # Each block encodes them again.
        seconds += count * encoding / (2 * FEW_QUERIES)
    sampled = is_integer * 2 * SAMPLED_ROWS * n_ranges
    return Estimate(Choice(QueryMajor, is_integer), seconds, (count + sampled) * encoding)


def _query_per_lane(problem: Problem, is_integer: bool) -> Estimate:
    rank = _rank(problem)
    count = problem.n_prototypes
    width = problem.width
    target = problem.target
    operation = INT16_PRODUCTS if is_integer else FLOAT_PRODUCTS
    encoding = COSTS.stream_row + width * COSTS.stream_cell
    lanes = operation.panel_lanes(target)
    range_rows = range_rows_per_lane(count, width, lanes)
    n_ranges = count / range_rows
    range_tiles = ceil_div(range_rows, target.tile_rows)
    tiles = (
        range_tiles * target.tile_rows * cost_model.tile_seconds(operation, width, lanes, target)
    )
    by_tiles = range_tiles > (rank - 1) * MINIMA_PER_RANK and not problem.n_sections
    compared = (range_tiles if by_tiles else range_rows) * rank + range_tiles
    seconds = n_ranges * (encoding + tiles / lanes + compared * COSTS.per_lane_keys / target.lanes)
    seconds *= round_up(problem.n_queries, lanes) / problem.n_queries
    seconds += n_ranges * COSTS.per_lane_query + rank * COSTS.per_lane_tile * (
        1 + math.log(n_ranges)
    )
    seconds += _verifying_seconds(problem, n_ranges, is_integer)
    sampled = is_integer * 2 * SAMPLED_ROWS * n_ranges
    return Estimate(Choice(QueryPerLane, is_integer), seconds, (count + sampled) * encoding)


def _inner_products(problem: Problem) -> Estimate:
    count, width = problem.n_prototypes, problem.width
    block = product_block(problem.n_queries, width)
    n_ranges = count / range_rows_for(count, block, problem.k, 0)
    steps = COSTS.product_step_ratio * (width / problem.target.lanes + _STEPS_TO_SUM_THE_LANES)
    each_row = steps * COSTS.tile_step + (COSTS.product_row + width * COSTS.single_cell) / block
    seconds = count * each_row + _selection_seconds(problem, n_ranges, False)
    return Estimate(Choice(InnerProducts), seconds)


def _each_section(problem: Problem, is_integer: bool) -> Estimate:
    lanes = FLOAT_PRODUCTS.panel_lanes(problem.target)
    rows = max(lanes, ceil_div(problem.n_prototypes, problem.n_sections))
    one = _query_per_lane(problem._replace(n_prototypes=rows, n_sections=0), is_integer)
    query_seconds = one.query_seconds * problem.sections_per_query
    return Estimate(
        Choice(EachSection, is_integer), query_seconds, one.call_seconds * problem.n_sections
    )


def _single_query(problem: Problem) -> Estimate:
    keys = problem.n_prototypes * (COSTS.single_row + problem.width * COSTS.single_cell)
    return Estimate(Choice(SingleQuery), keys + _selection_seconds(problem, 1, False))


def screened(problem: Problem, kind: type[Screen]) -> list[Estimate]:
    """An estimate for each variant that can serve this kind of screen, with each type of code."""
    codes = (False, True) if TUNING.streams_integers is None else (TUNING.streams_integers,)
    may_use_lanes = _rank(problem) < _MOST_RANK_PER_LANE and not filters_first(problem)
    if kind is ProductScreen:
        found = [_inner_products(problem)]
    elif kind is SectionScreen:
        found = [_each_section(problem, each) for each in codes if may_use_lanes]
    else:
        found = [_query_major(problem, each) for each in codes]
        has_queries = problem.n_queries >= _FEWEST_QUERIES_PER_LANE or TUNING.stream_variant
        if may_use_lanes and has_queries and _rank(problem) < problem.n_prototypes:
            found += [_query_per_lane(problem, each) for each in codes]
        if not problem.n_sections:
            found.append(_single_query(problem))
    forced = [each for each in found if each.choice.variant.__name__ == TUNING.stream_variant]
    return [e._replace(call_seconds=e.call_seconds + COSTS.stream_screen) for e in forced or found]


def unscreened(problem: Problem) -> Estimate:
    count = problem.n_prototypes
    ranking = min(count, cost_model.ranking_changes(problem, count)) * _ranking_seconds(problem)
    return Estimate(Choice(Unscreened), count * problem.metric.seconds_per_distance + ranking)
