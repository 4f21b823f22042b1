"""`KernelDensity` and the trees."""

import contextlib
import pickle

import numpy as np
import pytest
import sklearn.neighbors
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._dense.smoothing import NAMES, Smoother

every_kernel = pytest.mark.parametrize("kernel", NAMES)


@contextlib.contextmanager
def summed(*, by_search):
    """Force one of the two ways to sum, and check that it alone searched."""
    with pytest.MonkeyPatch.context() as patch, fp.record_plans() as plans:
        patch.setattr(
            "fastproto._estimators.neighbors.density._is_search_quicker", lambda *_: by_search
        )
        patch.setattr("fastproto._estimators.neighbors.source._MOST_BLOCK_COLUMNS", 50)
        yield
    assert bool(plans) == by_search


@every_kernel
@pytest.mark.parametrize("by_search", [False, True])
@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([1, 17, 120]),
    width=st.sampled_from([1, 3]),
    bandwidth=st.sampled_from([1e-3, 0.4, 2.0, 1e6]),
    scale=st.sampled_from([1, 1e-120, 1e120]),
    spread=st.sampled_from([None, 1, 100]),
    metric=st.sampled_from(["euclidean", "manhattan"]),
)
def test_sums_against_the_oracle(
    kernel, by_search, seed, count, width, bandwidth, scale, spread, metric
):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(count, width)) * scale
    queries = np.vstack([rows[:2], random.normal(size=(3, width)) * [[1], [3], [300]] * scale])
    weights = spread and 10.0 ** random.uniform(-spread, spread, count) * (np.arange(count) % 5 < 4)
    bandwidth *= scale
    with summed(by_search=by_search):
        tree = fp.KDTree(rows, metric=metric, sample_weight=weights)
        found = tree.kernel_density(queries, bandwidth, kernel, return_log=True)
    found += Smoother(NAMES.index(kernel), bandwidth).log_volume(width)
    expected = reference.log_kernel_sums(queries, rows, bandwidth, kernel, weights, metric=metric)
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-11)


@every_kernel
@pytest.mark.parametrize("width", [1, 2, 3, 6])
def test_scores_are_scikit_learns(rng, kernel, width):
    X, queries, weights = rng.random((300, width)), rng.random((20, width)), rng.random(300)
    ours, theirs = (
        module.KernelDensity(kernel=kernel, bandwidth="silverman", leaf_size=300).fit(
            X, None, weights
        )
        for module in (fp, sklearn.neighbors)
    )
    np.testing.assert_allclose(
        *(np.exp(each.score_samples(queries)) for each in (ours, theirs)), atol=1e-9
    )
    if kernel in ("gaussian", "tophat"):
        np.testing.assert_allclose(ours.sample(9, 0), theirs.sample(9, 0))


@every_kernel
def test_a_density_in_four_dimensions_integrates_to_one(kernel):
    """Scikit-learn's cosine kernel gives NaN there."""
    radii = np.linspace(0, 2 if Smoother(NAMES.index(kernel), 1).is_compact else 80, 40_001)
    model = fp.KernelDensity(kernel=kernel, bandwidth=2).fit(np.zeros((1, 4)))
    heights = np.exp(model.score_samples(radii[:, None] * [1, 0, 0, 0]))
    assert (heights * 2 * np.pi**2 * radii**3).sum() * radii[1] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("bandwidth", "searches"), [(0.01, True), (1, False)])
