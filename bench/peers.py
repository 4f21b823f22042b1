"""The table of peers: for each task, how each library does it from raw arrays."""

import importlib
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import fair  # noqa: F401
import numpy as np
from datasets import Data, Unavailable
from scipy.sparse import csr_matrix

TREE_FEATURES = 12  # Past this, every k-d tree loses to its own library's scan.


class DoesNotApply(Exception):
    """The peer has no sensible way to do this workload."""


@cache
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
    if data.X.dtype.kind != "f":  # They would convert to float64, which is slower.
        data = data.astype("f4")
    return model.fit(data.X).kneighbors(data.queries)[0]


def _faiss_search(data: Data, k: int, p: float) -> Any:
    _require(len(data.X) * len(data.queries) < 1e10)
    faiss = _load("faiss")
    kind = {1: faiss.METRIC_L1, 2: faiss.METRIC_L2, np.inf: faiss.METRIC_Linf}.get(
        p, faiss.METRIC_Lp
    )
    queries, rows = np.asarray(data.queries, np.float32), np.asarray(data.X, np.float32)
    sums, _ = faiss.knn(queries, rows, k, metric=kind, metric_arg=p)
    return sums if p == np.inf else np.sqrt(sums) if p == 2 else sums ** (1 / p)


def _faiss_panorama(data: Data, k: int, p: float) -> Any:
    # Its rotation costs as much as searching for as many queries as there are features.
    _require(p == 2 and len(data.queries) > data.X.shape[1] < len(data.X))
    _require(len(data.X) * len(data.queries) < 1e9)
    queries, rows = (np.asarray(part, np.float32) for part in (data.queries, data.X))
    return np.sqrt(np.maximum(_kept_panorama(rows)(queries, k)[0], 0))


def _scipy_search(data: Data, k: int, p: float) -> Any:
    _require(data.X.shape[1] <= TREE_FEATURES)
    tree = _load("scipy.spatial").KDTree(data.X, balanced_tree=False, compact_nodes=False)
    return tree.query(data.queries, k, p=p, workers=-1)[0].reshape(-1, k)


def _pykdtree_search(data: Data, k: int, p: float) -> Any:
    _require(data.X.shape[1] <= TREE_FEATURES and p == 2)
    return _load("pykdtree.kdtree").KDTree(data.X).query(data.queries, k)[0].reshape(-1, k)


def _cosine(search: Callable[..., Any], data: Data, k: int) -> Any:
    """By a Euclidean search of unit rows."""
    normalize = _load("sklearn.preprocessing").normalize
    return search(Data(normalize(data.X), None, normalize(data.queries)), k, 2) ** 2 / 2


def _faiss_cosine(data: Data, k: int) -> Any:
    faiss, (queries, rows) = _load("faiss"), (np.array(a, "f4") for a in (data.queries, data.X))
    faiss.normalize_L2(queries)
    faiss.normalize_L2(rows)
    return 1 - faiss.knn(queries, rows, k, metric=faiss.METRIC_INNER_PRODUCT)[0]


def _faiss_within(data: Data, radius: float) -> Any:
    """Gives the offsets, where the other peers give a list for each query."""
    _require(len(data.X) * len(data.queries) < 1e10)
    index = _load("faiss").IndexFlatL2(data.X.shape[1])
    index.add(data.X)
    return index.range_search(data.queries, radius**2)[0]


def _scipy_within(data: Data, radius: float) -> Any:
    _require(data.X.shape[1] <= TREE_FEATURES)
    tree = _load("scipy.spatial").KDTree(data.X, balanced_tree=False, compact_nodes=False)
    return tree.query_ball_point(data.queries, radius, workers=-1, return_sorted=False)


def _sklearn_within(data: Data, radius: float) -> Any:
    model = _load("sklearn.neighbors").NearestNeighbors(radius=radius, n_jobs=-1)
    return model.fit(data.X).radius_neighbors(data.queries)[1]


def _scipy_counts(data: Data, radius: float) -> Any:
    tree = _load("scipy.spatial").KDTree(data.X, balanced_tree=False, compact_nodes=False)
    return tree.query_ball_point(data.queries, radius, workers=-1, return_length=True)


