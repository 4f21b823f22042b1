import numpy as np
import pytest

import fastproto as fp
from fastproto.reference import covariance as oracle


@pytest.fixture
def X(rng):
    return rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4)) + 5


@pytest.mark.parametrize("ddof", [0, 1])
def test_moments_are_stable(X, small_blocks, ddof):
    moved = X + 1e9
    np.testing.assert_allclose(fp.sample_mean(moved), oracle.mean(moved), rtol=1e-15)
    expected = oracle.covariance(moved - 1e9, ddof)
    np.testing.assert_allclose(fp.sample_covariance(moved, ddof), expected, rtol=1e-12)


def test_density(X):
    mean, S = X.mean(0), fp.sample_covariance(X)
    expected = [oracle.log_density(x, mean, S) for x in X]
    np.testing.assert_allclose(fp.gaussian_density(X, mean, S, log=True), expected)
    np.testing.assert_allclose(fp.gaussian_density(X, mean, S), np.exp(expected))


def test_transforms_against_the_oracle(X):
    S = fp.sample_covariance(X)
    (axes, values), (expected_values, expected_axes) = fp.orthonormal_transform(S), oracle.eigen(S)
    np.testing.assert_allclose(values, expected_values)
    np.testing.assert_allclose(np.abs(expected_axes @ axes), np.eye(4), atol=1e-9)
    np.testing.assert_allclose(np.abs(fp.whitening_matrix(S)), np.abs(oracle.whitening_matrix(S)))


@pytest.mark.parametrize("units", [1, [1e-12, 1, 1e12, 1e-5]])
def test_whitening_in_any_units(X, units):
    X = X * units
    S, whitener = fp.sample_covariance(X), fp.Whitener().fit(X)
    W, white = fp.whitening_matrix(S), whitener.transform(X)
    np.testing.assert_allclose(W @ S @ W.T, np.eye(4), atol=1e-10)
    np.testing.assert_allclose(white, (X - X.mean(0)) @ W.T, atol=1e-10)
    np.testing.assert_allclose(whitener.inverse_transform(white), X, rtol=1e-8)


def test_whitening_singular_data(X):
    X = np.column_stack([X, X[:, 0] - X[:, 1], np.full(200, 0.1)])
    with pytest.warns(fp.SingularCovarianceWarning, match="2 of the output"):
        whitener = fp.Whitener().fit(X)
    white = whitener.transform(X)
    np.testing.assert_allclose(fp.sample_covariance(white), np.diag([1] * 4 + [0] * 2), atol=1e-10)
    np.testing.assert_allclose(whitener.inverse_transform(white), X, atol=1e-10)
    axes, _ = fp.orthonormal_transform(whitener.covariance_)
    np.testing.assert_allclose(axes.T @ axes, np.eye(6), atol=1e-12)


def test_contour_of_a_rotated_ellipse():
    turn = fp.rotation_matrix(np.pi / 6)
    np.testing.assert_allclose(turn @ [2, 0], [3**0.5, 1])
    S = turn @ np.diag([9, 1]) @ turn.T
    contour = fp.equiprobability_contour([1, 2], S, n_std=2)
    np.testing.assert_allclose(contour.radii, [6, 2])
    np.testing.assert_allclose(contour.axes, turn)
    forms = [oracle.form_and_log_det(S, list(point - [1, 2]))[0] for point in contour.points(9)]
    assert forms == pytest.approx([4] * 9)


@pytest.mark.parametrize(
    ("S", "message"),
    [
        ([[1, 0.5], [0.2, 1]], "not symmetric"),
        ([[1e-20, 2e-20], [2e-20, 1e-20]], "semi-definite"),
        ([[-1, 0], [0, 1]], "semi-definite"),
        ([[1, 0, 0], [0, 1, 0]], "shape"),
        ([1, 1], "shape"),
        ([[1, np.nan], [np.nan, 1]], "NaN"),
    ],
)
def test_a_bad_covariance(S, message):
    for call in (
        fp.orthonormal_transform,
        fp.whitening_matrix,
        lambda S: fp.equiprobability_contour([0, 0], S),
        lambda S: fp.gaussian_density([[0, 0]], [0, 0], S),
    ):
        with pytest.raises(ValueError, match=f"covariance.*{message}"):
            call(S)


def test_a_singular_covariance_has_axes_but_no_inverse():
    assert fp.orthonormal_transform(np.ones((2, 2)))[1] == pytest.approx([2, 0])
    with pytest.raises(ValueError, match="singular"):
        fp.whitening_matrix(np.ones((2, 2)))
    with pytest.raises(ValueError, match="singular"):
        fp.gaussian_density([[0, 0]], [0, 0], np.ones((2, 2)))