@pytest.mark.parametrize("kernel", ["gaussian", "linear"])
def test_a_sum_has_the_same_bits_on_any_engine_threads_or_batch(rng, kernel, bandwidth, searches):
    X, queries = rng.normal(size=(5000, 2)), rng.normal(size=(90, 2))
    model = fp.KernelDensity(kernel=kernel, bandwidth=bandwidth).fit(X, None, rng.random(5000))
    with fp.record_plans() as plans:
        expected = model.score_samples(queries)
    assert bool(plans) == searches
    for name in ("direct", "tree", "int16", "stream") * searches:
        with only_engine(name):
            np.testing.assert_array_equal(model.score_samples(queries), expected)
    again = pickle.loads(pickle.dumps(model)).set_params(n_jobs=1).prepare()
    np.testing.assert_array_equal([again.score(row[None]) for row in queries], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("KDTree", {}),
        ("KDTree", {"metric": "minkowski", "p": 3}),
        ("KDTree", {"metric": "infinity"}),
        ("BallTree", {"metric": "haversine"}),
        ("BallTree", {"metric": "seuclidean", "V": [1, 2]}),
        ("BallTree", {"metric": "pyfunc", "func": lambda x, z: np.abs(x - z).sum()}),
    ],
)
def test_the_trees_answer_as_scikit_learns(rng, name, options):
    X, queries, radii = rng.random((80, 2)), rng.random((9, 2)), rng.random(9) / 3
    ours, theirs = (getattr(module, name)(X, **options) for module in (fp, sklearn.neighbors))
    for call in (
        lambda tree: tree.query(queries, 3),
        lambda tree: tree.query_radius(queries, radii, count_only=True),
        lambda tree: [
            *map(np.concatenate, tree.query_radius(queries, [0.3], True, sort_results=True))
        ],
        lambda tree: np.sort(tree.query_radius(queries, 0.3)[0]),
        lambda tree: tree.kernel_density(queries, 0.2, rtol=0),
        lambda tree: tree.two_point_correlation(queries, [0.1, 0.3, 0.5]),
        lambda tree: tree.data,
    ):
        np.testing.assert_allclose(call(ours), call(theirs), rtol=1e-9)


def test_a_tree_counts_for_radii_in_any_order_and_can_be_fitted_to():
    tree = fp.KDTree([[0], [3], [4]])
    assert tree.two_point_correlation([[0]], [np.inf, -1, 3, 3]).tolist() == [3, 0, 2, 2]
    assert_same(fp.NearestNeighbors(n_neighbors=1).fit(tree).kneighbors([[5]]), tree.query([[5]]))
    with pytest.raises(ValueError, match="read-only"):
        tree.data[0] = 9


@pytest.mark.parametrize(
    "bad",
    [
        {"bandwidth": 0},
        {"bandwidth": "wide"},
        {"kernel": "box"},
        {"metric": "cosine"},
        {"atol": -1},
    ],
)
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        fp.KernelDensity(**bad).fit([[0], [1]])


@pytest.mark.parametrize("k", [3, 900])
def test_counts_are_those_of_a_search_even_at_the_radius(rng, k):
    X, queries = rng.normal(size=(3000, 19)), rng.normal(size=(60, 19))
    tree = fp.KDTree(X)
    radii = tree.query(queries, k)[0][:, -1] * np.resize([1, 1 + 1e-9], 60)
    radii[::4] = np.nextafter(radii[::4], 0)
    with fp.record_plans() as plans:
        counts = tree.query_radius(queries, radii, count_only=True)
    assert counts.tolist() == [k - 1, k, k, k] * 15
    assert plans[-1].queries == 60


@pytest.mark.parametrize(
    ("metric", "n_radii", "n_searched"),
    [("manhattan", 60, 59 * 20), ("hamming", 3, 2 * 20), ("hamming", 60, 20)],
)
def test_pairs_are_counted_for_each_radius_or_listed_once(rng, metric, n_radii, n_searched):
    X, queries = rng.integers(0, 4, (700, 60)), rng.integers(0, 4, (20, 60))
    distances = fp.pairwise_distances(queries, X, metric).ravel()
    radii = np.unique(distances)[::-1][:n_radii]
    radii = np.append(radii, rng.uniform(0, radii.max(), n_radii - len(radii)))
    with only_engine("direct") as plans:
        counts = fp.BallTree(X, metric=metric).two_point_correlation(queries, radii)
    assert counts.tolist() == (distances <= radii[:, None]).sum(axis=1).tolist()
    assert plans[-1].queries == n_searched


def test_a_python_metric_counts_too(rng):
    X, radii = rng.integers(0, 9, (40, 2)), [0, 3, 5]
    ours = fp.BallTree(X, metric=lambda x, z: np.abs(x - z).sum())
    is_within = fp.pairwise_distances(X[:3], X, "manhattan") <= np.reshape(radii, (3, 1, 1))
    counts = is_within.sum(axis=2)
    assert ours.query_radius(X[:3], radii, count_only=True).tolist() == counts.diagonal().tolist()
    assert ours.two_point_correlation(X[:3], radii).tolist() == counts.sum(axis=1).tolist()
