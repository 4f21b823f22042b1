"""The workloads for radius search, and for the metrics that are not norms."""

from typing import Any

import fair  # noqa: F401
import numpy as np
from contest import Contest, Workloads, close, exact, mostly_equal, peers
from datasets import Data, blobs, real, uniform
from scipy.spatial.distance import cdist
from sklearn import metrics, neighbors
from sklearn.cluster import DBSCAN
from timing import ByDotProduct

import fastproto as fp

_CHECKED = 20  # queries


def within(data: Data, matches: int) -> Contest:
    """Each side gives its lists, and its counts are compared."""
    distances = cdist(data.queries[: 2 * 10**7 // len(data.X)], data.X)
    radius = float(np.quantile(distances, matches / len(data.X)))
    expected = np.concatenate([np.sort(row[row <= radius]) for row in distances[:_CHECKED]])

    def agrees(found: fp.Matches, theirs: Any) -> bool:
        counts = np.diff(theirs) if len(theirs) > len(data.queries) else [*map(len, theirs)]
        return mostly_equal(np.diff(found.offsets), counts)

    return Contest(
        lambda: fp.within(data.queries, data.X, radius),
        peers("within", data, radius),
        lambda found: exact(found.distances, expected),
        agrees,
    )


def count_within(data: Data, share: float) -> Contest:
    """The radius holds this share of the rows."""
    distances = cdist(data.queries[:_CHECKED], data.X)
    radius = float(np.quantile(distances, share))
    return Contest(
        lambda: fp.count_within(data.queries, data.X, radius),
        peers("count_within", data, radius),
        lambda counts: exact(counts, (distances <= radius).sum(axis=1)),
        mostly_equal,
    )


def by_metric(data: Data, metric: str, distances: Any, k: int = 10, **params: Any) -> Contest:
    """`distances` are those from the first few queries."""
    return Contest(
        lambda: fp.nearest(data.queries, data.X, k, metric=metric, **params).distances,
        peers(metric, data, k),
        lambda found: np.allclose(found[:_CHECKED], np.sort(distances)[:, :k], rtol=1e-9, atol=0),
        close,
    )


def inner_product(data: Data) -> Contest:
    return by_metric(data, "inner_product", -data.queries[:_CHECKED].astype("f8") @ data.X.T)


def hamming(n: int, m: int, n_bits: int) -> Contest:
    rows = np.random.default_rng(0).integers(0, 256, (n + m, n_bits // 8), np.uint8)
    bits = np.unpackbits(rows, axis=1).view(bool)
    distances = cdist(bits[n : n + _CHECKED], bits[:n], "hamming")
    return by_metric(Data(rows[:n], None, rows[n:]), "hamming", distances, packed=True)


def haversine(n: int, m: int) -> Contest:
    """Places that are spread evenly over the sphere."""
    heights, turns = np.random.default_rng(0).uniform(-1, 1, (2, n + m))
    places = np.column_stack([np.arcsin(heights), np.pi * turns])
    distances = metrics.pairwise.haversine_distances(places[n : n + _CHECKED], places[:n])
    return by_metric(Data(places[:n], None, places[n:]), "haversine", distances)


def termwise(metric: str) -> Contest:
    """Canberra and Bray-Curtis are for amounts, so their blobs are made positive."""
    data, random = blobs(20_000, 2_000, 64), np.random.default_rng(0)
    sides = [
        np.where(random.random(rows.shape) < 0.1, np.nan, rows)
        if metric == "nan_euclidean"
        else np.abs(rows)
        for rows in (data.X, data.queries)
    ]
    distances = metrics.pairwise_distances(
        sides[1][:_CHECKED].astype("f8"), sides[0].astype("f8"), metric
    )
    return by_metric(Data(sides[0], None, sides[1]), metric, distances)


def dbscan(data: Data, neighbors_each: int = 10) -> Contest:
    """With a cosine radius that gives the average row so many neighbours."""
    eps = float(
        np.quantile(cdist(data.queries[:500], data.X, "cosine"), neighbors_each / len(data.X))
    )

    def cluster(module: Any) -> Any:
        transformer = module.RadiusNeighborsTransformer(radius=eps, metric="cosine", n_jobs=-1)
        return DBSCAN(eps, metric="precomputed").fit_predict(transformer.fit_transform(data.X))

    return Contest(
        lambda: cluster(fp),
        {"scikit-learn's": lambda: cluster(neighbors)},
        lambda labels: labels.max() > 1,
        lambda ours, theirs: metrics.adjusted_rand_score(ours, theirs) > 0.99,
    )


RADIUS_AND_METRICS: Workloads = {
    "within, blobs at 128, 50 matches": (
        ByDotProduct(4, 2.5),
        lambda: within(blobs(100_000, 5_000, 128), 50),
    ),
    "within, uniform at 3, 30 matches": (3, lambda: within(uniform(10**6, 10**5, 3), 30)),
    "count_within, uniform 200,000 x 5,000 x 3, a third of the rows": (
        None,
        lambda: count_within(uniform(200_000, 5_000, 3), 1 / 3),
    ),
    "inner_product, blobs at 128": (
        ByDotProduct(3, 2),
        lambda: inner_product(blobs(100_000, 5_000, 128)),
    ),
    "inner_product, blobs 100,000 x 30 x 768": (
        None,
        lambda: inner_product(blobs(100_000, 30, 768)),
    ),
    "hamming, 200,000 x 2,000 x 1,024 packed bits": (
        ByDotProduct(1.5, 1),
        lambda: hamming(200_000, 2_000, 1024),
    ),
    "haversine, 1,000,000 x 100,000": (10, lambda: haversine(10**6, 10**5)),
    "nan_euclidean, blobs 20,000 x 2,000 x 64": (5, lambda: termwise("nan_euclidean")),
    "canberra, the same": (5, lambda: termwise("canberra")),
    "braycurtis, the same": (5, lambda: termwise("braycurtis")),
    "DBSCAN through a radius graph, embeddings": (
        3,
        lambda: dbscan(real("embeddings").astype("f4")),
    ),
}
