"""The bases of the estimators: an all-or-nothing fit, saving, checks on new rows, and wrapping."""

import inspect
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_is_fitted, validate_data

from fastproto import _saving
from fastproto._data.arrays import as_table, check_same_features
from fastproto._data.column_types import conformed
from fastproto._data.files import MappedFile, RunOnFiles, check_files
from fastproto._data.parameters import check_count, columns_by_name
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._estimators.pipelines import last_step
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.dataset import warm_up_on

CHANGED_PARAMETERS = "The model's parameters changed since the last batch. Call fit."


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn from the first line outside this package, however deep the call has gone."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fastproto."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


# Our classes that take the place of scikit-learn's, where the names differ.
_COUNTERPARTS = {
    "NearestCentroid": "NearestCentroid",
    "GaussianNB": "GaussianClassifier",
    "LinearDiscriminantAnalysis": "GaussianClassifier",
    "QuadraticDiscriminantAnalysis": "GaussianClassifier",
}


def describe_foreign(estimator: Any) -> str:
    """The end of a sentence that refuses an estimator: whose class it is, and what to import."""
    if isinstance(estimator, type):
        return f"the class {estimator.__name__} itself. Pass an instance: {estimator.__name__}()."
    name, library = type(estimator).__name__, type(estimator).__module__.partition(".")[0]
    if library != "sklearn":
        return f"{library}'s {name}."
    if name.startswith(("KNeighbors", "RadiusNeighbors")) or name in _COUNTERPARTS:
        return (
            f"scikit-learn's {name}. Use `from fastproto import {_COUNTERPARTS.get(name, name)}`."
        )
    return f"scikit-learn's {name}."


def _names(columns: Array | None) -> Array | None:
    """scikit-learn counts column labels as names only if all are text."""
    return columns if columns is not None and all(isinstance(c, str) for c in columns) else None


