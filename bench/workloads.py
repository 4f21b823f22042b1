"""The table of workloads."""

from collections.abc import Callable
from functools import cache
from typing import Any

import fair  # noqa: F401
import numpy as np
from accurate_rules import ACCURATE_RULES
from choosing import CHOOSING
from contest import Call, Contest, Workloads, close, exact, mostly_equal, peers
from datasets import Data, blobs, real, table, uniform
from live_index import LIVE_INDEX
from other_estimators import OTHER_ESTIMATORS
from peers import PEERS
from radius_and_metrics import RADIUS_AND_METRICS
from real_tables import REAL_TABLES
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sparse_rows import SPARSE_ROWS
from timing import Allowance, ByDotProduct

import fastproto as fp
from fastproto import reference


def _sample_distances(data: Data, p: float = 2) -> Any:
    return cdist(data.queries[:20], data.X, "minkowski", p=p)


def search(data: Data, k: int = 10, p: float = 2) -> Contest:
    return Contest(
        lambda: fp.nearest(data.queries, data.X, k, metric="minkowski", p=p).distances,
        peers("search", data, k, p),
        lambda found: exact(found, np.sort(_sample_distances(data, p))[:, :k]),
        close,
    )


def cosine(data: Data, k: int = 10) -> Contest:
    expected = np.sort(cdist(data.queries[:20], data.X, "cosine"))[:, :k]
    return Contest(
        lambda: fp.nearest(data.queries, data.X, k, metric="cosine").distances,
        peers("cosine", data, k),
        lambda found: np.allclose(found[:20], expected, rtol=0, atol=1e-13),
        close,
    )