def _sklearn_counts(data: Data, radius: float) -> Any:
    tree = _load("sklearn.neighbors").KDTree(data.X)
    return tree.query_radius(data.queries, radius, count_only=True)


def _faiss_products(data: Data, k: int) -> Any:
    faiss = _load("faiss")
    return -faiss.knn(data.queries, data.X, k, metric=faiss.METRIC_INNER_PRODUCT)[0]


def _faiss_hamming(data: Data, k: int) -> Any:
    index = _load("faiss").IndexBinaryFlat(n_bits := 8 * data.X.shape[1])
    index.add(data.X)
    return index.search(data.queries, k)[0] / n_bits


def _faiss_termwise(kind: str, data: Data, k: int) -> Any:
    faiss = _load("faiss")
    found = faiss.knn(data.queries, data.X, k, metric=getattr(faiss, f"METRIC_{kind}"))[0]
    return np.sqrt(found) if kind == "NaNEuclidean" else found


def _sklearn_metric(metric: str, algorithm: str, data: Data, k: int) -> Any:
    options = {"n_neighbors": k, "metric": metric, "algorithm": algorithm, "n_jobs": -1}
    model = _load("sklearn.neighbors").NearestNeighbors(**options)
    return model.fit(data.X).kneighbors(data.queries)[0]


def _sparse_dot_topn(data: Data, k: int) -> Any:
    """It lists only rows that share a column with the query. The others are at distance 1."""
    top_products = _load("sparse_dot_topn").sp_matmul_topn
    queries, lists = csr_matrix(data.queries), csr_matrix(data.X.T)
    found = top_products(queries, lists, k, sort=True, n_threads=os.cpu_count())
    distances = np.ones((found.shape[0], k), found.dtype)
    distances[np.arange(k) < np.diff(found.indptr)[:, None]] -= found.data
    return distances


def _sklearn_sparse_cosine(data: Data, k: int) -> Any:
    _require(data.X.shape[0] * data.queries.shape[0] < 1e9)
    return _sklearn_metric("cosine", "brute", data, k)


def faiss_flat(rows: Any) -> Any:
    index = _load("faiss").IndexFlatL2(rows.shape[1])
    index.add(rows)
    return index


def faiss_masked_search(index: Any, queries: Any, k: int, bitmap: Any) -> Any:
    faiss = _load("faiss")
    selector = faiss.IDSelectorBitmap(bitmap)
    return np.sqrt(index.search(queries, k, params=faiss.SearchParameters(sel=selector))[0])


def _kept_faiss(rows: Any) -> Callable[..., Any]:
    return faiss_flat(rows).search


