"""CDW's errors: the published table beside ours, then CDW beside other nearest-neighbour rules.

Run as `python bench/cdw.py`, or name a table: `published`, `rivals`, `defaults` (settings around
the defaults, cross-validated on training data alone) or `memory` (a fit to MNIST).
"""

import math
import sys
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import Data, available
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import markdown

import fastproto as fp

# Test errors in %: Keysers, Paredes, Ney and Vidal, IbPRIA 2003, table 2.
PUBLISHED = {
    "all": {"monk1": 0.0, "dna": 4.7, "letter": 3.3},
    "mean": {"monk1": 16.7, "dna": 6.7, "letter": 24.1},
}
SETS = ("monk1", "dna", "letter", "usps", "optdigits", "wine", "heart", "liver", "german")
NCA_ROWS = 3_000  # NCA holds several n x n arrays: on all of Letter, 7 GB and many minutes.


class SampledNCA(NeighborhoodComponentsAnalysis):
    def fit(self, X: Any, y: Any) -> Any:
        return super().fit(X[:NCA_ROWS], y[:NCA_ROWS])


RIVALS = {
    "CDW": fp.CDWClassifier(),
    "1-NN": fp.KNeighborsClassifier(1),
    "standardised 1-NN": make_pipeline(StandardScaler(), fp.KNeighborsClassifier(1)),
    "NCA, 1-NN": make_pipeline(
        StandardScaler(), SampledNCA(random_state=0), fp.KNeighborsClassifier(1)
    ),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "sigmoid": {},
    "ratio": {"criterion": "ratio"},
    "sigmoid, learned prototypes": {"learn_prototypes": True},
    "ratio, learned prototypes": {"criterion": "ratio", "learn_prototypes": True},
    "sigmoid with beta = 40": {"beta": 40},
}
ALTERNATIVES: list[dict[str, Any]] = [
    {},
    {"criterion": "ratio"},
    *({"shrinkage": value} for value in (0, 0.3, 3)),
    *({"learning_rate": value} for value in (0.03, 0.1)),
    {"n_iter_no_change": 15},
]


def folds(X: Any, y: Any, count: int) -> Iterator[Data]:
    for train, test in StratifiedKFold(count, shuffle=True, random_state=1).split(X, y):
        yield Data(X[train], y[train], X[test], y[test])


def assess(model: Any, splits: list[Data]) -> tuple[float, float, float]:
    """(error in %, its standard error, seconds for one fit)."""
    wrong, seconds = [], 0.0
    for X, y, queries, answers in splits:
        start = time.perf_counter()
        model.fit(X, y)
        seconds += time.perf_counter() - start
        wrong += list(model.predict(queries) != answers)
    error = float(np.mean(wrong))
    return 100 * error, 100 * math.sqrt(error * (1 - error) / len(wrong)), seconds / len(splits)


def published(sets: dict[str, Data]) -> str:
    rows = []
    for prototypes, theirs in PUBLISHED.items():
        names = [name for name in theirs if name in sets]
        rows.append([f"**{prototypes}: published**", *(theirs[name] for name in names)])
        for label, options in VARIANTS.items():
            if prototypes == "mean" or label in ("sigmoid", "ratio"):
                model = fp.CDWClassifier(prototypes, **options)
                results = (assess(model, [sets[name]]) for name in names)
                cells = (f"{error:.1f} ± {spread:.1f}" for error, spread, _ in results)
                rows.append([f"{prototypes}, {label}", *cells])
    return markdown(["test error, %", *names], rows)


def rivals(sets: dict[str, Data]) -> str:
    rows, errors = [], []
    for name, data in sets.items():
        splits = [data] if data.queries is not None else list(folds(data.X, data.y, 10))
        results = [assess(model, splits) for model in RIVALS.values()]
        errors.append([error for error, _, _ in results])
        rows.append([name, *(f"{e:.1f} ± {s:.1f} ({t:.2g} s)" for e, s, t in results)])
    rows.append(["**mean**", *(f"{error:.2f}" for error in np.mean(errors, axis=0))])
    return markdown(["error, % (fit time)", *RIVALS], rows)


def defaults(sets: dict[str, Data]) -> str:
    splits, rows = [list(folds(X[:3000], y[:3000], 4)) for X, y, *_ in sets.values()], []
    for change in ALTERNATIVES:
        models = (fp.CDWClassifier(prototypes, **change) for prototypes in PUBLISHED)
        means = (np.mean([assess(model, each)[0] for each in splits]) for model in models)
        rows.append([change or "defaults", *(f"{mean:.2f}" for mean in means)])
    return markdown(["mean cross-validated error, %", *PUBLISHED], rows)


def memory(data: Data) -> str:
    fp.CDWClassifier(max_iter=1).fit(
        data.X[:5000], data.y[:5000]
    )  # So that compiling is not counted.
    rows = []
    for count in (15_000, 30_000, 60_000):
        tracemalloc.start()
        fp.CDWClassifier(max_iter=1).fit(data.X[:count], data.y[:count])
        rows.append([count, f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"])
        tracemalloc.stop()
    return markdown(["MNIST rows", "peak MB"], rows)


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        print(*map(memory, available("mnist").values()))
    elif found := available(*SETS):
        tables = {"published": published, "rivals": rivals, "defaults": defaults}
        for name in sys.argv[1:] or ("published", "rivals"):
            print(tables[name](found), end="\n\n", flush=True)
