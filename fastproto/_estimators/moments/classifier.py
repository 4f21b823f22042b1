"""The base of the classifiers that can learn from a summary, and so batch by batch."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils import get_tags

from fastproto._data.arrays import as_table
from fastproto._data.sparse_formats import is_sparse
from fastproto._data.table import Table
from fastproto._estimators.classifier import IncrementalClassifier
from fastproto._estimators.held_out.folds import Folds, HeldOutResult
from fastproto._estimators.model import CHANGED_PARAMETERS
from fastproto._estimators.moments import fit_spec
from fastproto._estimators.moments.fit_spec import Decisions, MomentModel, MomentSpec
from fastproto._estimators.moments.summary import Summary
from fastproto._jit import Array, Run


class MomentClassifier(IncrementalClassifier):
    means_: Array

    def _example_rows(self) -> Any:
        if "moments" not in self._saved:
            return super()._example_rows()
        summary = Summary.from_saved(self._saved)
        means = summary.moments.means if is_sparse(summary.moments.means) else self.means_
        return means[np.flatnonzero(summary.moments.weights)]

    def _moment_spec(self) -> MomentSpec:
        raise NotImplementedError

    def _draft_from(self, summary: Summary, *, final: bool) -> Self:
        """A fitted copy. Unless the summary is `final`, too few rows so far is not yet an error."""
        raise NotImplementedError

    def __fastproto_fit__(self, summary: Summary, *, final: bool = True) -> Self:
        """Fit to the rows that a summary stands for."""
        if not summary.moments.weights.any():
            raise ValueError("sample_weight is zero for every row.")
        return self._adopt(self._draft_from(summary, final=final))

    def _summarize(self, table: Table, y: Any, sample_weight: Any) -> Summary:
        with self._run() as run:
            return self._moment_spec().summarize(table, y, sample_weight, run)

    def _left_out_singly(self, table: Table, class_numbers: Array, run: Run) -> Decisions:
        """Leave out each of the unweighted rows that this model was fitted to."""
        return self._predictor().leave_one_out(table, class_numbers, run)

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        """The rows are summarised once, for all the estimators."""
        summary = Summary.from_saved(folds.fit(self)._saved)
        folds.table.checked = True  # The fit has seen to that.
        for at in run.steps(len(estimators)):
            # A copy, so that only one estimator's matrices are held at a time.
            model = copy.copy(estimators[at]).__fastproto_fit__(summary) if at else self
            if folds.groups is None and folds.weights is None:
                found = model._left_out_singly(folds.table, folds.targets.class_numbers, run)
            else:
                whole = MomentModel(model._moment_spec(), model._predictor(), folds.groups is None)
                found = fit_spec.without_groups(whole, folds, run)
            yield from ((at, rows, decision) for rows, decision in found)

    def _add_batch(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> Self:
        if not self.__sklearn_is_fitted__():
            table = as_table(X, "X", allows_nan=get_tags(self).input_tags.allow_nan)
            summary = self._summarize(table, y, sample_weight)
        elif "moments" in self._saved:
            batch = self._summarize(self._queries(X), y, sample_weight)
            summary = Summary.from_saved(self._saved).merged(batch)
        else:
            raise ValueError(CHANGED_PARAMETERS)
        return self.__fastproto_fit__(summary.with_listed(classes), final=False)
