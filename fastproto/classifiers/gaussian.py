"""The Gaussian classifier."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from fastproto._inputs import as_finite_array
from fastproto._jit.memory import Array
from fastproto.classifiers._covariance import CovarianceClassifier
from fastproto.classifiers._quadratic_rule import Settings


class GaussianClassifier(CovarianceClassifier):
    """MICD plus each class's log-determinant and log prior.

    `class_distances` is minus twice the log joint density. Parameters and attributes are those
    of `MICDClassifier`, with `priors`: one for each class in sorted order, summing to 1. By
    default they are the class frequencies; `priors_` holds those in use.
    """

    __module__ = "fastproto"

    def __init__(
        self,
        covariance: str = "full",
        regularization: float | str = "auto",
        priors: ArrayLike | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.covariance, self.regularization, self.priors = covariance, regularization, priors
        self.n_jobs, self.progress = n_jobs, progress

    def _settings(self) -> Settings:
        settings = super()._settings()._replace(gaussian=True)
        if self.priors is None:
            return settings
        priors = as_finite_array(self.priors, "priors", (None,))
        if (priors < 0).any() or abs(priors.sum() - 1) > 1e-5:
            raise ValueError("priors must be at least 0 and sum to 1.")
        with np.errstate(divide="ignore"):
            return settings._replace(log_priors=np.log(priors))

    @property
    def priors_(self) -> Array:
        return np.exp(self._rule().log_priors)

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The log of each class's posterior probability, (m, C)."""
        return log_softmax(self.class_distances(X) / -2, axis=1)

    def predict_proba(self, X: ArrayLike) -> Array:
        """Each class's posterior probability, (m, C)."""
        return np.exp(self.predict_log_proba(X))
