"""`PrototypeClassifier` with a matrix for each class."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blobs, finite_differences, only_engine
from threadpoolctl import threadpool_limits

import fastproto as fp
from fastproto import reference
from fastproto._data.table import Table
from fastproto._dense import class_matrices as kernels
from fastproto._estimators.prototypes import matrix_training
from fastproto._estimators.prototypes.criterion import Adam
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.matrix_training import MatrixCodebook
from fastproto._estimators.prototypes.subspace import Subspace
from fastproto._jit import Run, tuning


def as_rows(X, y):
    return DistinctRows(Table(X, "X"), np.arange(len(X)), y.astype("i8"), np.ones(len(X)), 3)


def random_batch(random, count, width, rank, n_prototypes, n_matrices):
    """Rows, a codebook, and its matrices as the oracle takes them. All are exact in float32."""
    X, y = blobs(random, count, width, apart=0.3)
    prototypes = random.normal(size=(n_prototypes, width)).astype("f4").astype("f8")
    W = random.normal(size=(n_matrices, rank, width)).astype("f4")
    matrices = np.pad(W.transpose(0, 2, 1), [(0, 0), (0, 0), (0, -rank % 16)]).copy()
    owners = np.sort(np.arange(n_prototypes) % 3).astype("i8")
    return X.astype("f4"), y, MatrixCodebook(None, prototypes, owners, matrices), W.astype("f8")


@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 35), st.integers(1, 35), st.integers(3, 60)),
    n_matrices=st.sampled_from([1, 3]),
)
def test_a_batchs_criterion_against_the_oracle(seed, shape, n_matrices):
    X, y, book, W = random_batch(np.random.default_rng(seed), *shape, n_matrices)
    X, y = X[:18], y[:18]
    with tuning.override(task_seconds=1e-12):
        found = book.assess_block(as_rows(X, y), X, 5, 2).criterion
    W = np.broadcast_to(W, (3, *W.shape[1:]))
    expected = reference.matrix_criterion(X, y, book.prototypes, book.owners, W, 5)
    assert found == pytest.approx(expected, abs=2e-3 if min(shape[1:3]) < 3 else 1e-5)


@pytest.mark.parametrize(("width", "rank", "n_matrices"), [(4, 2, 3), (20, 1, 3), (2, 17, 1)])
def test_the_gradient_against_finite_differences(rng, width, rank, n_matrices):
    X, y, book, W = random_batch(rng, 55, width, rank, 5, n_matrices)

    def criterion(at):
        every = np.broadcast_to(at, (3, rank, width))
        return reference.matrix_criterion(X, y, book.prototypes, book.owners, every, 5)

    found = book.gradient(X, book.assess_block(as_rows(X, y), X, 5, 2), 2)
    expected = finite_differences(criterion, W)
    tolerance = 1e-3 * np.abs(expected).max()
    np.testing.assert_allclose(found[..., :rank].transpose(0, 2, 1), expected, atol=tolerance)
    assert not found[..., rank:].any()


def test_the_kernel_takes_adams_steps(rng):
    start, matrices = rng.random((5, 32), "f4"), rng.random((3, 5, 32), "f4")
    expected, adam = matrices.astype("f8"), Adam()
    state = kernels.AdamState(np.zeros_like(matrices), np.zeros_like(matrices))
    for taken in range(1, 5):
        gradient = rng.standard_normal(matrices.shape, "f4")
        pull = expected - (0.8 * expected.mean(axis=0) + 0.2 * start)
        expected += adam.step(gradient + 0.7 * pull, 0.1)
        step = kernels.AdamStep(0.1 * (1 - 0.99**taken) ** 0.5 / (1 - 0.9**taken), 0.7, 0.2)
        kernels.step_matrices(matrices, start, gradient, state, step, 2)
    np.testing.assert_allclose(matrices, expected, atol=1e-4)


@pytest.mark.parametrize("width", [6, 90])
def test_the_subspace_has_the_principal_axes(rng, width):
    X = 1e6 + rng.normal(size=(500, width)) * 0.5 ** np.arange(width)
    rows = as_rows(X, np.zeros(500))
    subspace = Subspace.fit(rows, np.ones(width), 4, 0, Run())
    expected = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:4]
    np.testing.assert_allclose(np.abs(subspace.axes @ expected.T), np.eye(4), atol=1e-6)
    coordinates = subspace.coordinates(rows, Run())
    assert coordinates.var(axis=0).mean() == pytest.approx(1, rel=1e-5)
    steps = subspace.lift(coordinates[:9].astype("f8"), 1)
    np.testing.assert_allclose(
        subspace.project(subspace.centre + steps, 1), coordinates[:9], atol=1e-6
    )


def needles(rng, count, width=6):
    """Long thin classes that cross at one mean, each at an angle of its own."""
    y = np.arange(count) % 3
    directions = np.random.default_rng(1).normal(size=(3, width))
    return rng.normal(size=(count, 1)) * directions[y] + 0.1 * rng.normal(size=(count, width)), y


def oracle_distances(model, X):
    W = dict(zip(model.classes_, model.components_, strict=True))
    given = model.prototypes_, model.prototype_labels_, W
    return [list(reference.matrix_distances(*given, x).values()) for x in X]


def test_auto_learns_matrices_where_a_diagonal_fails(rng):
    (X, y), test = needles(rng, 900), needles(rng, 900)
    model = fp.PrototypeClassifier(3).fit(X, y)
    diagonal = fp.PrototypeClassifier(3, rank=0).fit(X, y)
    assert model.score(*test) > max(0.85, diagonal.score(*test) + 0.05)
    assert (model.components_.shape, diagonal.components_) == ((3, 6, 6), None)
    np.testing.assert_allclose(1 / model.sigma_, np.linalg.norm(model.components_, axis=1))
    np.testing.assert_allclose(model.class_distances(X[:9]), oracle_distances(model, X[:9]), 1e-10)
    np.testing.assert_array_equal(model.predict(X), model.class_distances(X).argmin(axis=1))
    assert model.history_["error"][-1] < model.history_["error"][0] / 2
    again = fp.PrototypeClassifier(3, **model.best_params_).fit(X, y)
    np.testing.assert_array_equal(again.components_, model.components_)

    for each in (model, diagonal):
        squares = each.class_distances(X) ** 2
        found = each.decision_boundary(2, 0)(X)
        np.testing.assert_allclose(found, squares[:, 2] - squares[:, 0], atol=1e-9)
    assert fp.plot.class_weights(model).images[0].get_array().shape == (3, 6)
    assert fp.plot.prototypes(model, (2, 3)).images


def test_auto_stays_diagonal_where_a_matrix_overfits(rng):
    X = rng.normal(size=(300, 60))
    y = X[:, 0] + 0.2 * rng.normal(size=300) > 0
    model = fp.PrototypeClassifier(2).fit(X, y)
    assert model.components_ is None
    assert model.trials_["rank"].max() == 48
    np.testing.assert_array_equal(model.sigma_, fp.PrototypeClassifier(2, rank=0).fit(X, y).sigma_)
    assert fp.PrototypeClassifier(2, rank=3, learn_weights=False).fit(X, y).components_ is None


def test_the_model_depends_on_the_values_and_the_seed_alone(rng):
    X, y = blobs(rng, 700, 200, apart=0.1)
    X, order = np.rint(X.clip(0) * 20), rng.permutation(700)

    def fit(X, y, **options):
        model = fp.PrototypeClassifier(9, rank=20, shrinkage=1, max_iter=2, **options).fit(X, y)
        return model.prototypes_, model.components_

    with threadpool_limits(1):
        expected = fit(X, y, n_jobs=1)
    with tuning.override(task_seconds=1e-12):
        assert_same(fit(X[order], y[order]), expected)
    with tuning.override(shard_bytes=100_000):  # Too little to keep the rows' coordinates.
        assert_same(fit(X.astype("u1"), y), expected)
    assert_same(fit(scipy.sparse.csr_array(X), y), expected)
    assert not np.array_equal(fit(X, y, random_state=1)[1], expected[1])


@pytest.mark.parametrize("is_shared", [False, True])
def test_distances_have_the_same_bits_in_any_batch(rng, monkeypatch, is_shared):
    monkeypatch.setattr(matrix_training, "_MOST_MATRICES", 2 if is_shared else 3)
    X, y = needles(rng, 300)
    model = fp.PrototypeClassifier(40, rank=4, shrinkage=1, max_iter=3).fit(X + 1e6, y)
    assert np.array_equal(*model.components_[:2]) == is_shared
    expected = model.class_distances(X := X + 1e6)
    np.testing.assert_allclose(expected[:5], oracle_distances(model, X[:5]), 1e-9)
    np.testing.assert_array_equal(model.predict(X), expected.argmin(axis=1))
    np.testing.assert_array_equal(model.class_distances(X[7:8]), expected[7:8])
    with only_engine("float32"), tuning.override(chunk_bytes=2000, stream_bytes=500):
        np.testing.assert_array_equal(model.class_distances(X), expected)


def test_awkward_features_and_classes(rng):
    X, y = needles(rng, 600)
    X = np.column_stack([X * [1, 1e-6, 1e9, 1, 1, 1], np.full(600, 1e20), X[:, 0]])
    X, y = np.vstack([X, X[:50], X[:2] + 5]), np.append(y, [*y[:50], 3, 4])
    weights = np.append(np.ones(651), 0)
    model = fp.PrototypeClassifier(4, rank=8).fit(X, y, weights)
    assert model.score(X[:600], y[:600]) > 0.8
    assert model.components_.shape == (5, 8, 8)
    assert not model.components_[..., 6].any()
    assert np.isfinite(model.sigma_).all() and (model.sigma_ > 0).all()
    assert np.isinf(model.class_distances(X)).any(axis=0).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("scale", [0, 1e-100, 1e100])
@pytest.mark.parametrize("n_classes", [1, 3, 30])
def test_extreme_values_and_classes_of_one_row(rng, scale, n_classes):
    X, y = blobs(rng, 30, classes=n_classes)
    model = fp.PrototypeClassifier(rank=2, max_iter=2).fit(X * scale, y)
    assert np.isfinite(model.class_distances(X * scale)).all()


def test_many_classes_and_features_make_a_small_model(rng):
    X, y = blobs(rng, 600, 500, classes=200)
    model = fp.PrototypeClassifier(200, rank=30, shrinkage=1, max_iter=1).fit(X, y)
    assert model.components_.shape == (200, 30, 500)
    assert len(pickle.dumps(model)) < model.components_.nbytes / 10
    assert model.score(X, y) == 1


def test_it_streams_a_map(rng, tmp_path):
    X, y = blobs(rng, 20_000, 200, apart=0.1)
    np.save(tmp_path / "rows.npy", X)
    model = fp.PrototypeClassifier(6, rank=8, shrinkage=1, max_iter=1).fit(X[:99], y[:99])
    with tuning.override(chunk_bytes=2**20, shard_bytes=2**20):
        tracemalloc.start()
        model.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"), y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < X.nbytes / 5


def test_an_interrupted_fit_leaves_the_earlier_model(rng, monkeypatch, capsys):
    X, y = needles(rng, 90)
    model = fp.PrototypeClassifier(rank=2, max_iter=2, progress=True).fit(X, y)
    assert "fastproto" in capsys.readouterr().err
    expected = model.class_distances(X)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(kernels, "step_matrices", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X + 1, y)
    np.testing.assert_array_equal(model.class_distances(X), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 7}, "rank=7 is above the number of features"),
        ({"rank": -1}, "rank"),
        ({"rank": "full"}, "rank"),
        ({"shrinkage": -1}, "shrinkage"),
        ({"n_prototypes": 6, "max_iter": 0}, "one prototype for each class.*n_prototypes=3"),
    ],
)
def test_errors(rng, options, message):
    with pytest.raises(ValueError, match=message):
        fp.PrototypeClassifier(**options).fit(*needles(rng, 30)).decision_boundary(0, 1)
