import tracemalloc

import numpy as np
import pytest
import sklearn.neighbors
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from support import blobs, finite_differences
from threadpoolctl import ThreadpoolController

import fastproto as fp
from fastproto import reference
from fastproto._dense.soft_neighbors import objective_and_gradient
from fastproto._jit import Run, tuning

NCA = fp.NeighborhoodComponentsAnalysis


@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([2, 7, 27]),
    width=st.sampled_from([1, 3, 11]),
    scale=st.sampled_from([0.1, 1, 6]),
    offset=st.sampled_from([0, 1e6]),
)
def test_the_objective_against_the_oracle_and_its_gradient(seed, count, width, scale, offset):
    X, y = blobs(np.random.default_rng(seed), count, width)
    X *= scale
    with tuning.override(step_seconds=0):
        value, gradient = objective_and_gradient(X + offset, y, Run())
    assert value == pytest.approx(reference.nca_objective((X + offset).tolist(), y), abs=1e-10)
    expected = finite_differences(lambda rows: objective_and_gradient(rows, y, Run())[0], X)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"n_components": 2}, {"n_components": 4}, {"init": "random"}]
)
def test_it_takes_scikit_learns_steps(rng, options):
    X, y = blobs(rng, 150, 5, apart=0.5)
    ours, theirs = (
        kind(max_iter=4, random_state=0, **options).fit(X, y)
        for kind in (NCA, sklearn.neighbors.NeighborhoodComponentsAnalysis)
    )
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X), rtol=1e-6, atol=1e-8)
    assert ours.n_iter_ == theirs.n_iter_


def test_blas_is_limited_for_the_optimisers_own_steps_alone(rng, monkeypatch):
    blas = ThreadpoolController().select(user_api="blas")
    seen = {"optimiser": set(), "callback": set(), "before": set(), "after": set()}

    def note(where):
        seen[where].update(each["num_threads"] for each in blas.info())

    def watched_minimize(loss, *arguments, **options):
        def watched_loss(flat):
            found = loss(flat)
            note("optimiser")
            return found

        return minimize(watched_loss, *arguments, **options)

    def failing_callback(flat, iteration):
        note("callback")
        if iteration > 2:
            raise InterruptedError

    monkeypatch.setattr("fastproto._estimators.neighbors.components.minimize", watched_minimize)
    X, y = blobs(rng, 150, 5, apart=0.5)
    with blas.limit(limits=2):
        note("before")
        NCA(max_iter=2).fit(X, y)
        with pytest.raises(InterruptedError):
            NCA(callback=failing_callback).fit(X, y)
        note("after")
    assert seen["optimiser"] <= {1}
    assert seen["callback"] == seen["after"] == seen["before"]


@pytest.mark.parametrize("batch_size", [None, 100])
def test_the_threads_change_no_bit(rng, batch_size):
    X, y = blobs(rng, 400, 5)
    first, second = (
        NCA(max_iter=3, batch_size=batch_size, random_state=0, n_jobs=n_jobs).fit(X, y)
        for n_jobs in (1, None)
    )
    np.testing.assert_array_equal(first.components_, second.components_)


@pytest.mark.parametrize("unit", [1e-6, 1, 255])
def test_batches_find_the_features_that_matter_in_any_unit(rng, unit):
    y = np.arange(1500) % 2
    X = np.column_stack([y + 0.2 * rng.normal(size=1500), rng.normal(size=(1500, 15))]) * unit
    model = NCA(batch_size=200, random_state=0).fit(X[:1000], y[:1000])
    errors = [
        fp.leave_one_out(fp.KNeighborsClassifier(1), rows, y[1000:]).error
        for rows in (X[1000:], model.transform(X[1000:]))
    ]
    assert errors[0] > 0.2 > 0.08 > errors[1]


def test_it_holds_no_square_array(rng):
    X, y = blobs(rng, 3000)
    model = NCA(max_iter=1).fit(X[:50], y[:50])
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2
