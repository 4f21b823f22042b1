"""The base of the estimators that fit another, and predict just as it does."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from fastproto._data.files import check_files
from fastproto._estimators.model import Model
from fastproto._jit.memory import Array


class Wrapper(MetaEstimatorMixin, Model):
    """Its `_live` is the fitted estimator."""

    estimator: Any
    folds: int = 10  # A model from format 4 has none.

    def __sklearn_tags__(self) -> Tags:
        tags = get_tags(self.estimator)
        # Leave-one-out takes one column of labels.
        tags.target_tags.multi_output &= tags.classifier_tags is None
        if tags.classifier_tags is not None:
            tags.classifier_tags.multi_label = False
        return tags

    def _router(self) -> MetadataRouter:
        """For `get_metadata_routing`: it takes what it requests, and passes on to `fit`."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        mapping = MethodMapping().add(caller="fit", callee="fit")
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def _routed(self, method: str, params: dict[str, Any]) -> Any:
        """The metadata for each object inside this one, or None unless routing is enabled."""
        if get_config()["enable_metadata_routing"]:
            return process_routing(self, method, **params)
        if method == "fit" and (unknown := set(params) - {"sample_weight"}):
            raise TypeError(f"fit takes no argument {min(unknown)!r}.")
        return None

    def __fastproto_fitted__(self) -> Any:
        """The estimator that predicts, which is all that Dask needs."""
        self._require_fit()
        return self._live

    @property
    def classes_(self) -> Array:
        """The estimator's."""
        return self.__fastproto_fitted__().classes_

    def _example_rows(self) -> Any:
        model = self._live.estimator if isinstance(self._live, FrozenEstimator) else self._live
        if not isinstance(model, Model):
            return None
        check_files(model._files)
        return model._example_rows()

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
