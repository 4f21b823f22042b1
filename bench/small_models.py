"""The errors and the fitting times of small models, with default settings.

`python bench/small_models.py` runs every section; name some to run only those. `picture` rewrites
docs/images/small-models.png.
"""

import importlib
import pickle
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fair  # noqa: F401
import numpy as np
from datasets import Data, available
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from timing import best_seconds, markdown

import fastproto as fp

SEEDS = range(3)
# The most test error, in %, for each number of prototypes, and for the local hull.
TARGETS = {
    "mnist": ({10: 1.7, 600: 1.35}, 1.5),
    "usps": ({10: 4.7, 200: 4.6}, 4.5),
    "letter": ({26: 7.5, 520: 2.6}, 3.2),
}
SETS = (*TARGETS, "optdigits", "dna", "monk1", "embeddings", "wine", "heart", "liver", "german")
_TUNING_ROWS = 4000


def error_of(model: Any, data: Data) -> float:
    """In %: on the test set or, where there is none, by five-fold cross-validation."""
    if data.queries is not None:
        return 100 * (1 - model.fit(data.X, data.y).score(data.queries, data.answers))
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(data.X, data.y)
    parts = (Data(data.X[rest], data.y[rest], data.X[held], data.y[held]) for rest, held in folds)
    return float(np.mean([error_of(model, part) for part in parts]))


def _search_seconds(data: Data) -> float:
    return best_seconds(lambda: fp.nearest(data.queries, data.X, 10), rounds=4)


def _measured(models: list[Any], data: Data) -> list[str]:
    """Means over some seeds' models: the error, the two times, and the pickled size."""
    found = []
    for model in models:
        began = time.perf_counter()
        model.fit(data.X, data.y)
        fitted = time.perf_counter()
        error = 100 * np.mean(model.predict(data.queries) != data.answers)
        seconds = fitted - began, time.perf_counter() - fitted
        found.append([error, *seconds, len(pickle.dumps(model)) / 1e6])
    errors = [each[0] for each in found]
    error, fit, predict, size = np.mean(found, axis=0)
    spread = f" ({min(errors):.2f} to {max(errors):.2f})" if len(models) > 1 else ""
    amounts = (fit, "s"), (predict, "s"), (size, "MB")
    return [
        f"{error:.2f}{spread}",
        *(f"{float(f'{value:.2g}'):g} {unit}" for value, unit in amounts),
    ]


_COLUMNS = ["data", "classifier", "test error, %", "fit", "predict", "saved size"]


def targets() -> str:
    rows = []
    for name, data in available(*TARGETS).items():
        by_count, for_hull = TARGETS[name]
        for count, target in by_count.items():
            models = [fp.PrototypeClassifier(count, random_state=seed) for seed in SEEDS]
            rows.append([name, f"`PrototypeClassifier({count})`", *_measured(models, data), target])
        hull = _measured([fp.LocalHullClassifier()], data)
        rows.append([name, "`LocalHullClassifier()`", *hull, for_hull])
    return markdown([*_COLUMNS, "target"], rows)


def _tuned_svm(data: Data) -> Any:
    """Intel's SVC where it is installed, since it finds the same model several times sooner."""
    svm = importlib.import_module("sklearnex.svm" if find_spec("sklearnex") else "sklearn.svm")
    sample = np.random.default_rng(0).permutation(len(data.X))[:_TUNING_ROWS]
    X, y = data.X[sample], data.y[sample]
    grid = {"C": [1, 10, 100], "gamma": 2.0 ** np.arange(-2, 4) / X.var(axis=0).sum()}
    return svm.SVC(**GridSearchCV(svm.SVC(), grid, cv=3, refit=False).fit(X, y).best_params_)


def peers() -> str:
    """The SVM's fit time leaves out its tuning."""
    rows = []
    for name, data in available(*TARGETS).items():
        data = data.astype("f4")
        trees = HistGradientBoostingClassifier(random_state=0)
        rows.append([name, "RBF SVM, tuned", *_measured([_tuned_svm(data)], data)])
        rows.append([name, "`HistGradientBoostingClassifier()`", *_measured([trees], data)])
    return markdown(_COLUMNS, rows)


def defaults() -> str:
    """The default model beside its k-means start, and beside one that has only diagonal weights."""
    rows = []
    for name, data in available(*SETS).items():
        default = fp.PrototypeClassifier()
        models = fp.PrototypeClassifier(max_iter=0), fp.PrototypeClassifier(rank=0), default
        errors = [error_of(model, data) for model in (fp.KNeighborsClassifier(1), *models)]
        errors.append(error_of(fp.LocalHullClassifier(), data))
        rows.append([name, *(f"{error:.1f}" for error in errors), default.best_params_["rank"]])
    header = ["error, %", "1-NN", "k-means", "`rank=0`", "default", "local hull", "default's rank"]
    return markdown(header, rows)


def batches() -> str:
    rows = []
    for name, data in available("mnist").items():
        began, model = time.perf_counter(), fp.CDWClassifier(batch_size=1000)
        error, seconds = error_of(model, data), time.perf_counter() - began
        fit = f"{seconds:.0f} s, or {seconds / _search_seconds(data):.0f} searches"
        rows.append([name, f"{error:.2f}", model.n_iter_ - 1, fit])
    return markdown(["CDW in batches of 1,000", "test error, %", "passes", "fit"], rows)


def picture() -> str:
    import matplotlib.pyplot as plt

    sets = available("usps", "letter")
    figure, axes = plt.subplots(1, len(sets), figsize=(10, 4), layout="constrained", squeeze=False)
    for ax, (name, data) in zip(axes[0], sets.items(), strict=True):
        counts = len(np.unique(data.y)) * np.array([1, 3, 8, 20, 50])
        for label, passes in ("PrototypeClassifier", 20), ("k-means", 0):
            errors = [error_of(fp.PrototypeClassifier(n, max_iter=passes), data) for n in counts]
            ax.plot(counts, errors, "o-", label=label)
        edited = fp.edit(data.X, data.y)
        subsets = {
            "condense": fp.condense(data.X, data.y),
            "edit, then condense": edited[fp.condense(data.X[edited], data.y[edited])],
            "1-NN on every row": np.arange(len(data.X)),
        }
        for (label, kept), marker in zip(subsets.items(), "sD*", strict=True):
            error = error_of(
                fp.KNeighborsClassifier(1), data._replace(X=data.X[kept], y=data.y[kept])
            )
            ax.plot(len(kept), error, marker, markersize=9, label=label)
        ax.axhline(error, color="grey", linestyle=":")
        ax.set(
            title=name, xscale="log", xlabel="prototypes", ylabel="test error, %", ylim=(0, None)
        )
    axes[0, 0].legend()
    figure.savefig(path := Path(__file__).parents[1] / "docs/images/small-models.png", dpi=80)
    return f"Drew {path.name}."


if __name__ == "__main__":
    for section in (targets, peers, defaults, batches, picture):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(section(), end="\n\n", flush=True)
