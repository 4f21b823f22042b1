"""Refits the planner's constants to this machine, and checks the planner on other shapes.

fit     times every engine's plans on random shapes of every kind of data, and prints the values for
        fastproto/_jit/tuning.py under which the estimates come closest
check   on shapes that `fit` never sees, compares the planner's choice with the best forced engine
"""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import fair  # noqa: F401
import numpy as np
from datasets import KINDS, Data, Unavailable, of_kind
from scipy.optimize import least_squares
from timing import best_seconds, markdown

import fastproto as fp
from fastproto._data.table import Table
from fastproto._jit import tuning
from fastproto._jit.run import Run
from fastproto._jit.target import TARGET
from fastproto._jit.tuning import COSTS
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import NEAREST, Search
from fastproto._search.collectors.top_k import TopK
from fastproto._search.dataset import Dataset
from fastproto._search.engine import SearchPlan
from fastproto._search.filters import NO_FILTER
from fastproto._search.planner import engines

_FITTED_SEED, _CHECKED_SEED, _SHAPES_PER_KIND = 1, 4, 8
_HOPELESS = 4  # A plan whose estimate is this many times the best one's is not timed.
_PULL_TO_PRESENT_VALUES = 0.6  # It keeps a constant that few timings depend on where it is.


class Case(NamedTuple):
    name: str
    data: Data
    k: int


def _case(kind: str, data: Data, k: int) -> Case:
    (n, d), m = data.X.shape, len(data.queries)
    return Case(f"{kind} {n} x {m} x {d}, k = {k}", data, k)


def _with_large_k(seed: int) -> Iterator[Case]:
    """Shapes whose k is from a tenth of the rows to all of them."""
    random = np.random.default_rng([seed, 1])
    for kind in 2 * list(KINDS):
        n, d = np.exp(random.uniform(np.log([100, 16]), np.log([4000, 1500])))
        try:
            data = of_kind(kind, int(n), int(5e5 / n), int(d))
        except Unavailable:
            continue
        yield _case(kind, data, round(len(data.X) * random.uniform(0.1, 1)))


def _with_small_k(seed: int) -> Iterator[Case]:
    """Shapes that take from about a millisecond to a few tenths of a second."""
    random = np.random.default_rng(seed)
    for kind in KINDS:
        found = 0
        for _ in range(1000):
            n, m, d = np.exp(random.uniform(np.log([300, 20, 2]), np.log([2e5, 5e4, 800])))
            k = int(random.choice([1, 1, 5, 10, 10, 30, 100]))
            if not 3e7 < n * m * (d + 8) < 6e9 or max(n, m) * d > 3e7:
                continue
            try:
                data = of_kind(kind, int(n), int(m), int(d))
            except Unavailable:
                break
            (n, d), m = data.X.shape, len(data.queries)
            if n * m * (d + 8) < 3e10:
                yield _case(kind, data, k)
                if (found := found + 1) == _SHAPES_PER_KIND:
                    break


def cases(seed: int) -> Iterator[Case]:
    yield from _with_small_k(seed)
    yield from _with_large_k(seed)


@contextlib.contextmanager
def _scaled(name: str, factor: float) -> Iterator[None]:
    before = getattr(COSTS, name)
    setattr(COSTS, name, before * factor)
    with tuning.override():  # It forgets the estimates that were made before, and those made here.
        yield
    setattr(COSTS, name, before)


def _is_emulated(engine: str) -> bool:
    return not {"int8": TARGET.has_int8_dots, "matrix": TARGET.has_matrix_unit}.get(engine, True)


def _total(plan: SearchPlan, n_queries: int) -> float:
    return plan.build_seconds + plan.call_seconds + n_queries * plan.query_seconds


