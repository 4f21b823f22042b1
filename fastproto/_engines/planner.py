"""Which engine a search uses. Engines differ in speed alone."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from fastproto._engines import costs, probe
from fastproto._engines.basis import Basis
from fastproto._engines.catalogue import INNER_SCREEN, INTEGER_SCREENS
from fastproto._engines.engine import Tactics
from fastproto._engines.integer import FORMATS, expected_slack, integer_design, is_coarse
from fastproto._engines.probe import Probe
from fastproto._engines.screens import difference_operation, scan_operation
from fastproto._jit.blas import one_blas_thread
from fastproto._jit.memory import Array
from fastproto._jit.target import TILE_ROWS
from fastproto._jit.tuning import TUNING
from fastproto._kernels.boxes import LEAF
from fastproto._kernels.exact import SQUARES, Norm
from fastproto._kernels.operations import NARROW_PRODUCTS, PRODUCTS

_TREE_FEATURES = 32
_RANKS = (31, 63, 127)  # With the tail, they fill whole panels and words.
_FITTED_ROWS = 1200
# A screen may waste this share of the plain scan's time on a query before it gives up.
_PATIENCE = 0.3


# (count, of the queries?, rows of the sequence to pass over) -> prepared rows
Sampler = Callable[[int, bool, int], Array]


class Problem(NamedTuple):
    norm: Norm
    size: int  # the number of prototypes
    queries: int
    k: int
    sign: float
    workers: int
    is_self: bool = False  # whether the queries are the prototypes
    uses: int = 1  # the calls that will share what is prepared
    built: Collection[str] = ()  # the engines that are prepared already

    @property
    def width(self) -> int:
        return len(self.norm.scale)


class _Option(NamedTuple):
    tactics: Tactics
    preparing: float


def _total(problem: Problem, option: _Option) -> float:
    tactics, queries = option.tactics, problem.queries
    preparing = 0.0 if tactics.engine in problem.built else option.preparing / problem.uses
    if tactics.engine == "direct":
        return queries * tactics.seconds
    # A tile takes as long for one query as for a full group.
    queries = queries if tactics.engine == "tree" else max(queries, TILE_ROWS)
    # Python's part of the work does not shrink with more threads, as the rest does.
    python = costs.CALL + costs.SET_UP[tactics.engine] * (preparing > 0) / problem.uses
    return python * problem.workers + preparing + queries * tactics.seconds


def _scans(
    problem: Problem, name: str, operation: int, crowding: float = 1.02, doubled: float = 1.04
) -> Iterator[_Option]:
    """`crowding` is for the screen's slack, and `doubled` for twice that."""
    norm, count, _, k = problem[:4]
    tiles, check = costs.tiles(operation, problem.width, count), costs.check(norm)
    records = costs.records(count, k)
    coding = costs.coding(problem.width, integer=name != "float32")
    preparing = count * coding * (1.7 if is_coarse(name, norm) else 1)
    fixed = costs.QUERY + coding + records * costs.RANKING

    def candidates(multiple: float, checks: float) -> float:
        return min(count, records * multiple) * costs.OFFER + min(count, checks) * check

    lazy = candidates(doubled, k * doubled)
    eager = candidates(crowding, records + k * crowding) + 0.5 * records * check
    tactics = Tactics(name, fixed + tiles + min(lazy, eager), eager < lazy, k * (crowding - 1) * 2)
    yield _Option(tactics, preparing)
    if problem.is_self:  # Every pair of blocks verifies its own survivors.
        blocks = max(8 * problem.workers, count / TUNING.symmetric_block_rows)
        checks = k * (doubled + crowding * math.log(blocks))
        seconds = fixed + 0.56 * tiles + candidates(crowding, checks) + blocks * (6e-8 + 1e-9 * k)
        yield _Option(
            tactics._replace(seconds=seconds, eager=False, symmetric=True),
            preparing + blocks * costs.CALL,
        )


def _integer_scans(problem: Problem, seen: Probe | None) -> Iterator[_Option]:
    for name in INTEGER_SCREENS:
        if (form := FORMATS.get((name, problem.norm.kind))) is None:
            continue
        coarse = is_coarse(name, problem.norm)
        if seen is None:
            if not coarse:  # 16-bit codes are almost always fine enough.
                yield from _scans(problem, name, form.operation, 1.1, 1.2)
        elif design := integer_design(name, problem.norm, seen.extent, seen.room):
            # All the rows will reach further than the sample does.
            slack = 1.2 * expected_slack(problem.norm, design, seen.extent.whole)
            crowding = seen.crowding(slack), seen.crowding(2 * slack)
            least = design.bound.scale / 2.5 if coarse else 0.0
            for tactics, preparing in _scans(problem, name, form.operation, *crowding):
                yield _Option(tactics._replace(least_scale=least, room=seen.room), preparing)


def _tree(problem: Problem, seen: Probe | None) -> _Option:
    norm, count, _, k = problem[:4]
    dimension = width = problem.width
    if seen is not None and problem.sign > 0:  # Boxes gain only in part from a low dimension.
        dimension = min(width, math.ceil(math.sqrt(1.4 * seen.dimension * width)))
    leaves = costs.tree_leaves(dimension, count, k)
    seconds = leaves * costs.tree_leaf(difference_operation(norm), width) + costs.coding(width)
    seconds += 1.1 * costs.records(min(count, int(leaves * LEAF)), k) * costs.RANKING
    seconds += costs.QUERY + k * costs.check(norm)
    return _Option(Tactics("tree", seconds), costs.tree_build(width, count))


