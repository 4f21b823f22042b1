import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blobs, column, finite_differences, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._data.labels import as_labels
from fastproto._data.table import Table
from fastproto._estimators.prototypes import codebook
from fastproto._estimators.prototypes.criterion import assess
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.search import ClassWeightedRows
from fastproto._jit import tuning
from fastproto._jit.run import Run

OWNERS = np.arange(6) // 2


def state(model):
    return model.prototypes_, model.prototype_labels_, model.sigma_


def stepped(X, y, prototypes, sigma, rate):
    found = ClassWeightedRows(prototypes, OWNERS, 3).find(X, y, sigma, Run())
    moved = prototypes.copy()
    codebook.move_prototypes(moved, X, assess(found, y, OWNERS, 5), 5, rate, 2)
    return moved


@given(seed=st.integers(0, 2**32), width=st.integers(1, 20))
def test_a_step_against_the_oracle(seed, width):
    random = np.random.default_rng(seed)
    (X, y), sigma = blobs(random, 30, width, apart=0.5), random.uniform(0.5, 2, (3, width))
    prototypes = random.normal(size=(6, width))
    X[0] = prototypes[1]
    expected = reference.prototype_step(X, y, prototypes, OWNERS, sigma, 5, 0.3)
    np.testing.assert_allclose(stepped(X, y, prototypes, sigma, 0.3), expected, atol=1e-12)


def test_a_small_step_goes_against_the_gradient(rng):
    prototypes, sigma = rng.normal(size=(6, 3)), rng.uniform(0.5, 2, (3, 3))
    X, y = blobs(rng, 6, apart=0.5)
    for x, label in zip(X[:, None], y[:, None], strict=True):
        gradient = finite_differences(
            lambda at, x=x, label=label: reference.cdw_criterion(
                x, label, sigma, (at, OWNERS), beta=5
            ),
            prototypes,
        )
        distances = reference.cdw_distances(prototypes, OWNERS, sigma, x[0])
        factor = distances.pop(label[0]) * min(distances.values()) * 4 / 5
        step = (stepped(x, label, prototypes, sigma, 1e-6) - prototypes) / 1e-6
        np.testing.assert_allclose(step, -factor * sigma[OWNERS] ** 2 * gradient, 1e-4, 1e-7)


def test_a_round_of_k_means_against_the_oracle(rng, small_blocks):
    (X, y), sigma, run = blobs(rng, 300), rng.uniform(0.5, 2, (3, 3)), Run()
    X[200:], y[200:] = X[:100], y[:100]
    centres = np.vstack([rng.normal(size=(5, 3)), [[99, 99, 99]]])
    expected = reference.k_means_round(X, y, centres, OWNERS, sigma)
    rows = DistinctRows.of(Table(X, "X"), as_labels(y, 300, "y"), None, rng, run)
    assert len(rows) == 200
    codebook.refine(rows, centres, OWNERS, sigma, 1, run)
    np.testing.assert_allclose(centres, expected, atol=1e-13)


def rings(rng, count):
    """Radius tells the classes apart. Three more features, in large units, are noise."""
    plane = rng.normal(size=(count, 2))
    y = np.digitize(np.hypot(*plane.T), [0.9, 1.5])
    return np.column_stack([plane, 1e3 * rng.normal(size=(count, 3)), np.full(count, 0.1)]), y


def test_it_beats_its_start_and_all_the_rows(rng):
    (X, y), test = rings(rng, 2000), rings(rng, 2000)
    model = fp.PrototypeClassifier(30, rank=0).fit(X, y)
    assert model.score(*test) > 0.9
    assert fp.PrototypeClassifier(30, max_iter=0).fit(X, y).score(*test) < 0.7
    assert model.history_["error"][-1] < model.history_["error"][0] / 3
    assert model.n_iter_ == 21
    best = model.trials_["held_out_error"].argmin()
    assert {name: model.trials_[name][best] for name in model.best_params_} == model.best_params_
    expected = [list(reference.cdw_distances(*state(model), x).values()) for x in X[:20]]
    np.testing.assert_allclose(model.class_distances(X[:20]), expected, rtol=1e-12)
    np.testing.assert_array_equal(model.predict(X), model.class_distances(X).argmin(axis=1))
    assert len(pickle.dumps(model)) < X.nbytes / 20


def test_it_keeps_its_start_where_learning_does_harm(rng):
    X, y = blobs(rng, 600, 10, apart=0.5)
    model = fp.PrototypeClassifier(3, learn_weights=False, beta=4, learning_rate=1e6).fit(X, y)
    assert (model.best_params_["learning_rate"], model.n_iter_) == (0, 1)
    np.testing.assert_allclose(model.prototypes_, fp.MEDClassifier().fit(X, y).means_, atol=1e-13)
    assert (model.sigma_ == 1).all()


