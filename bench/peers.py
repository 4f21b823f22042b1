"""The table of peers: for each task, how each library does it from raw arrays."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from datasets import Data, Unavailable

TREE_FEATURES = 12  # Past this, every k-d tree loses to its own library's scan.


class DoesNotApply(Exception):
    """The peer has no sensible way to do this workload."""


def _load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{module} is not installed") from error


def _require(condition: bool) -> None:
    if not condition:
        raise DoesNotApply


def _estimator_search(library: str, algorithm: str, data: Data, k: int, p: float) -> Any:
    few_features = data.X.shape[1] <= TREE_FEATURES
    _require(
        few_features
        if algorithm == "kd_tree"
        else not few_features or len(data.X) * len(data.queries) < 1e10
    )
    # Minkowski with a general p takes scikit-learn minutes.
    _require(p in (1, 2, np.inf) or library != "sklearn")
    metric = {"metric": "chebyshev"} if p == np.inf else {"p": p}
    neighbors = _load(f"{library}.neighbors")
    model = neighbors.NearestNeighbors(n_neighbors=k, algorithm=algorithm, n_jobs=-1, **metric)
    if (
        data.X.dtype.kind != "f"
    ):  # Left to themselves they would convert to float64, which is slower.
        data = data.astype("f4")
    return model.fit(data.X).kneighbors(data.queries)[0]


def _faiss_search(data: Data, k: int, p: float) -> Any:
    _require(len(data.X) * len(data.queries) < 1e10)
    faiss = _load("faiss")
    kind = {1: faiss.METRIC_L1, 2: faiss.METRIC_L2, np.inf: faiss.METRIC_Linf}.get(
        p, faiss.METRIC_Lp
    )
    rows = (np.asarray(part, np.float32) for part in (data.queries, data.X))
    sums, _ = faiss.knn(*rows, k, metric=kind, metric_arg=p)
    return sums if p == np.inf else sums ** (1 / p)


def _scipy_search(data: Data, k: int, p: float) -> Any:
    _require(data.X.shape[1] <= TREE_FEATURES)
    tree = _load("scipy.spatial").KDTree(data.X, balanced_tree=False, compact_nodes=False)
    return tree.query(data.queries, k, p=p, workers=-1)[0].reshape(-1, k)


def _pykdtree_search(data: Data, k: int, p: float) -> Any:
    _require(data.X.shape[1] <= TREE_FEATURES and p == 2)
    return _load("pykdtree.kdtree").KDTree(data.X).query(data.queries, k)[0].reshape(-1, k)


def _sklearn_pairwise(data: Data, metric: str) -> Any:
    return _load("sklearn.metrics").pairwise_distances(data.queries, data.X, metric)


def _scipy_pairwise(data: Data, metric: str) -> Any:
    return _load("scipy.spatial.distance").cdist(data.queries, data.X, metric)


def _fit_predict(module: str, name: str, data: Data) -> Any:
    return getattr(_load(module), name)().fit(data.X, data.y).predict(data.X)


PEERS: dict[str, dict[str, Callable[..., Any]]] = {
    "search": {
        "scikit-learn": partial(_estimator_search, "sklearn", "brute"),
        "scikit-learn tree": partial(_estimator_search, "sklearn", "kd_tree"),
        "intelex": partial(_estimator_search, "sklearnex", "brute"),
        "intelex tree": partial(_estimator_search, "sklearnex", "kd_tree"),
        "faiss": _faiss_search,
        "SciPy": _scipy_search,
        "pykdtree": _pykdtree_search,
    },
    "pairwise": {"scikit-learn": _sklearn_pairwise, "SciPy": _scipy_pairwise},
    "mean": {"NearestCentroid": partial(_fit_predict, "sklearn.neighbors", "NearestCentroid")},
    "quadratic": {
        "scikit-learn QDA": partial(
            _fit_predict, "sklearn.discriminant_analysis", "QuadraticDiscriminantAnalysis"
        )
    },
}
