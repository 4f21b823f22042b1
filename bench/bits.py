"""Results from every engine, metric, filter and estimator, for against_commit.py to compare.

It uses only the public API, so that an earlier commit can run it too.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from scipy.sparse import csr_array

import fastproto as fp

Results = Iterator[tuple[str, Any]]  # A name, and some arrays.
_MED_PROTOTYPES = ("mean", "nearest", "furthest", "k_nearest")
_N_QUERIES = 60


@numba.njit
def _own_function(x: Any, z: Any) -> float:
    return np.sqrt(np.abs(x - z)).sum()


def _norms(width: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(width)
    vector = random.uniform(0.2, 3, width)
    matrix = random.normal(size=(width + 1, width))
    for name in ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "correlation"):
        yield {"metric": name}
    for p in (0.5, 1.5, 3, 40):
        yield {"metric": "minkowski", "p": p}
    for p in (1, 2, 3, np.inf):
        yield {"metric": "minkowski", "p": p, "w": vector}
    yield from ({"metric": "weighted", "W": W} for W in (vector, matrix[: width // 2 + 1]))
    yield from ({"metric": name} for name in ("seuclidean", "mahalanobis"))
    yield {"metric": "mahalanobis", "VI": matrix.T @ matrix}


def _rows(width: int, dtype: str = "f8") -> Any:
    return (128 + 25 * np.random.default_rng(0).normal(size=(1560, width))).astype(dtype)


def _metric_cases() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """A name, rows that suit the metric, and its options."""
    for width, dtype in (3, "f8"), (21, "f4"), (100, "u1"):
        for at, options in enumerate(_norms(width)):
            yield f"{dtype}, metric {at} ({options['metric']})", _rows(width, dtype), options
    rows = _rows(21)
    others = {
        "inner_product": rows - 128,
        "haversine": (_rows(2) - 128) / 100,
        "hamming": rows > 128,
        "jaccard": rows > 150,
        "nan_euclidean": np.where(rows > 170, np.nan, rows),
        "canberra": rows,
        "braycurtis": rows,
    }
    yield from ((name, values, {"metric": name}) for name, values in others.items())
    yield "hamming, levels", rows // 40, {"metric": "hamming"}
    yield "own function", rows, {"metric": _own_function}
    yield "repeated rows", rows[np.arange(len(rows)) % 40] / 7, {"metric": "euclidean"}
    sparse = csr_array(np.where(_rows(300) > 165, _rows(300), 0))
    for name in ("euclidean", "sqeuclidean", "manhattan", "cosine", "inner_product", "jaccard"):
        yield f"sparse {name}", sparse, {"metric": name}


def _searches(name: str, rows: Any, options: dict[str, Any]) -> Results:
    queries, X = rows[:_N_QUERIES], rows[_N_QUERIES:]
    distances = fp.pairwise_distances(queries, X, **options)
    radius = float(np.quantile(distances, 0.01))
    yield f"{name}, pairwise", [distances]
    for engine in (None, *fp.ENGINES):
        with fp.use_engine(engine):
            for search, asked in itertools.product((fp.nearest, fp.furthest), (queries, None)):
                found = search(asked, X, 7, **options)
                yield f"{name}, {engine} {search.__name__}, self={asked is None}", found
            yield f"{name}, {engine} one query", fp.nearest(queries[:1], X, 3, **options)
            yield f"{name}, {engine} within", fp.within(queries, X, radius, **options)
            yield f"{name}, {engine} counts", [fp.count_within(None, X[:300], radius, **options)]


def _minimum_distance(name: str, rows: Any, options: dict[str, Any]) -> Results:
    queries, X = rows[:_N_QUERIES], rows[_N_QUERIES:360]
    y = np.arange(X.shape[0]) % 3
    params = {key: value for key, value in options.items() if key != "metric"}
    for kind in _MED_PROTOTYPES:
        model = fp.MEDClassifier(kind, metric=options["metric"], metric_params=params).fit(X, y)
        held_out = fp.leave_one_out(model, X, y).predictions
        found = [model.predict(queries), model.class_distances(queries), held_out]
        yield f"{name}, MED {kind}", found


def _live_index() -> Results:
    rows = np.tile(_rows(21, "f4"), (12, 1)) + np.arange(12 * 1560)[:, None] % 7
    labels = np.arange(len(rows)) % 5
    queries, query_labels = rows[:_N_QUERIES] + 1, labels[:_N_QUERIES]
    filters: list[dict[str, Any]] = [
        {},
        {"where": np.arange(len(rows)) % 3 > 0},
        {"where": np.arange(0, len(rows), 200)},
        {"same_label": query_labels},
        {"other_label": query_labels},
    ]
    for kind, X in {"dense": rows, "sparse": csr_array(np.where(rows > 160, rows, 0))}.items():
        index = fp.PrototypeIndex(X[:-300], labels[:-300])
        index.add(X[-300:], labels[-300:])
        index.remove(np.arange(1, len(rows), 50))
        for engine, at in itertools.product((None, *fp.ENGINES), range(len(filters))):
            with fp.use_engine(engine):
                found = [
                    *index.nearest(queries, 5, pad=True, **filters[at]),
                    *index.furthest(queries, 2, per_class=True, pad=True, **filters[at]),
                    *index.within(queries, 110 if kind == "dense" else 450, **filters[at]),
                ]
            yield f"{kind} index, {engine}, filter {at}", found
        yield f"{kind} index, self-search", index.nearest(None, 3)


def _estimators(rows: Any) -> Results:
    queries, X = rows[:_N_QUERIES], rows[_N_QUERIES:]
    y = (X[:, 0] > 128) + np.arange(len(X)) % 2
    groups, weights = np.arange(len(X)) // 300, np.arange(len(X)) % 4 / 2
    radius = float(np.median(fp.nearest(queries, X, 30).distances[:, -1]))
    takes_weights = [
        *map(fp.MICDClassifier, ("full", "diagonal", "pooled")),
        *map(fp.GaussianClassifier, ("full", "diagonal", "pooled")),
        *map(fp.MEDClassifier, _MED_PROTOTYPES),
        *(fp.KNeighborsClassifier(weights=each) for each in ("uniform", "distance")),
        fp.PrototypeClassifier(12, max_iter=2, beta=16, learning_rate=0.3),
    ]
    takes_none = [
        *(fp.CDWClassifier(prototypes, max_iter=4) for prototypes in ("all", "mean", 2)),
        fp.KNeighborsRegressor(weights="distance"),
        fp.RadiusNeighborsClassifier(radius, outlier_label="most_frequent"),
    ]
    for model in (*takes_weights, *takes_none):
        for fitting in [{}] + [{"sample_weight": weights}] * (model in takes_weights):
            model.fit(X, y, **fitting)
            methods = (getattr(model, name, None) for name in ("class_distances", "predict_proba"))
            found = [model.predict(queries), *(method(queries) for method in methods if method)]
            for each in (None, groups):
                result = fp.leave_one_out(model, X, y, each, folds=2, **fitting)
                found += [result.predictions] + [result.margins] * (result.classes is not None)
            yield f"{rows.dtype}, {model!r}, {[*fitting]}", found
    with fp.use_engine("float32"):  # As large classes are searched.
        yield f"{rows.dtype}, planned CDW", [fp.CDWClassifier(max_iter=4).fit(X, y).sigma_]
    calibrated = fp.CalibratedClassifier(fp.MEDClassifier("k_nearest")).fit(X, y)
    yield f"{rows.dtype}, calibrated", [calibrated.p_values(queries)]
    yield f"{rows.dtype}, reduced", [fp.condense(X, y), fp.condense(X // 30, y), fp.edit(X, y)]


def results() -> Results:
    for case in _metric_cases():
        yield from _searches(*case)
        yield from _minimum_distance(*case)
    yield from _live_index()
    for width, dtype in (3, "f8"), (21, "f4"), (100, "u1"):
        yield from _estimators(_rows(width, dtype))


def digests() -> dict[str, str]:
    return {
        name: hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        for name, arrays in results()
    }