def _batches(data: Data, size: int) -> list[Any]:
    return np.split(data.queries, len(data.queries) // size)


def small_searches(data: Data, k: int = 10) -> Contest:
    """A search from raw arrays for each query."""
    singles = [data._replace(queries=row) for row in _batches(data, 1)]
    return Contest(
        lambda: [fp.nearest(each.queries, each.X, k).distances for each in singles],
        {
            name: lambda call=call: [call(each, k, 2) for each in singles]
            for name, call in PEERS["search"].items()
            if name in ("FAISS", "pykdtree", "SciPy")  # The estimators take a millisecond a call.
        },
        lambda found: exact(np.vstack(found), np.sort(_sample_distances(data))[:, :k]),
        close,
    )


def kept_searches(data: Data, batch: int, k: int = 10) -> Contest:
    """Both sides keep an index, and search it for so many queries at a time."""
    batches = _batches(data, batch)

    def in_batches(make: Callable[[Any], Any]) -> Call:
        built = cache(lambda: make(data.X))  # At the warming call.
        return lambda: [built()(queries, k)[0] for queries in batches]

    return Contest(
        in_batches(lambda rows: fp.PrototypeIndex(rows).nearest),
        {name: in_batches(make) for name, make in PEERS["kept search"].items()},
        lambda found: exact(np.vstack(found), np.sort(_sample_distances(data))[:, :k]),
        lambda ours, squares: close(np.square(ours), squares),
        is_kept=True,
    )


def curve(data: Data) -> Contest:
    """Against one search with k = 26, which leaves the peers' votes uncounted."""
    model = fp.KNeighborsClassifier(1)
    return Contest(
        lambda: fp.leave_one_out_curve(model, data.X, data.y),
        peers("search", data._replace(X=data.X.astype("f4"), queries=data.X.astype("f4")), 26, 2),
        lambda found: found.errors[0] == np.mean(model.fit(data.X, data.y).predict(None) != data.y),
    )


def furthest(data: Data) -> Contest:
    return Contest(
        lambda: fp.furthest(data.queries, data.X, 10).distances,
        {"our nearest": search(data).ours},
        lambda found: exact(found, np.sort(_sample_distances(data))[:, :-11:-1]),
    )


def per_class(data: Data) -> Contest:
    return Contest(
        lambda: fp.PrototypeIndex(data.X, data.y).nearest(data.queries, per_class=True).distances,
        {"our nearest": search(data, 1).ours},
        lambda found: exact(found[:, 3, 0], _sample_distances(data)[:, data.y == 3].min(axis=1)),
    )


def local_means(data: Data, k: int = 5) -> Contest:
    def distance_to(label: int) -> Any:
        members = data.X[data.y == label].astype("f8")
        nearest = np.argsort(cdist(data.queries[:20], members))[:, :k]
        return np.linalg.norm(members[nearest].mean(axis=1) - data.queries[:20], axis=1)

    expected = np.argmin([distance_to(label) for label in np.unique(data.y)], axis=0)
    return Contest(
        lambda: fp.MEDClassifier("k_nearest", k).fit(data.X, data.y).predict(data.queries),
        {"our nearest": search(data, 1).ours},
        lambda found: np.array_equal(found[:20], expected),
    )


def pairwise(data: Data, metric: str) -> Contest:
    return Contest(
        lambda: fp.pairwise_distances(data.queries, data.X, metric),
        peers("pairwise", data, metric),
        lambda found: exact(found, cdist(data.queries[:20], data.X, metric)),
        close,
    )


def fit_predict(model: Any, task: str, data: Data) -> Contest:
    return Contest(
        lambda: model.fit(data.X, data.y).predict(data.X),
        peers(task, data),
        lambda found: np.array_equal(found[:999], model.class_distances(data.X[:999]).argmin(1)),
        mostly_equal,
    )


def micd(data: Data) -> Contest:
    """No peer has this rule, so it meets our Gaussian classifier, which does the same work."""
    gaussian = fit_predict(fp.GaussianClassifier(), "quadratic", data)
    contest = fit_predict(fp.MICDClassifier(), "quadratic", data)
    return contest._replace(rivals={"our Gaussian": gaussian.ours})


def left_out(model: Any, data: Data) -> Contest:
    def refit(row: int) -> Any:
        return model.fit(np.delete(data.X, row, 0), np.delete(data.y, row)).predict(data.X[[row]])

    return Contest(
        lambda: fp.leave_one_out(model, data.X, data.y).predictions,
        {"our fit and predict": lambda: model.fit(data.X, data.y).predict(data.X)},
        lambda found: all(found[row] == refit(row) for row in range(3)),
        mostly_equal,
    )


def single_rows(ours: Any, task: str, data: Data) -> Contest:
    rows = data.queries[:1000, None].astype("f8")

    def one_by_one(make: Call) -> Call:
        fitted = cache(lambda: make().fit(data.X.astype("f8"), data.y))  # At the warming call.
        return lambda: np.concatenate([*map(fitted().predict, rows)])

    return Contest(
        one_by_one(lambda: ours),
        {name: one_by_one(make) for name, make in PEERS[task].items()},
        lambda found: np.array_equal(found, ours.predict(data.queries[:1000])),
        mostly_equal,
        is_kept=True,
    )


def cdw_steps(data: Data, steps: int = 20) -> Contest:
    """A whole fit, against one of scikit-learn's leave-one-out passes for each step.

    Step 0 and the two starts that are tried are steps too.
    """
    ours = fp.CDWClassifier(max_iter=steps - 3, n_iter_no_change=None)
    theirs = neighbors.KNeighborsClassifier(1, n_jobs=-1).fit(data.X.astype("f8"), data.y)
    return Contest(
        lambda: ours.fit(data.X, data.y).history_["loo_error"],
        {"scikit-learn": lambda: [theirs.score(None, data.y) for _ in range(steps)]},
        lambda errors: len(errors) == steps - 2 and errors[-1] < errors[0],
    )


def against_oracle(data: Data) -> Contest:
    oracle = {"pure Python": lambda: reference.nearest(data.queries, data.X, 10)[0]}
    return search(data)._replace(rivals=oracle, agrees=exact)


def _million() -> Data:
    return blobs(1_000_000, 0, 64, "f8")


def _many_classes(n_queries: int) -> Data:
    return blobs(100_000, n_queries, 128, classes=1000)


def _mnist_with(n_queries: int) -> Data:
    data = real("mnist").astype("f4")
    return data._replace(queries=data.queries[:n_queries])


_NEAR_PEER = Allowance("the peer + 5 µs a call", lambda rival: rival + 1000 * 5e-6)
_MNIST = ByDotProduct(25, 12)
_KEPT_MNIST = ByDotProduct(15, 10)
_FEW_ROWS = ByDotProduct(2, 1.5)

# Shapes are prototypes x queries x features.
WORKLOADS: Workloads = {
    "blobs 100,000 x 5,000 x 16": (3, lambda: search(blobs(100_000, 5_000, 16))),
    "blobs 100,000 x 5,000 x 128": (3.5, lambda: search(blobs(100_000, 5_000, 128))),
    "blobs 100,000 x 5,000 x 128, float64": (7, lambda: search(blobs(100_000, 5_000, 128, "f8"))),
    "blobs 30,000 x 3,000 x 784": (2, lambda: search(blobs(30_000, 3_000, 784))),
    "MNIST, uint8": (_MNIST, lambda: search(real("mnist"))),
    "MNIST, float32": (_MNIST, lambda: search(real("mnist").astype("f4"))),
    "MNIST, leave-one-out for k = 1..25": (_MNIST, lambda: curve(real("mnist"))),
    "uniform 1,000,000 x 100,000 x 3, float64": (1.5, lambda: search(uniform(10**6, 10**5, 3))),
    "uniform 1,000,000 x 100,000 x 8, float64": (3, lambda: search(uniform(10**6, 10**5, 8))),
    "Manhattan, blobs 20,000 x 2,000 x 64": (3, lambda: search(blobs(20_000, 2_000, 64), p=1)),
    "Chebyshev, the same": (10, lambda: search(blobs(20_000, 2_000, 64), p=np.inf)),
    "Minkowski p = 3, the same": (10, lambda: search(blobs(20_000, 2_000, 64), p=3)),
    "furthest, blobs at 128": (1 / 1.5, lambda: furthest(blobs(100_000, 5_000, 128))),
    "per class, k = 1, blobs at 128": (1 / 1.5, lambda: per_class(blobs(100_000, 5_000, 128))),
    "pairwise 5,000 x 5,000 x 64, float64": (
        2,
        lambda: pairwise(blobs(5_000, 5_000, 64, "f8"), "euclidean"),
    ),
    "pairwise, Manhattan": (5, lambda: pairwise(blobs(5_000, 5_000, 64, "f8"), "cityblock")),
    "pairwise, 2 features": (1.5, lambda: pairwise(blobs(5_000, 5_000, 2, "f8"), "euclidean")),
    "mean MED, fit and predict, 1,000,000 x 64": (
        10,
        lambda: fit_predict(fp.MEDClassifier(), "mean", _million()),
    ),
    "mean MED, leave-one-out": (1 / 3, lambda: left_out(fp.MEDClassifier(), _million())),
    "Gaussian, fit and predict, 1,000,000 x 64": (
        10,
        lambda: fit_predict(fp.GaussianClassifier(), "quadratic", _million()),
    ),
    "MICD, fit and predict, 1,000,000 x 64": (None, lambda: micd(_million())),
    "MICD, leave-one-out": (1 / 3, lambda: left_out(fp.MICDClassifier(), _million())),
    "Gaussian, leave-one-out": (1 / 3, lambda: left_out(fp.GaussianClassifier(), _million())),
    "mean MED, 1,000 single rows of Letter": (
        3,
        lambda: single_rows(fp.MEDClassifier(), "kept mean", real("letter")),
    ),
    "kNN, 1,000 single rows of Letter": (
        3,
        lambda: single_rows(fp.KNeighborsClassifier(), "kept vote", real("letter")),
    ),
    "CDW on Letter, 20 steps": (5, lambda: cdw_steps(real("letter"))),
    "oracle, blobs 2,000 x 100 x 16": (None, lambda: against_oracle(blobs(2_000, 100, 16))),
    "1,000 calls of 1,000 x 1 x 32": (_NEAR_PEER, lambda: small_searches(blobs(1_000, 1_000, 32))),
    "1,000 calls of 10 x 1 x 8": (_NEAR_PEER, lambda: small_searches(blobs(10, 1_000, 8))),
    "kept, 1,000 calls of 1,000 x 1 x 32": (
        _NEAR_PEER,
        lambda: kept_searches(blobs(1_000, 1_000, 32), 1),
    ),
    "kept, 1,000 calls of 10 x 1 x 8": (_NEAR_PEER, lambda: kept_searches(blobs(10, 1_000, 8), 1)),
    "kNN on 1,000 x 32, 1,000 single rows": (
        Allowance("20 µs a call", lambda rival: 1000 * 20e-6),
        lambda: single_rows(fp.KNeighborsClassifier(), "kept vote", blobs(1_000, 1_000, 32)),
    ),
    "kept MNIST, 100 calls of 1 query": (_KEPT_MNIST, lambda: kept_searches(_mnist_with(100), 1)),
    "kept MNIST, 10 calls of 32 queries": (
        _KEPT_MNIST,
        lambda: kept_searches(_mnist_with(320), 32),
    ),
    "blobs 1,000 x 300,000 x 16, k = 1": (_FEW_ROWS, lambda: search(blobs(1_000, 300_000, 16), 1)),
    "blobs 256 x 300,000 x 128, k = 1": (_FEW_ROWS, lambda: search(blobs(256, 300_000, 128), 1)),
    "blobs 10 x 400,000 x 64, k = 1": (2, lambda: search(blobs(10, 400_000, 64), 1)),
    "blobs 500,000 x 8 x 128": (1.2, lambda: search(blobs(500_000, 8, 128))),
    "blobs 100,000 x 30 x 768": (1.2, lambda: search(blobs(100_000, 30, 768))),
    "flags 150,000 x 10,000 x 14": (3, lambda: search(table("flags", 150_000, 10_000, 14))),
    "rounded 300,000 x 10,000 x 1": (
        1.5,
        lambda: search(table("rounded to 4 places", 300_000, 10_000, 1)),
    ),
    "long tails 50,000 x 15,000 x 9": (1.5, lambda: search(table("long tails", 50_000, 15_000, 9))),
    "per class, k = 1, 1,000 classes": (1 / 3, lambda: per_class(_many_classes(1_500))),
    "k_nearest MED, 1,000 classes": (1 / 10, lambda: local_means(_many_classes(1_500))),
    "mean MED, fit and predict, 1,000 classes": (
        ByDotProduct(8, 5),
        lambda: fit_predict(fp.MEDClassifier(), "mean", _many_classes(0)),
    ),
    "embeddings, cosine": (ByDotProduct(5, 3), lambda: cosine(real("embeddings").astype("f4"))),
    **RADIUS_AND_METRICS,
    **SPARSE_ROWS,
    **LIVE_INDEX,
    **CHOOSING,
    **ACCURATE_RULES,
    **REAL_TABLES,
    **OTHER_ESTIMATORS,
}
