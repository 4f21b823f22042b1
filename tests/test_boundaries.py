import numpy as np
import pytest

import fastproto as fp

LEANING, UPRIGHT = np.array([[3, 1], [1, 1]]), np.array([[1, -0.5], [-0.5, 4]])
CASES = {
    "equal covariances": ([0, 1], LEANING, [4, 2], LEANING),
    "diagonal": ([0, 1], np.diag([4, 1]), [4, 2], np.diag([1, 9])),
    "correlated": ([0, 1], LEANING, [4, 2], UPRIGHT),
    "equal means": ([1, 2], LEANING, [1, 2], UPRIGHT),
}


def fitted(model, a, S_a, b, S_b):
    """Fitted to rows that have exactly these means and covariances."""
    square = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    rows = [mean + square @ np.linalg.cholesky(S).T for mean, S in ((a, S_a), (b, S_b))]
    return model.fit(np.vstack(rows), list("aaaabbbb"))


@pytest.mark.parametrize("case", CASES)
def test_micd_coefficients(case):
    a, S_a, b, S_b = map(np.array, CASES[case])
    A, B = np.linalg.inv(S_a), np.linalg.inv(S_b)
    quadric = fitted(fp.MICDClassifier(), *CASES[case]).decision_boundary("a", "b")
    np.testing.assert_allclose(quadric.Q0, A - B, atol=1e-12)
    np.testing.assert_allclose(quadric.Q1, 2 * (b @ B - a @ A), atol=1e-12)
    assert pytest.approx(a @ A @ a - b @ B @ b) == quadric.Q2
    if case.startswith("equal"):
        assert quadric([(a + b) / 2]) == pytest.approx(0)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "model", [fp.MICDClassifier("diagonal"), fp.GaussianClassifier(priors=[0.3, 0.7])]
)
def test_a_quadric_is_the_difference_of_scores(rng, case, model):
    X, model = 4 * rng.normal(size=(50, 2)), fitted(model, *CASES[case])
    quadric, scores = model.decision_boundary("b", "a"), model.class_distances(X)
    scores **= 2 if isinstance(model, fp.MICDClassifier) else 1
    np.testing.assert_allclose(quadric(X), scores[:, 1] - scores[:, 0])
    np.testing.assert_allclose(
        quadric(X), ((X @ quadric.Q0) * X).sum(1) + X @ quadric.Q1 + quadric.Q2
    )


def test_the_plane_between_means():
    model = fp.MEDClassifier().fit([[0, 0], [6, 8]], ["a", "b"])
    plane = model.decision_boundary("a", "b")
    assert (plane.w.tolist(), plane.w0, plane.distance_from_origin) == ([6, 8], -50, 5)
    assert plane([[0, 0], [3, 4], [6, 8]]).tolist() == [-50, 0, 50]
    for pair, message in (("a", "z"), "'z'"), (("a", "a"), "different"):
        with pytest.raises(ValueError, match=message):
            model.decision_boundary(*pair)
