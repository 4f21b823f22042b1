import numpy as np
import pytest
from scipy.stats import norm
from support import blobs, column, finite_differences, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._estimators.prototypes.cdw_training import Objective
from fastproto._jit.run import Run

both_criteria = pytest.mark.parametrize("criterion", ["sigmoid", "ratio"])
SHAPES = [
    {},
    {"prototypes": "mean"},
    {"prototypes": 2},
    {"prototypes": "mean", "learn_prototypes": True},
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def oracle_prototypes(model):
    fixed = model.learn_prototypes or model.prototypes not in ("all", "mean")
    return (model.prototypes_, model.prototype_labels_) if fixed else model.prototypes


def noisy(rng, count):
    """The first feature tells the classes apart; eight more, in large units, are noise."""
    y = np.arange(count) % 2
    return np.column_stack([y + 0.2 * rng.normal(size=count), 1e3 * rng.normal(size=(count, 8))]), y


@both_criteria
@every_shape
def test_against_the_oracle(rng, engine, criterion, shape):
    X, y = blobs(rng, 40, apart=0.5)
    y[0], X[1], X[2], y[1], y[2] = 3, X[3], X[4], y[3], (y[4] + 1) % 3  # Lone, twin and rival twin.
    model = fp.CDWClassifier(criterion=criterion, max_iter=8, **shape).fit(X, y)
    state, kept = (X, y, model.sigma_, oracle_prototypes(model)), model.best_iteration_
    assert kept > 0
    assert model.history_["criterion"][kept] == pytest.approx(
        reference.cdw_criterion(*state, criterion)
    )
    assert model.history_["loo_error"][kept] == reference.cdw_error(*state)
    fitted, queries = (model.prototypes_, model.prototype_labels_, model.sigma_), X + 0.3
    expected = [list(reference.cdw_distances(*fitted, x).values()) for x in queries]
    np.testing.assert_allclose(model.class_distances(queries), expected, rtol=1e-12)
    np.testing.assert_array_equal(model.predict(queries), np.argmin(expected, axis=1))


@both_criteria
@pytest.mark.parametrize("kind", ["all", "mean", "free"])
def test_gradients(rng, criterion, kind):
    (X, y), sigma = blobs(rng, 24, apart=0.5), rng.uniform(0.5, 2, (3, 3))
    prototypes, owners = {
        "all": (X, y),
        "mean": (fp.MEDClassifier().fit(X, y).means_, np.arange(3)),
        "free": (rng.normal(size=(6, 3)), np.arange(6) // 2),
    }[kind]

    def value(sigma, rows):
        return reference.cdw_criterion(
            X, y, sigma, (rows, owners) if kind == "free" else kind, criterion
        )

    found = Objective(X, y, owners, kind, None if criterion == "ratio" else 10)(
        sigma, prototypes, Run()
    )
    expected = finite_differences(lambda at: value(np.exp(-at), prototypes), -np.log(sigma))
    np.testing.assert_allclose(found.by_log_weight, expected, atol=1e-8)
    if kind == "free":
        expected = finite_differences(lambda at: value(sigma, at), prototypes)
        np.testing.assert_allclose(found.by_prototype, expected, atol=1e-8)


@pytest.mark.parametrize("kind", ["all", "mean", "free"])
def test_the_batches_gradients_average_to_the_whole(rng, kind):
    (X, y), sigma = blobs(rng, 24, apart=0.5), rng.uniform(0.5, 2, (3, 3))
    prototypes, owners = (X, y) if kind == "all" else (rng.normal(size=(3, 3)), np.arange(3))
    objective = Objective(X, y, owners, kind, 10)
    each = [objective(sigma, prototypes, Run(), rows) for rows in rng.permutation(24).reshape(3, 8)]
    for whole, parts in zip(
        objective(sigma, prototypes, Run()), zip(*each, strict=True), strict=True
    ):
        np.testing.assert_allclose(np.mean(parts, axis=0), whole, atol=1e-14)


@every_shape
def test_batches(rng, shape):
    (X, y), test = noisy(rng, 200), noisy(rng, 400)
    model = fp.CDWClassifier(batch_size=40, max_iter=58, n_iter_no_change=None, **shape).fit(X, y)
    assert model.n_iter_ == 1 + 12
    assert model.score(*test) > 0.96
    error = reference.cdw_error(X, y, model.sigma_, oracle_prototypes(model))
    assert model.history_["loo_error"][model.best_iteration_] == error
    sigma = model.sigma_
    with only_engine("direct"):
        np.testing.assert_array_equal(model.fit(X, y).sigma_, sigma)
    whole, one_batch = (model.set_params(batch_size=size).fit(X, y).sigma_ for size in (None, 999))
    np.testing.assert_array_equal(whole, one_batch)


def test_the_kept_step_has_the_least_error_not_the_least_criterion(rng):
    X, y = blobs(rng, 80, 4, apart=0.4)
    model = fp.CDWClassifier("mean", "ratio", max_iter=60, n_iter_no_change=None).fit(X, y)
    errors, criteria = model.history_["loo_error"], model.history_["criterion"]
    assert len(errors) == 61
    assert errors[criteria.argmin()] > errors.min()
    assert model.best_iteration_ == np.lexsort((criteria, errors))[0]
    assert reference.cdw_error(X, y, model.sigma_, "mean") == errors.min()


@every_shape
def test_it_learns_to_ignore_noise_in_any_units(rng, shape):
    X, y = noisy(rng, 200)
    queries, answers = noisy(rng, 400)
    units = 2.0 ** rng.integers(-40, 40, 9)
    model = fp.CDWClassifier(**shape).fit(X, y)
    assert model.score(queries, answers) > 0.96
    assert model.n_iter_ < model.max_iter
    expected = model.predict(queries)
    np.testing.assert_array_equal(model.fit(X * units, y).predict(queries * units), expected)


@every_shape
def test_threads_change_nothing(rng, shape):
    X, y = blobs(rng, 5000, 6)
    one, all_ = (fp.CDWClassifier(max_iter=3, n_jobs=n, **shape).fit(X, y) for n in (1, None))
    np.testing.assert_array_equal(one.sigma_, all_.sigma_)
    np.testing.assert_array_equal(one.prototypes_, all_.prototypes_)


@every_shape
def test_warm_start_goes_on_from_the_kept_step(rng, shape):
    X, y = noisy(rng, 100)
    model = fp.CDWClassifier(max_iter=5, warm_start=True, **shape).fit(X, y)
    reached = model.history_["criterion"][model.best_iteration_]
    assert model.fit(X, y).history_["criterion"][0] == reached > model.history_["criterion"][-1]
    with pytest.raises(ValueError, match="same classes"):
        model.fit(X, y + 1)


@both_criteria
@every_shape
@pytest.mark.parametrize(
    ("X", "y"),
    [
        (column(0, 1, 2, 1000, 1001, 1002), [0, 0, 0, 1, 1, 1]),
        (column(5, 5, 5, 5), [0, 0, 1, 1]),
        (column(0, 0, 1, 7), [0, 1, 1, 2]),
        (column(0, 1), [0, 1]),
    ],
)
def test_nothing_to_learn(criterion, shape, X, y):
    model = fp.CDWClassifier(criterion=criterion, **shape).fit(X, y)
    assert np.isfinite([model.sigma_, 1 / model.sigma_]).all()
    assert np.isfinite(model.history_["criterion"]).all()


@every_shape
def test_a_constant_feature(shape):
    X = np.column_stack([[0, 1, 2, 8, 9, 10], [0.1] * 6])
    model = fp.CDWClassifier(**shape).fit(X, [0, 0, 0, 1, 1, 1])
    assert model.predict([[3, 0.1], [3, 7]]).tolist() == [0, 0]
    assert np.isfinite(model.class_distances([[3, 0.1]])).all()


def test_as_a_gaussian_and_a_quadric(rng):
    X, y = blobs(rng, 90, apart=0.5)
    model = fp.CDWClassifier("mean").fit(X, y)
    gaussian, squares = model.to_gaussian(), model.class_distances(X) ** 2
    assert np.ptp(gaussian.class_distances(X) - squares) < 1e-9
    np.testing.assert_allclose(gaussian.priors_, model.sigma_.prod(1) / model.sigma_.prod(1).sum())
    np.testing.assert_allclose(model.decision_boundary(2, 0)(X), squares[:, 2] - squares[:, 0])


def test_as_a_mixture(rng):
    X, y = blobs(rng, 90, apart=0.5)
    model = fp.CDWClassifier(3).fit(X, y)
    means, variances, classes, log_weights = model.to_mixture()
    scores = log_weights + norm.logpdf(X[:, None], means, np.sqrt(variances)).sum(axis=2)
    np.testing.assert_array_equal(classes[scores.argmax(axis=1)], model.predict(X))
    with pytest.raises(ValueError, match="one prototype"):
        model.to_gaussian()


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, [1, 1], "one class"),
        ({"learn_prototypes": True}, [0, 1], "learn_prototypes"),
        ({"prototypes": 0}, [0, 1], "prototypes"),
        ({"criterion": "hinge"}, [0, 1], "criterion"),
        ({"batch_size": 0}, [0, 1], "batch_size"),
        ({"learning_rate": 0}, [0, 1], "learning_rate"),
    ],
)
def test_errors(options, y, message):
    with pytest.raises(ValueError, match=message):
        fp.CDWClassifier(**options).fit(column(0, 1), y)
