"""Models fitted to generated data, with their answers.

`python tests/saved.py` writes the fixtures for a new format. An existing one must never change.
"""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from mixed_data import Mixed
from support import blobs, classifiers, composite_classifiers, estimator_options

import fastproto as fp
from fastproto._jit import tuning
from fastproto._saving import FORMAT

FIXTURES = Path(__file__).parent / "fixtures"


def answers(model, queries):
    if isinstance(model, fp.PrototypeIndex):
        return list(model.nearest(queries, 2, per_class=True))
    if isinstance(model, fp.KDTree):
        return [*model.query(queries, 2), model.kernel_density(queries, 1)]
    if hasattr(model, "score_samples"):
        return [model.score_samples(queries)]
    if isinstance(model, fp.KNNImputer | fp.NeighborhoodComponentsAnalysis):
        return [
            model.transform(np.where(queries > 1, getattr(model, "missing_values", 0), queries))
        ]
    if isinstance(model, fp.Whitener):
        return [model.transform(queries), model.inverse_transform(queries)]
    if hasattr(model, "transform"):
        return [model.transform(queries).toarray()]
    if not hasattr(model, "classes_"):
        return [model.predict(queries)] if hasattr(model, "predict") else model.kneighbors(queries)
    scores = getattr(model, "class_distances", None) or model.predict_proba
    extras = [model.p_values(queries)] if hasattr(model, "p_values") else []
    return [np.searchsorted(model.classes_, model.predict(queries)), scores(queries), *extras]


def collection():
    X, y = blobs(np.random.default_rng(0), 30)
    queries = np.random.default_rng(1).normal(size=(6, 3))
    labels, weights = np.array(["a", "b", "c"])[y], np.arange(1, 31)
    models = [
        *(model.fit(X, labels) for model in classifiers()),
        fp.MEDClassifier("k_nearest", **estimator_options("W matrix", 3)).fit(X, labels, weights),
        fp.KNeighborsClassifier(metric="seuclidean").fit(X.astype("f4"), labels, weights),
        fp.MEDClassifier(metric="mahalanobis").partial_fit(X, labels),
        fp.GaussianClassifier(priors=[0.2, 0.3, 0.5]).partial_fit(X, labels, ["a", "b", "c"]),
        fp.CDWClassifier("mean", max_iter=3).fit(X, labels).to_gaussian(),
        fp.Whitener().fit(X),
        fp.PrototypeIndex(X, labels, metric="cosine"),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fp.SingularCovarianceWarning)
        flagged = np.column_stack([X[:, :2], (X[:, 2] > 0) & (y > 0)])
        models += [
            fp.GaussianClassifier().fit(flagged, labels),
            fp.MICDClassifier("pooled").fit(X[:4], labels[:4]),
        ]
    return queries, [(model, answers(model, queries)) for model in models]


def neighbors_collection():
    """The estimators of `fastproto.neighbors`, and the metrics that are not norms."""
    X, y = blobs(np.random.default_rng(0), 30, 2, apart=0.1)
    X, queries = (
        np.round(rows / 3, 1) for rows in (X, np.random.default_rng(1).normal(size=(6, 2)))
    )
    labels, targets = np.array(["a", "b", "c"])[y], X.sum(axis=1)
    gapped = np.where(np.arange(60).reshape(30, 2) % 7, X, np.nan)
    names = [
        "inner_product",
        "correlation",
        "haversine",
        "hamming",
        "jaccard",
        "canberra",
        "braycurtis",
    ]
    models = [
        *(fp.PrototypeIndex(X, labels, metric=name) for name in names),
        *(
            fp.MEDClassifier(kind, metric="nan_euclidean").fit(gapped, labels)
            for kind in ("mean", "k_nearest")
        ),
        fp.NearestNeighbors(metric="russellrao").fit(X),
        fp.KNeighborsRegressor(weights="distance").fit(X, targets),
        fp.RadiusNeighborsRegressor(2).fit(X, targets),
        fp.RadiusNeighborsClassifier(0.1, outlier_label="most_frequent").fit(X, labels),
        fp.KNeighborsTransformer().fit(X),
        fp.RadiusNeighborsTransformer(radius=0.55).fit(X),
    ]
    return queries, [(model, answers(model, queries)) for model in models]