class Model(BaseEstimator):
    """The base of every estimator.

    A fit's private state is in two parts. `_saved` holds only numbers and plain arrays, and its
    keys are part of the saved format. `_live` is made from those, and is never saved.
    """

    n_jobs: int | None
    progress: bool | None = False
    n_features_in_: int
    _saved: dict[str, Any]
    _live: Any
    _files: tuple[MappedFile, ...] = ()  # Those that hold rows which were too large to copy.

    @property
    def _allows_nan(self) -> bool:
        """Whether the fitted model takes rows that have missing values."""
        return False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _make_live(self) -> Any:
        """Make `_live` from `_saved` and the fitted attributes."""
        raise NotImplementedError

    def _run(self) -> Run:
        if self._files:
            return RunOnFiles(self.n_jobs, self.progress, self._files)
        return Run(self.n_jobs, self.progress)

    def _start(self) -> None:
        """Make the parts of a fitted model that are never saved."""
        self._live = self._make_live()
        self.__dict__.pop("_files", None)
        if files := _saving.mapped_files(self.__dict__):
            self._files = files

    def _draft(
        self, width: int, columns: Array | None, saved: dict[str, Any], **fitted: Any
    ) -> Self:
        """A fitted copy of this estimator, for `_adopt` to take over once nothing more can fail."""
        draft = object.__new__(type(self))
        draft.__dict__.update({key: value for key, value in vars(self).items() if key[-1] != "_"})
        draft.__dict__.update(fitted, n_features_in_=width, _saved=saved | {"columns": columns})
        if (names := _names(columns)) is not None:
            draft.feature_names_in_ = names.copy()
        draft._start()
        return draft

    def _adopt(self, draft: Self) -> Self:
        self.__dict__ = draft.__dict__  # One step, so an interrupt cannot leave half a model.
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_saved" in vars(self)

    def _require_fit(self) -> None:
        if "_saved" not in self.__dict__:  # Spares single-row calls scikit-learn's overhead.
            check_is_fitted(self)

    def _queries(self, X: Any) -> Table:
        """New rows, which must have the features of the fit."""
        self._require_fit()
        if self._files:
            check_files(self._files)
        if (types := self._saved.get("types")) is not None:
            table = as_table(X, "X", allows_nan=True, is_mixed=True)
        else:
            table = as_table(X, "X", allows_nan=self._allows_nan)
            if table.columns is None and table.width == self.n_features_in_:
                return table
        names = _names(table.columns)
        known = getattr(self, "feature_names_in_", None)
        if names is not None and known is not None and not np.array_equal(names, known):
            validate_data(self, X, reset=False, skip_check_array=True)  # It lists the differences.
        self.__fastproto_check_features__(table)
        return conformed(table, types, "the training data")

    def _queries_or_self(self, X: Any) -> Any:
        """A model that can search its own rows, or takes a sparse graph, reads more than this."""
        return self._queries(X)

    def __fastproto_check_features__(self, table: Table) -> None:
        """Raise unless the model is fitted, to the columns that this table has."""
        self._require_fit()
        check_same_features(table, self.n_features_in_, self._saved["columns"], type(self).__name__)

    def _in_fitted_order(self, y: Any) -> Any:
        """A `y` whose columns have names, with them in the order that the fit had."""
        return columns_by_name(y, self._saved.get("outputs"), "y", "the model's outputs")

    def _example_rows(self) -> Any:
        """Rows that are like the queries to come, or None if there is nothing to prepare."""
        rows, types = self._saved["rows"], self._saved.get("types")
        return rows if types is None else checked_table(rows, "X", allows_nan=True).typed(types)

    def _warm_up(self, rows: Any) -> None:
        """Make each call that `prepare` stands for."""
        for name in ("predict", "predict_proba", "class_distances", "transform"):
            if hasattr(self, name):
                getattr(self, name)(rows)

    @default_float_errors
    def prepare(self, batch_size: int = 1) -> Self:
        """Compile and build now what predictions need, so that none of them has to.

        It lasts until the next `fit` or `partial_fit`, and is not saved.

        Parameters
        ----------
        batch_size : int, default=1
            The most rows in one call.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the model cannot predict, as when it is not fitted.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MEDClassifier().fit([[0], [2], [10]], ["a", "a", "b"]).prepare()
        >>> model.predict([[4]]).tolist()
        ['a']
        """
        self._require_fit()
        check_files(self._files)
        batch_size = check_count(batch_size, "batch_size")
        if (rows := self._example_rows()) is not None:
            warm_up_on(self._warm_up, rows, batch_size, Run(self.n_jobs))
        return self

    def __copy__(self) -> Self:
        """Shares `_live`, which a later fit replaces and never changes."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        check_files(self._files)
        state = {key: value for key, value in vars(self).items() if key not in ("_live", "_files")}
        return _saving.stamped(state)

    @default_float_errors
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_saving.opened(state))
        if self.__sklearn_is_fitted__():
            self._start()


class Wrapper(MetaEstimatorMixin, Model):
    """A meta-estimator, whose `_live` is the fitted inner estimator."""

    estimator: BaseEstimator
    folds: int = 10  # A model from format 4 has none.

    def __sklearn_tags__(self) -> Tags:
        tags = get_tags(self.estimator)
        # Leave-one-out takes one column of labels.
        tags.target_tags.multi_output &= tags.classifier_tags is None
        if tags.classifier_tags is not None:
            tags.classifier_tags.multi_label = False
        return tags

    def _router(self) -> MetadataRouter:
        """The metadata router: take what this estimator requests, and pass on to `fit`."""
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
        if not isinstance(model := self._last_step(), Model):
            return None
        check_files(model._files)
        return model._example_rows()

    def _last_step(self) -> Any:
        model = self._live.estimator if isinstance(self._live, FrozenEstimator) else self._live
        return last_step(model)[1]

    def _warm_up(self, rows: Any) -> None:
        """Not through a pipeline, since the rows are as its last step sees them."""
        self._last_step()._warm_up(rows)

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
