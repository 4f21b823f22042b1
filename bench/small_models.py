"""The errors and the fitting times of small models, with default settings.

`python bench/small_models.py` runs every section; name some to run only those. `picture` rewrites
docs/images/small-models.png.
"""

import sys
import time
from pathlib import Path
from typing import Any

import fair  # noqa: F401
import numpy as np
from datasets import Data, available
from sklearn.model_selection import StratifiedKFold
from timing import best_seconds, markdown

import fastproto as fp

SEEDS = range(3)
TARGETS = {"mnist": (600, 2.8), "usps": (200, 5.6), "letter": (520, 5.5)}  # prototypes, % wrong
SETS = (*TARGETS, "optdigits", "dna", "monk1", "embeddings", "wine", "heart", "liver", "german")


def error_of(model: Any, data: Data) -> float:
    """In %: on the test set or, where there is none, by five-fold cross-validation."""
    if data.queries is not None:
        return 100 * (1 - model.fit(data.X, data.y).score(data.queries, data.answers))
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(data.X, data.y)
    parts = (Data(data.X[rest], data.y[rest], data.X[held], data.y[held]) for rest, held in folds)
    return float(np.mean([error_of(model, part) for part in parts]))


def _search_seconds(data: Data) -> float:
    return best_seconds(lambda: fp.nearest(data.queries, data.X, 10), rounds=4)


def targets() -> str:
    rows = []
    for name, data in available(*TARGETS).items():
        count, target = TARGETS[name]
        starts = [
            error_of(fp.PrototypeClassifier(count, max_iter=0, random_state=s), data) for s in SEEDS
        ]
        errors, seconds = [], []
        for seed in SEEDS:
            began = time.perf_counter()
            errors.append(error_of(fp.PrototypeClassifier(count, random_state=seed), data))
            seconds.append(time.perf_counter() - began)
        learned = f"{np.mean(errors):.2f} ({min(errors):.2f} to {max(errors):.2f})"
        fit = (
            f"{np.mean(seconds):.1f} s, or {np.mean(seconds) / _search_seconds(data):.0f} searches"
        )
        everything = error_of(fp.KNeighborsClassifier(1), data)
        rows.append(
            [name, count, f"{np.mean(starts):.2f}", learned, target, f"{everything:.2f}", fit]
        )
    return markdown(
        ["test error, %", "prototypes", "k-means", "learned", "target", "1-NN", "fit"], rows
    )


def starts() -> str:
    """Whether learning ever does worse than its start."""
    rows = []
    for name, data in available(*SETS).items():
        n_classes, cells = len(np.unique(data.y)), []
        for count in (n_classes, 3 * n_classes, "auto"):
            errors = (error_of(fp.PrototypeClassifier(count, max_iter=n), data) for n in (0, 20))
            cells.append("{:.1f}, {:.1f}".format(*errors))
        rows.append([name, *cells, f"{error_of(fp.KNeighborsClassifier(1), data):.1f}"])
    return markdown(
        ["error, %: k-means, learned", "one a class", "three a class", "auto", "1-NN"], rows
    )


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
    for section in (targets, starts, batches, picture):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(section(), end="\n\n", flush=True)