def sparse_collection():
    random = np.random.default_rng(0)
    rows = scipy.sparse.csr_array(random.random((36, 12)) * (random.random((36, 12)) < 0.25))
    X, queries, labels = rows[6:], rows[:6].toarray(), np.array(list("abc" * 10))
    models = [
        fp.PrototypeIndex(X, labels, metric="cosine"),
        *(fp.MEDClassifier(kind).fit(X, labels) for kind in ("mean", "k_nearest")),
        fp.MEDClassifier(metric="chebyshev").partial_fit(X, labels),
        fp.KNeighborsClassifier(metric="manhattan").fit(X, labels),
    ]
    return queries, [(model, answers(model, queries)) for model in models]


def live_collection():
    """Indexes that have been changed, and a model that has been given batches."""
    random = np.random.default_rng(0)
    rows = random.random((40, 12)) * (random.random((40, 12)) < 0.25)
    queries, labels, models = rows[34:], np.array(list("abc" * 10 + "dddd")), []
    with tuning.override(small_segment_bytes=0):
        for X in (rows, rows.astype("f2"), scipy.sparse.csr_array(rows)):
            models.append(index := fp.PrototypeIndex(X[:30], labels[:30]))
            index.add(X[30:34], labels[30:])
            index.remove([0, 7, 33])
    streamed = fp.KNeighborsClassifier().partial_fit(rows[:30], labels[:30], list("abcd"))
    models.append(streamed.partial_fit(rows[30:34], labels[30:]))
    return queries, [(model, answers(model, queries)) for model in models]


def composite_collection():
    X, y = blobs(np.random.default_rng(0), 60, apart=0.5)
    queries, labels = np.random.default_rng(1).normal(size=(6, 3)), np.array(["a", "b", "c"])[y]
    models = [*composite_classifiers(), fp.CDWClassifier(batch_size=20, max_iter=6)]
    models += [fp.GaussianClassifier(priors={"c": 0.6, "a": 0.3, "b": 0.1})]
    models += [fp.PrototypeClassifier(6, rank=3), fp.LocalHullClassifier(metric="mahalanobis")]
    models = [model.fit(X, labels) for model in models]
    weights = np.arange(60) % 4
    models += [fp.CalibratedClassifier(fp.MEDClassifier()).fit(X, labels, sample_weight=weights)]
    return queries, [(model, answers(model, queries)) for model in models]


def tables_collection():
    """Models of mixed tables, and models that were given other libraries' objects."""
    kinds = ["float", "text", "ordered", "boolean", "zoned"]
    random = np.random.default_rng(0)
    X, queries = (Mixed.drawn(random, kinds, count, 0.1) for count in (30, 6))
    frame, labels = X.held_by("pandas"), np.array(list("abbbc" * 6))
    by_name = {"w": pd.Series({"text1": 2.0}), "categorical": frame.columns[:1]}
    models = [
        fp.PrototypeIndex(X.held_by("polars"), labels, metric="gower", w={"text1": 2}),
        fp.MEDClassifier("nearest", metric="gower").fit(X.held_by("arrow"), labels),
        fp.KNeighborsClassifier(metric="gower", metric_params=by_name, class_weight="balanced"),
    ]
    models[-1].fit(frame, labels)
    return queries.rows, [(model, answers(model, queries.rows)) for model in models]


def scikit_learn_collection():
    """The classes of `sklearn.neighbors` that do not vote or search, and the imputer."""
    X, y = blobs(np.random.default_rng(0), 30)
    queries, weights = np.random.default_rng(1).normal(size=(6, 3)), np.arange(30)
    models = [
        fp.KDTree(X, sample_weight=weights),
        fp.KernelDensity(bandwidth="scott").fit(X, None, weights),
        fp.LocalOutlierFactor(4, novelty=True).fit(X),
        fp.NearestCentroid(shrink_threshold=0.2, priors="empirical").fit(X, y),
        fp.NeighborhoodComponentsAnalysis(2, max_iter=3).fit(X, y),
        fp.KNNImputer(add_indicator=True).fit(np.where(X > 1, np.nan, X)),
    ]
    return queries, [(model, answers(model, queries)) for model in models]


COLLECTIONS = {
    "": collection,
    "-neighbors": neighbors_collection,
    "-sparse": sparse_collection,
    "-live": live_collection,
    "-composite": composite_collection,
    "-tables": tables_collection,
    "-scikit-learn": scikit_learn_collection,
}


def check(queries, cases):
    for model, expected in cases:
        for found, wanted in zip(answers(model, queries), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12, err_msg=repr(model))
    return len(cases)


if __name__ == "__main__":
    for suffix, make in COLLECTIONS.items():
        if not (path := FIXTURES / f"format-{FORMAT}{suffix}.pickle").exists():
            path.write_bytes(pickle.dumps(make(), protocol=4))
