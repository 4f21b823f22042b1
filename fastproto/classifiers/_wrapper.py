"""The base of the estimators that fit another, and predict just as it does."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import MetaEstimatorMixin
from sklearn.utils import Tags, get_tags

from fastproto._jit.memory import Array
from fastproto._model import Model


class Wrapper(MetaEstimatorMixin, Model):
    """Its `_live` is the fitted estimator."""

    estimator: Any

    def __sklearn_tags__(self) -> Tags:
        tags = get_tags(self.estimator)
        # Leave-one-out takes one column of labels.
        tags.target_tags.multi_output &= tags.classifier_tags is None
        if tags.classifier_tags is not None:
            tags.classifier_tags.multi_label = False
        return tags

    def __fastproto_fitted__(self) -> Any:
        """The estimator that predicts, which is all that Dask needs."""
        self._require_fit()
        return self._live

    @property
    def classes_(self) -> Array:
        """The estimator's."""
        return self.__fastproto_fitted__().classes_

    def _example_rows(self) -> Any:
        return self._live._example_rows() if isinstance(self._live, Model) else None

    def predict(self, X: ArrayLike) -> Array:
        """The predictions of the estimator that was fitted to all the rows.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CalibratedClassifier(fp.MEDClassifier())
        >>> model.fit([[0], [2], [10], [12]], list("aabb")).predict([[4]]).tolist()
        ['a']
        """
        return self.__fastproto_fitted__().predict(X)