def _kept_panorama(rows: Any) -> Callable[..., Any]:
    """It drops a pair once its first coordinates rule it out, so the strongest must come first."""
    _require(rows.shape[1] >= 64 and rows.shape[1] % 8 == 0)
    sample = rows[:: len(rows) // 5000 + 1]
    sample = sample - sample.mean(axis=0)
    axes = np.ascontiguousarray(np.linalg.eigh(sample.T @ sample)[1][:, ::-1])
    index = _load("faiss").IndexFlatL2Panorama(rows.shape[1], 8, 1024)  # k cannot be more.
    index.add(rows @ axes)
    return lambda queries, k: index.search(queries @ axes, k)


def _kept_pykdtree(rows: Any) -> Callable[..., Any]:
    _require(rows.shape[1] <= TREE_FEATURES)
    return partial(_load("pykdtree.kdtree").KDTree(rows).query, sqr_dists=True)


def _sklearn_pairwise(n_jobs: int | None, data: Data, metric: str) -> Any:
    return _load("sklearn.metrics").pairwise_distances(data.queries, data.X, metric, n_jobs=n_jobs)


def _scipy_pairwise(data: Data, metric: str) -> Any:
    return _load("scipy.spatial.distance").cdist(data.queries, data.X, metric)


def _fit_predict(module: str, name: str, data: Data, **options: Any) -> Any:
    return getattr(_load(module), name)(**options).fit(data.X, data.y).predict(data.X)


def _unfitted(module: str, name: str, **options: Any) -> Any:
    return getattr(_load(module), name)(**options)


class _FaissVote:
    """A kept flat index, and the commonest label among the five nearest rows."""

    def fit(self, X: Any, y: Any) -> "_FaissVote":
        self._classes, self._class_numbers = np.unique(y, return_inverse=True)
        self._index = _load("faiss").IndexFlatL2(X.shape[1])
        self._index.add(X)
        return self

    def predict(self, X: Any) -> Any:
        votes = self._class_numbers[self._index.search(X, 5)[1]]
        return self._classes[[np.bincount(row).argmax() for row in votes]]


_QDA = partial(_fit_predict, "sklearn.discriminant_analysis", "QuadraticDiscriminantAnalysis")
_KNN = partial(_unfitted, "sklearn.neighbors", "KNeighborsClassifier")

# Within a task, those that are likely to be quickest come first.
PEERS: dict[str, dict[str, Callable[..., Any]]] = {
    "search": {
        "pykdtree": _pykdtree_search,
        "intelex tree": partial(_estimator_search, "sklearnex", "kd_tree"),
        "intelex": partial(_estimator_search, "sklearnex", "brute"),
        "FAISS": _faiss_search,
        "FAISS Panorama": _faiss_panorama,
        "SciPy": _scipy_search,
        "scikit-learn": partial(_estimator_search, "sklearn", "brute"),
        "scikit-learn tree": partial(_estimator_search, "sklearn", "kd_tree"),
    },
    "cosine": {
        "intelex": partial(_cosine, partial(_estimator_search, "sklearnex", "brute")),
        "FAISS": _faiss_cosine,
        "scikit-learn": partial(_cosine, partial(_estimator_search, "sklearn", "brute")),
    },
    "sparse cosine": {"sparse_dot_topn": _sparse_dot_topn, "scikit-learn": _sklearn_sparse_cosine},
    "within": {"FAISS": _faiss_within, "SciPy": _scipy_within, "scikit-learn": _sklearn_within},
    "count_within": {"SciPy": _scipy_counts, "scikit-learn tree": _sklearn_counts},
    "inner_product": {"FAISS": _faiss_products},
    "hamming": {"FAISS": _faiss_hamming},
    "haversine": {"scikit-learn tree": partial(_sklearn_metric, "haversine", "ball_tree")},
    **{
        metric: {
            "FAISS": partial(_faiss_termwise, kind),
            "scikit-learn": partial(_sklearn_metric, metric, "brute"),
        }
        for metric, kind in (
            ("nan_euclidean", "NaNEuclidean"),
            ("canberra", "Canberra"),
            ("braycurtis", "BrayCurtis"),
        )
    },
    # These give a function of (queries, k), whose first result is the squared distances.
    "kept search": {
        "FAISS": _kept_faiss,
        "FAISS Panorama": _kept_panorama,
        "pykdtree": _kept_pykdtree,
    },
    "pairwise": {
        # Its Euclidean distance has BLAS's threads already, and is slower with more.
        "scikit-learn": partial(_sklearn_pairwise, None),
        "scikit-learn, n_jobs=-1": partial(_sklearn_pairwise, -1),
        "SciPy": _scipy_pairwise,
    },
    "mean": {"NearestCentroid": partial(_fit_predict, "sklearn.neighbors", "NearestCentroid")},
    "quadratic": {f"QDA, {solver}": partial(_QDA, solver=solver) for solver in ("eigen", "svd")},
    # These give a model, to be fitted once and then kept.
    "kept mean": {"NearestCentroid": partial(_unfitted, "sklearn.neighbors", "NearestCentroid")},
    "kept vote": {
        "scikit-learn": _KNN,
        "scikit-learn, n_jobs=-1": partial(_KNN, n_jobs=-1),
        "scikit-learn tree": partial(_KNN, algorithm="kd_tree"),
        "intelex": partial(_unfitted, "sklearnex.neighbors", "KNeighborsClassifier"),
        "FAISS": _FaissVote,
    },
}
