"""Imputing, outlier factors, densities, NCA and k-centres, beside the calls that they replace."""

import tracemalloc
from typing import Any

import fair  # noqa: F401
import numpy as np
from contest import Contest, Workloads, close, peers
from datasets import Unavailable, blobs, cells, real
from sklearn import impute, neighbors

import fastproto as fp


def imputing() -> Contest:
    X = blobs(15_000, 0, 20, "f8").X
    gapped = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    return Contest(
        lambda: fp.KNNImputer().fit_transform(gapped),
        {"scikit-learn": lambda: impute.KNNImputer().fit_transform(gapped)},
        lambda filled: np.array_equal(filled[gapped == X], X[gapped == X]),
        close,
    )


def outlier_factors() -> Contest:
    X = cells(60_000).X

    def factors(module: Any) -> Any:
        return module.LocalOutlierFactor(n_jobs=-1).fit(X).negative_outlier_factor_

    def by_intelex() -> Any:
        try:
            from sklearnex import neighbors as accelerated
        except ImportError as error:
            raise Unavailable(str(error)) from error
        return factors(accelerated)

    def mostly_close(ours: Any, theirs: Any) -> bool:
        """Intelex's float32 rounding gives a few rows a wrong neighbour, and so another factor."""
        return np.isclose(ours, theirs, rtol=1e-5).mean() > 0.99

    rivals = {"intelex": by_intelex, "scikit-learn": lambda: factors(neighbors)}
    return Contest(
        lambda: factors(fp), rivals, lambda found: -1.2 < np.median(found) < -1, mostly_close
    )


def densities() -> Contest:
    X, _, queries, _ = blobs(50_000, 2_000, 8, "f8")
    return Contest(
        lambda: fp.KernelDensity().fit(X).score_samples(queries),
        {"scikit-learn": lambda: neighbors.KernelDensity().fit(X).score_samples(queries)},
        lambda found: np.isfinite(found).all(),
        np.allclose,
    )


def components() -> Contest:
    data = real("letter")
    X, y = data.X[:5_000].astype("f8"), data.y[:5_000]

    def learned(module: Any) -> Any:
        return module.NeighborhoodComponentsAnalysis(max_iter=10).fit(X, y).components_

    def is_within_256_mb(_: Any) -> bool:
        tracemalloc.start()
        learned(fp)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak < 256e6

    return Contest(
        lambda: learned(fp), {"scikit-learn": lambda: learned(neighbors)}, is_within_256_mb, close
    )


def components_by_batches() -> Contest:
    data = real("mnist").astype("f4")

    def has_few_errors(model: Any) -> bool:
        knn = fp.KNeighborsClassifier(1).fit(model.transform(data.X), data.y)
        error = 1 - knn.score(model.transform(data.queries), data.answers)
        print(f"1-NN after NCA gets {error:.2%} of MNIST wrong.")
        return error <= 0.022

    model = fp.NeighborhoodComponentsAnalysis(64, batch_size=1000, random_state=0)
    rivals = {"FAISS's search": peers("search", data, 10, 2)["FAISS"]}
    return Contest(lambda: model.fit(data.X, data.y), rivals, has_few_errors)


def centres() -> Contest:
    X = cells(100_000).X

    def by_numpy() -> list[int]:
        """By float32 dot products, which is quickest, and whose rounding changes a few choices."""
        squares = np.square(X).sum(axis=1)
        nearest = np.full(len(X), np.inf, np.float32)
        chosen = [0]
        while len(chosen) < 1000:
            np.minimum(
                nearest, squares - X @ (2 * X[chosen[-1]]) + squares[chosen[-1]], out=nearest
            )
            chosen.append(int(nearest.argmax()))
        return chosen

    return Contest(
        lambda: fp.k_centers(X, 1000),
        {"a NumPy loop": by_numpy},
        lambda chosen: len(set(chosen)) == 1000,
        lambda ours, theirs: np.isin(ours, theirs).mean() > 0.9,
    )


OTHER_ESTIMATORS: Workloads = {
    "KNNImputer, 15,000 x 20, a tenth missing": (40, imputing),
    "LocalOutlierFactor, 60,000 cells": (5, outlier_factors),
    "KernelDensity, 50,000 x 2,000 x 8": (20, densities),
    "NCA, 5,000 rows of Letter, 10 steps": (10, components),
    "NCA by batches, MNIST to 64 components": (1 / 20, components_by_batches),
    "k_centers, 1,000 of 100,000 cells": (8, centres),
}
