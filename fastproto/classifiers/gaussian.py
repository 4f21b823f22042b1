"""The Gaussian classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from fastproto._data.arrays import as_finite_array
from fastproto._data.parameters import is_numbered, named_values
from fastproto._dense import votes
from fastproto._estimators.moments.covariance import CovarianceClassifier
from fastproto._estimators.moments.quadratic_predictor import Settings
from fastproto._jit import Array, default_float_errors

__all__ = ["GaussianClassifier"]


class GaussianClassifier(CovarianceClassifier):
    """A normal density for each class: QDA, Gaussian naive Bayes or LDA, by `covariance`.

    It is `MICDClassifier` plus each class's log-determinant and log prior. Its `class_distances`
    are minus twice the log joint density.

    Parameters
    ----------
    covariance : {"full", "diagonal", "pooled"}, default="full"
        A covariance for each class, only its diagonal, or one for all the classes.
    regularization : "auto" or float, default="auto"
        As for `MICDClassifier`.
    priors : array-like of shape (C,), dict or pandas Series, optional
        They sum to 1. A dict or a Series gives them by class, and an array in the classes' sorted
        order. By default they are the class frequencies.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_, means_, covariances_, regularization_, class_ridges_, ridge_
        As for `MICDClassifier`.
    priors_ : ndarray of shape (C,)
        The priors in use.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> fp.GaussianClassifier().fit(X, y).predict(X[[0, 70, 170]]).tolist()
    [0, 1, 2]
    """

    _score_kind = votes.DEVIANCES

    def __init__(
        self,
        covariance: str = "full",
        regularization: float | str = "auto",
        priors: ArrayLike | Mapping[Any, float] | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.covariance = covariance
        self.regularization = regularization
        self.priors = priors
        self.n_jobs = n_jobs
        self.progress = progress

    def _settings(self) -> Settings:
        settings = super()._settings()._replace(gaussian=True)
        if self.priors is None:
            return settings
        names, values = named_values(self.priors) or (None, self.priors)
        if names is not None and (isinstance(self.priors, Mapping) or not is_numbered(names)):
            settings = settings._replace(prior_classes=np.fromiter(names, object))
        priors = as_finite_array(values, "priors", (None,))
        if (priors < 0).any() or abs(priors.sum() - 1) > 1e-5:
            raise ValueError("priors must be at least 0 and sum to 1.")
        with np.errstate(divide="ignore"):
            return settings._replace(log_priors=np.log(priors))

    @property
    @default_float_errors
    def priors_(self) -> Array:
        """The priors in use, (C,)."""
        return np.exp(self._predictor().log_priors)

    @default_float_errors
    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithm of each class's posterior probability.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.GaussianClassifier().fit([[0], [2], [4], [6]], [0, 0, 1, 1])
        >>> model.predict_log_proba([[3]]).round(3).tolist()
        [[-0.693, -0.693]]
        """
        return log_softmax(self.class_distances(X) / -2, axis=1)

    @default_float_errors
    def predict_proba(self, X: ArrayLike) -> Array:
        """Each class's posterior probability.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.GaussianClassifier().fit([[0], [2], [4], [6]], [0, 0, 1, 1])
        >>> model.predict_proba([[3], [4]]).round(3).tolist()
        [[0.5, 0.5], [0.018, 0.982]]
        """
        return np.exp(self.predict_log_proba(X))