def _ranks(width: int) -> list[int]:
    return [rank for rank in _RANKS if 2.5 * rank <= width] or [max(1, width // 2)]


def _fitting_seconds(width: int) -> float:
    return 2e-3 + _FITTED_ROWS * width * (8e-9 + 1.5e-10 * _ranks(width)[-1])


def _projections(problem: Problem, seen: Probe, sample: Array) -> Iterator[_Option]:
    norm, count, _, k = problem[:4]
    width, ranks = problem.width, _ranks(problem.width)
    if (basis := Basis.fit(norm, sample, ranks[-1])) is None:
        return
    operation = FORMATS[INNER_SCREEN, SQUARES].operation if INNER_SCREEN != "float32" else PRODUCTS
    for rank, (crowding, tail) in zip(ranks, seen.crowding_by_rank(basis, ranks), strict=True):
        candidates = min(count, k * crowding * (1.9 if operation == NARROW_PRODUCTS else 1.6))
        coding = 2 * costs.coding(width) + costs.tiles(PRODUCTS, width, rank + 1) + 2e-7
        seconds = coding + costs.tiles(operation, rank + 1, count) + 3 * k * costs.RANKING
        seconds += candidates * (2 * costs.OFFER + costs.byte_check(width))
        seconds += 4 * k * costs.check(norm)
        chosen = basis._replace(
            directions=basis.directions[:rank],
            has_tail=problem.sign < 0 or tail > 0.003,
            serves_furthest=problem.sign < 0,
        )
        yield _Option(
            Tactics("projection", seconds, True, candidates, room=seen.room, basis=chosen),
            count * coding,
        )


def after_giving_up(problem: Problem, tactics: Tactics) -> Tactics:
    """An engine that suits any data, unless these are too few to pay for preparing it."""
    seconds = tactics.seconds + 0.4 * problem.size * _each_check(problem, tactics)
    stubborn = _Option(tactics._replace(seconds=seconds, budget=math.inf, symmetric=False), 0.0)
    options = [*_plain_options(problem), stubborn]
    return min(options, key=lambda option: _total(problem, option)).tactics


def _each_check(problem: Problem, tactics: Tactics) -> float:
    is_byte = tactics.engine == "projection"
    return costs.OFFER + (costs.byte_check(problem.width) if is_byte else costs.check(problem.norm))


def _direct(problem: Problem) -> Tactics:
    ranking = 0.4 * costs.records(problem.size, problem.k) * costs.RANKING
    return Tactics("direct", problem.size * costs.pair(problem.norm) + ranking)


def _plain_options(problem: Problem) -> list[_Option]:
    return [
        _Option(_direct(problem), 0.0),
        *_scans(problem, "float32", scan_operation(problem.norm)),
    ]


def _with_budget(problem: Problem, tactics: Tactics, scan_seconds: float) -> Tactics:
    if tactics.engine in ("direct", "float32"):
        return tactics
    each, patience = _each_check(problem, tactics), _PATIENCE * scan_seconds
    if tactics.engine == "projection":  # Its own tiles take little of the allowance.
        patience *= 1.35
    elif tactics.engine == "tree":
        each = costs.tree_leaf(difference_operation(problem.norm), problem.width)
        patience = max(patience, min(4 * tactics.seconds, 2 * scan_seconds))
    expected = costs.records(problem.size, problem.k) + min(tactics.waiting, patience / each)
    return tactics._replace(budget=max(patience / each, 2 * expected + 32))


def choose(problem: Problem, sample: Sampler, forced: str | None = None) -> Tactics:
    """The cheapest tactics. It looks at the data only where the search is long enough to pay."""
    norm, width = problem.norm, problem.width
    if not forced and problem.queries * (direct := _direct(problem)).seconds < costs.CALL:
        return direct
    options = _plain_options(problem)
    scan_seconds, seen = options[1].tactics.seconds, None

    def pays(seconds: float) -> bool:
        least = min(_total(problem, option) for option in options)
        return least * problem.uses > 12 * seconds * problem.workers and problem.size >= probe.ROWS

    probing = 4e-4 + probe.ROWS * probe.QUERIES * costs.pair(norm) / 2
    if forced not in (None, "direct", "float32") or pays(probing):
        rows = sample(probe.ROWS, False, 0)
        if len(rows) > 2:
            queries = sample(probe.QUERIES, problem.queries >= probe.QUERIES, 0)
            seen = Probe(
                norm, rows, queries, problem.size, problem.k, problem.sign, problem.workers
            )
    options += _integer_scans(problem, seen)
    if width <= _TREE_FEATURES or forced == "tree":
        options.append(_tree(problem, seen))
    has_room = seen and width >= 2.5 * _RANKS[0] and _ranks(width)[-1] > 1.5 * seen.dimension
    promising = has_room and not forced and pays(_fitting_seconds(width))
    if seen and norm.kind == SQUARES and (promising or forced == "projection"):
        with one_blas_thread():
            options += _projections(problem, seen, _fitting_sample(sample))
    if forced:
        options = [each for each in options if each.tactics.engine == forced]
        options = options or _plain_options(problem)[1:]
    options = [each for each in options if each.tactics.symmetric is TUNING.symmetric] or options
    best = min(options, key=lambda option: _total(problem, option)).tactics
    return _with_budget(problem, best, scan_seconds) if TUNING.gives_up else best


def _fitting_sample(sample: Sampler) -> Array:
    """Mostly prototypes, but queries too, whose own directions the bound must also see."""
    rows = sample(_FITTED_ROWS * 3 // 4, False, probe.ROWS)  # Not the rows that will judge the fit.
    return np.concatenate([rows, sample(len(rows) // 3 + 1, True, probe.QUERIES)])