def _observe(case: Case, names: list[str]) -> Iterator[tuple[str, float, float, np.ndarray]]:
    """For each plan: its engine, its time, its estimate, and the slope of that in each log."""
    rows = np.unique(case.data.X, axis=0)  # Searches leave out repeats before they plan.
    rows = np.random.default_rng(0).permutation(rows)
    queries, run, k = Table(case.data.queries, "queries"), Run(1), min(case.k, len(rows))
    dataset = Dataset(Table(rows, "rows"), Minkowski(rows.shape[1]))
    planner = dataset._scheduler._planner

    def new_search() -> Search:
        return Search(queries, TopK(len(queries), k, NEAREST).allocate(), NO_FILTER)

    problem = planner._problem(new_search(), len(rows), False, run)
    context = planner._context(problem, queries, run, True)

    def offers() -> list[SearchPlan]:
        fresh = problem._replace(metric=Minkowski(rows.shape[1]))  # A metric remembers its cost.
        return planner._offers(engines(), fresh, context, run)

    def search_by(plan: SearchPlan) -> None:
        dataset._scheduler._search_rows(new_search(), range(len(rows)), plan, run)

    plans = offers()
    estimates = np.array([_total(plan, len(queries)) for plan in plans])
    slopes = np.zeros((len(plans), len(names)))
    for column, name in enumerate(names):
        with _scaled(name, 1.05):
            slopes[:, column] = (
                [_total(plan, len(queries)) for plan in offers()] - estimates
            ) / 0.05
    for plan, estimate, slope in zip(plans, estimates, slopes, strict=True):
        if estimate < _HOPELESS * estimates.min() and not _is_emulated(plan.engine.name):
            with fp.record_plans() as passes:
                search_by(plan)
            if all(each.engine == plan.engine.name and not each.given_up for each in passes):
                seconds = best_seconds(partial(search_by, plan), budget=0.15)
                yield plan.engine.name, seconds, estimate, slope


def fit() -> None:
    names, seen = [field.name for field in dataclasses.fields(COSTS)], []
    for case in cases(_FITTED_SEED):
        seen += (found := list(_observe(case, names)))
        print(
            case.name,
            *(f"{e} {1e3 * t:.1f} ({1e3 * guess:.1f})" for e, t, guess, _ in found),
            sep="; ",
        )
    engines, seconds, estimates, slopes = map(np.array, zip(*seen, strict=True))

    def errors(logs: np.ndarray) -> np.ndarray:
        # An estimate is close to a sum of terms, each a product of constants.
        refitted = estimates + slopes @ np.expm1(logs)
        return np.log(np.maximum(refitted, 0.05 * estimates) / seconds)

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(errors(logs), _PULL_TO_PRESENT_VALUES * logs)

    before = np.zeros(len(names))
    logs = least_squares(residuals, before, loss="soft_l1", f_scale=0.2).x
    for name, factor in zip(names, np.exp(logs), strict=True):
        print(
            f"{name} = {getattr(COSTS, name) * factor:.2g}  # {factor:.2f} times the present value"
        )
    rows = (
        [engine, np.sum(engines == engine)]
        + [
            f"{np.exp(np.median(np.abs(errors(each)[engines == engine]))):.2f}"
            for each in (before, logs)
        ]
        for engine in np.unique(engines)
    )
    print(markdown(["engine", "timings", "median factor of error", "refitted"], rows))


def _seconds_with(engine: str | None, case: Case, to_beat: float = np.inf) -> float:
    call = partial(fp.nearest, case.data.queries, case.data.X, case.k)
    with fp.use_engine(engine):
        first = best_seconds(call, rounds=1)
        return first if first > 2 * to_beat else best_seconds(call, budget=0.2)


def check() -> None:
    regrets = []
    for case in cases(_CHECKED_SEED):
        with fp.record_plans() as plans:
            planned = _seconds_with(None, case)
        (n, d), m, forced = case.data.X.shape, len(case.data.queries), {}
        hopeless = {"direct": n * m * d > 3e7 and 10 * case.k < n, "tree": d > 64}
        hopeless |= {engine: True for engine in fp.ENGINES if _is_emulated(engine)}
        hopeless |= dict.fromkeys(("bits", "terms", "inverted"), True)  # They serve none of these.
        for engine in fp.ENGINES:
            if not hopeless.get(engine) and plans[0].prototypes > n / 2:  # Or it has the repeats.
                forced[engine] = _seconds_with(engine, case, planned)
        if forced:
            # The machine's speed drifts, so the planner's choice is timed again beside the best.
            best = min(forced, key=forced.__getitem__)
            planned = min(planned, _seconds_with(None, case))
            regrets.append(planned / forced[best])
            chosen = f"{plans[0].engine} {1e3 * planned:.1f} ms"
            print(f"{case.name}: {chosen}, {regrets[-1]:.2f} of {best}")
    summary = [len(regrets), f"{np.median(regrets):.2f}", f"{max(regrets):.2f}"]
    header = ["shapes", "median time over the best forced engine's", "worst", "above 1.3"]
    print(markdown(header, [[*summary, sum(regret > 1.3 for regret in regrets)]]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fp.warm_up()
    {"fit": fit, "check": check}[sys.argv[1]]()
