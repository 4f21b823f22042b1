"""Each metric where it is ill-conditioned, beside exact arithmetic."""

import decimal
import math
from decimal import Decimal

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import silhouette_score

import fastproto as fp


@pytest.fixture(autouse=True)
def many_digits():
    with decimal.localcontext(prec=60):
        yield


def _sine(x):
    return sum((-1) ** n * x ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(40))


def _cosine(x):
    return 1 - 2 * _sine(x / 2) ** 2


def _haversine(x, z):
    north, east = (_sine((a - b) / 2) ** 2 for a, b in zip(x, z, strict=True))
    h = north + _cosine(x[0]) * _cosine(z[0]) * east
    return 2 * math.atan2(h.sqrt(), (1 - h).sqrt())


def _norm(p):
    return lambda x, z: sum(abs(a - b) ** p for a, b in zip(x, z, strict=True)) ** (1 / Decimal(p))


def _angle(x, z):
    return 1 - np.dot(x, z) / (np.dot(x, x) * np.dot(z, z)).sqrt()


EXACT = {
    "euclidean": _norm(2),
    "nan_euclidean": _norm(2),
    "manhattan": _norm(1),
    "minkowski": _norm(30),
    "chebyshev": lambda x, z: abs(x - z).max(),
    "canberra": lambda x, z: (abs(x - z) / (abs(x) + abs(z))).sum(),
    "braycurtis": lambda x, z: abs(x - z).sum() / abs(x + z).sum(),
    "cosine": _angle,
    "correlation": lambda x, z: _angle(x - x.sum() / len(x), z - z.sum() / len(z)),
}


def exactly(function, *rows):
    return float(function(*(np.array([*map(Decimal, row)]) for row in rows)))


@pytest.mark.parametrize("metric", EXACT)
@pytest.mark.parametrize("scale", [1e-280, 1, 1e280])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_rows_that_are_nearly_equal_or_nearly_opposite(rng, metric, scale, form):
    for offset, sign in (0, 1), (0, -1), (1e12, 1):
        x = scale * (offset + rng.normal(size=9))
        z = sign * x * (1 + 1e-14 * rng.normal(size=9))
        options = {"metric": metric} | ({"p": 30} if metric == "minkowski" else {})
        slack = 1e-14 if metric in ("cosine", "correlation") else 0
        expected = pytest.approx(exactly(EXACT[metric], x, z), rel=1e-12, abs=slack)
        assert fp.pairwise_distances(form([x]), form([z]), **options).item() == expected
        assert fp.nearest(form([x]), form([z]), **options).distances.item() == expected


@pytest.mark.parametrize(
    ("x", "z"),
    [
        ([0.3, 0.1], [-0.3 + 1e-9, 0.1 - math.pi]),  # antipodes
        ([0.0, 0.0], [0.0, math.pi - 3e-8]),
        ([0.5, math.pi - 1e-9], [0.5, 3e-10 - math.pi]),  # across the date line
        ([0.5, 1e-10], [0.5, 2 * math.pi - 1e-9]),
        ([math.pi / 2 - 1e-9, 0], [math.pi / 2 - 2e-9, 3]),  # across a pole
        ([1e-200, 0], [0, 3e-200]),
    ],
)
def test_places(x, z):
    expected = pytest.approx(exactly(_haversine, x, z), rel=1e-12, abs=0)
    assert fp.pairwise_distances([x], [z], "haversine").item() == expected


@pytest.mark.parametrize("ids", [[1800000000000000001, 1800000000000000002], [2**100, 2**100 + 1]])
def test_hamming_refuses_integers_that_float64_would_merge(ids):
    X = np.array(ids)[:, None]
    for call in (
        fp.pairwise_distances,
        fp.PrototypeIndex,
        lambda X, metric: fp.nearest(X, [[0]], metric=metric),
    ):
        with pytest.raises(ValueError, match="cannot tell integers beyond 2.53 apart"):
            call(X, metric="hamming")
    assert fp.pairwise_distances([[2**53 - 1]], [[2**53 - 2]], "hamming").item() == 1


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_a_row_with_no_direction_is_at_zero_from_itself(metric):
    distances = fp.pairwise_distances([[0, 0], [1, 2], [2, 1], [0, 0]], metric=metric)
    assert distances[0].tolist() == [0, 1, 1, 1]
    assert -1 < silhouette_score(distances, [0, 1, 1, 0], metric="precomputed") < 1


@pytest.mark.parametrize(
    "weights", ["uniform", "distance", lambda lists: [np.ones(len(each)) for each in lists]]
)
def test_a_row_at_infinite_distance_has_no_vote(weights):
    X = [[0, np.nan], [1, np.nan], [np.nan, 5], [np.nan, 6], [np.nan, 7]]
    y, query = [1, 3, 100, 100, 100], [[0.5, np.nan]]
    options = {"metric": "nan_euclidean", "weights": weights}
    for model in (
        fp.KNeighborsRegressor(3, **options),
        fp.RadiusNeighborsRegressor(np.inf, **options),
    ):
        assert model.fit(X, y).predict(query).tolist() == [2]
    for model in (
        fp.KNeighborsClassifier(5, **options),
        fp.RadiusNeighborsClassifier(np.inf, **options),
    ):
        assert model.fit(X, y).predict_proba(query).tolist() == [[0.5, 0.5, 0]]
        assert model.predict(query).tolist() == [1]
