"""Draws the tutorial's pictures: `python docs/draw.py`."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits, load_wine

import fastproto as fp
from fastproto import plot

RANDOM = np.random.default_rng(1)


def cloud(count: int, mean: Any, spreads: Any, degrees: float = 0) -> Any:
    """Rows with exactly this mean, and these standard deviations along turned axes."""
    white = fp.Whitener().fit_transform(RANDOM.normal(size=(count, 2)))
    return mean + (white * spreads) @ fp.rotation_matrix(np.radians(degrees)).T


def four_panels(cases: dict[str, tuple[Any, Any, Any]]) -> Any:
    figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
    for ax, (title, (model, a, b)) in zip(axes.flat, cases.items(), strict=True):
        X, y = np.vstack([a, b]), ["a"] * len(a) + ["b"] * len(b)
        plot.decision_regions(model.fit(X, y), X, y, ax)
        ax.set(title=title, xlabel="", ylabel="")
        ax.set_aspect("equal")
    return figure


def prototypes() -> Any:
    thin = np.vstack([cloud(150, [0, 0], [2.2, 0.3], 25), [[7.2, -4.6], [-3, 4]]])
    round_ = cloud(80, [4.5, -2], [1.2, 1.2])
    kinds = ("mean", "nearest", "furthest", "k_nearest")
    return four_panels({kind: (fp.MEDClassifier(kind), thin, round_) for kind in kinds})


def whitening() -> Any:
    return plot.whitening(cloud(300, [3, 2], [3, 0.7], 30))[0].figure


def micd() -> Any:
    shapes = {
        "equal covariances: a line": (([0, 0], [2, 0.8], 35), ([4, -1], [2, 0.8], 35)),
        "different diagonal covariances": (([0, 0], [2, 1.4]), ([5, 0], [0.6, 1])),
        "different correlated covariances": (([0, 0], [2, 0.7], 35), ([4, 0], [1.7, 0.6], -55)),
        "equal means: two crossing lines": (([0, 0], [2.4, 0.7], 20), ([0, 0], [1.7, 0.7], 100)),
    }
    return four_panels(
        {
            title: (fp.MICDClassifier(), cloud(120, *a), cloud(120, *b))
            for title, (a, b) in shapes.items()
        }
    )


def cdw() -> Any:
    X, y = load_wine(return_X_y=True, as_frame=True)
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    model = fp.CDWClassifier().fit(X, y)
    plot.training_history(model, left)
    plot.class_weights(model, right)
    return figure


def digits() -> Any:
    X, y = load_digits(return_X_y=True)
    figure, ax = plt.subplots(figsize=(3, 5), layout="constrained")
    plot.prototypes(fp.PrototypeClassifier(50).fit(X[::2], y[::2]), (8, 8), ax)
    return figure


if __name__ == "__main__":
    for draw in (prototypes, whitening, micd, cdw, digits):
        draw().savefig(Path(__file__).parent / "images" / f"{draw.__name__}.png", dpi=80)
