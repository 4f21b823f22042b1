"""Many small classes are searched in one pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blobs, estimator_options, metric_options

import fastproto as fp
from fastproto._jit import tuning


def one_by_one(make, call):
    """The result when every class has a search of its own, with no screen."""
    with tuning.override(small_class_rows=0), fp.use_engine("direct"):
        return call(make())


@given(
    seed=st.integers(0, 2**32),
    sizes=st.lists(st.integers(4, 90), min_size=2, max_size=12),
    n_queries=st.sampled_from([None, 1, 2, 50]),
    k=st.integers(1, 3),
    levels=st.sampled_from([2, 1000]),
    metric=st.sampled_from(["euclidean", "euclidean", "cosine", "manhattan"]),
    direction=st.sampled_from(["nearest", "furthest"]),
    tuned=st.fixed_dictionaries(
        {
            "small_class_rows": st.sampled_from([60, 4096]),
            "panel_bytes": st.sampled_from([1000, 2**17]),
            "stream_bytes": st.sampled_from([2000, 2**23]),
            "task_seconds": st.sampled_from([1e-9, 1.0]),
            "streams_integers": st.booleans(),
        }
    ),
)
def test_one_pass_equals_a_search_of_each(
    seed, sizes, n_queries, k, levels, metric, direction, tuned
):
    random = np.random.default_rng(seed)
    y = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, options = random.integers(0, levels, (len(y), 5)) * 1.0, metric_options(metric, 5)
    queries = n_queries and random.integers(0, levels, (n_queries, 5))

    def search(index):
        return getattr(index, direction)(queries, k, per_class=True)

    expected = one_by_one(lambda: fp.PrototypeIndex(X, y, **options), search)
    with tuning.override(**tuned):
        assert_same(search(fp.PrototypeIndex(X, y, **options)), expected)


@pytest.mark.parametrize(("metric", "engine"), [("euclidean", "stream"), ("manhattan", "direct")])
def test_only_large_classes_have_passes_of_their_own(rng, metric, engine):
    y = np.append(np.arange(3000) % 300, [7] * 5000)
    index = fp.PrototypeIndex(rng.normal(size=(8000, 20)), y, metric=metric)
    with fp.record_plans() as plans:
        index.nearest(rng.normal(size=(30, 20)), per_class=True)
    assert [plan.prototypes for plan in plans] == [5010, 2990]
    assert plans[1].engine == engine


@pytest.mark.parametrize("prototype", ["nearest", "furthest", "k_nearest"])
@pytest.mark.parametrize("small_class_rows", [12, 4096])
def test_the_rules_take_many_classes_at_once(rng, small_blocks, prototype, small_class_rows):
    X, y = rng.integers(0, 3, (200, 2)), rng.geometric(0.15, 200) % 11
    y, weights = y.max() - y, rng.integers(0, 3, 200)  # The large classes come last.

    def make():
        return fp.MEDClassifier(prototype, 4).fit(X, y, weights)

    def results(model):
        methods = model.predict, model.class_distances, model.class_prototypes
        return [*(method(X[:40]) for method in methods), fp.leave_one_out(model, X, y).predictions]

    expected = one_by_one(make, results)
    with tuning.override(small_class_rows=small_class_rows):
        assert_same(results(make()), expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "mahalanobis"])
@pytest.mark.parametrize("has_ties", [False, True])
def test_many_means_are_searched(rng, metric, has_ties):
    X, y = blobs(rng, 400, 19, classes=100)
    queries = rng.normal(size=(300, 19))
    if has_ties:  # Equal on paper, but each mean sums the same terms in another order.
        X, queries = rng.permuted(np.tile(X[0], (100, 1)), axis=1)[y], queries[:, :1] + 0 * queries
    model = fp.MEDClassifier(**estimator_options(metric, 19)).fit(X, y, y != 0)
    with fp.record_plans() as plans:
        predictions = model.predict(queries)
    assert plans[0].prototypes == 99
    np.testing.assert_array_equal(predictions, model.class_distances(queries).argmin(axis=1))
