"""Margins by probability, whose exponential is the package's own."""

import numpy as np
import pytest
from scipy.special import softmax

from fastproto._dense.votes import DEVIANCES, score_margins


@pytest.mark.parametrize("spread", [1e-3, 1, 30, 100, 1e300])
@pytest.mark.parametrize("n_classes", [2, 37, 3000])
def test_a_margin_is_the_gap_between_two_probabilities(rng, n_classes, spread):
    scores, classes = spread * rng.random((50, n_classes)), rng.integers(n_classes, size=50)
    scores[::3, -1] = np.inf  # A class of no weight.
    probabilities, rows = softmax(-scores / 2, axis=1), np.arange(50)
    own = probabilities[rows, classes]
    probabilities[rows, classes] = 0
    found = score_margins(scores, classes, DEVIANCES, 2)
    np.testing.assert_allclose(found, own - probabilities.max(axis=1), rtol=1e-13, atol=1e-15)