def test_the_model_depends_on_the_values_and_the_seed_alone(rng):
    X, y = blobs(rng, 1500, 20, apart=0.3)
    X, order = np.rint(X.clip(0) * 20), rng.permutation(1500)

    def fit(X, y, **options):
        return state(
            fp.PrototypeClassifier(60, beta=8, learning_rate=0.1, max_iter=2, **options).fit(X, y)
        )

    expected = fit(X, y, n_jobs=1)
    with tuning.override(task_seconds=1e-9):
        assert_same(fit(X[order], y[order]), expected)
    for rows in (X.astype("u1"), np.asfortranarray(X, "f4"), scipy.sparse.csr_array(X)):
        assert_same(fit(rows, y), expected)
    with only_engine("direct"):
        assert_same(fit(X, y), expected)
    assert not np.array_equal(fit(X, y, random_state=1)[0], expected[0])


def test_a_weight_is_a_number_of_copies(rng):
    (X, y), weights = blobs(rng, 200, apart=0.5), rng.integers(0, 4, 200)
    X[weights == 0] *= 1e15
    weights[y == 1], model = 0, fp.PrototypeClassifier(max_iter=3)
    copies = state(model.fit(X.repeat(weights, axis=0), y.repeat(weights)))
    weighted = model.fit(X, y, weights)
    assert weighted.classes_.tolist() == [0, 1, 2]
    assert np.isinf(weighted.class_distances(X[:1])[0, 1])
    assert_same(state(weighted)[:2], copies[:2])


@pytest.mark.parametrize(
    ("asked", "sizes", "shares"),
    [
        (3, [1, 50, 400], [1, 1, 1]),
        (10, [1, 50, 400], [1, 1, 8]),
        (12, [3, 3, 90], [1, 1, 10]),
        (999, [1, 2, 9], [1, 2, 9]),
        ("auto", [200, 200], [15, 15]),
        ("auto", [20_000, 10_000], [200, 100]),
        ("auto", [1] * 9, [1] * 9),
        (2, [7], [2]),
    ],
)
def test_shares(rng, asked, sizes, shares):
    y = np.repeat(np.arange(len(sizes)), sizes)
    model = fp.PrototypeClassifier(asked, max_iter=0).fit(rng.normal(size=(len(y), 2)), y)
    assert np.bincount(model.prototype_labels_).tolist() == shares


def test_a_class_of_copies_leaves_its_share_to_the_others(rng):
    X, y = blobs(rng, 90)
    X[y == 0] = 0
    model = fp.PrototypeClassifier(21, max_iter=1).fit(X, y)
    assert np.bincount(model.prototype_labels_).tolist() == [1, 10, 10]


@pytest.mark.parametrize("scale", [0, 1e-100, 1e100])
def test_extreme_and_constant_features(rng, scale):
    X, y = blobs(rng, 60, apart=0.5)
    model = fp.PrototypeClassifier(max_iter=2).fit(X * scale, y)
    assert np.isfinite(model.class_distances(X * scale)).all()


def test_it_streams_a_map(rng, tmp_path):
    X, y = blobs(rng, 20_000, 200, apart=0.1)
    np.save(tmp_path / "rows.npy", X)
    model = fp.PrototypeClassifier(6, beta=8, learning_rate=0.1, max_iter=1)
    model.fit(X[:99], y[:99])
    with tuning.override(chunk_bytes=2**20):
        tracemalloc.start()
        model.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"), y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < X.nbytes / 3


def test_an_interrupted_fit_leaves_the_earlier_model(rng, monkeypatch):
    X, y = blobs(rng, apart=0.5)
    model = fp.PrototypeClassifier(max_iter=2).fit(X, y)
    expected = model.class_distances(X)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(codebook, "add_pulls", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X + 1, y)
    np.testing.assert_array_equal(model.class_distances(X), expected)


def test_progress(rng, capsys):
    fp.PrototypeClassifier(max_iter=2, progress=True).fit(*blobs(rng, apart=0.5))
    assert "fastproto" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_prototypes": 2}, "n_prototypes=2 is fewer than the 3 classes"),
        ({"n_prototypes": 0.5}, "n_prototypes must be an integer"),
        ({"n_prototypes": "all"}, "n_prototypes, if not a number"),
        ({"learn_weights": "yes"}, "learn_weights"),
        ({"beta": 0}, "beta"),
        ({"max_iter": -1}, "max_iter"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        fp.PrototypeClassifier(**options).fit(column(0, 1, 2), [0, 1, 2])
