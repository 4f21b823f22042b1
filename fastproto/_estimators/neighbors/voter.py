"""The base of the classifiers in which neighbours vote, for one or several columns of labels."""

from typing import Any

import numpy as np
from sklearn.utils import Tags

from fastproto._data.labels import Labels, label_array
from fastproto._estimators.classifier import Classifier
from fastproto._estimators.neighbors.model import NeighborModel, Targets
from fastproto._estimators.targets import as_batch_targets, as_targets, output_names, with_batch
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._search.reducers.class_prototypes import TrainingLabels

ADVICE = "Pass the rows in batches."


def _columns_of(y: Any) -> list[Any]:
    if y is not None and not isinstance(y, Labels):
        y = label_array(y, "y")
    return list(y.T) if isinstance(y, np.ndarray) and y.ndim == 2 and y.shape[1] > 1 else [y]


def _as_targets(outputs: list[Labels], /, **saved: Any) -> Targets:
    classes, has_columns = [output.classes for output in outputs], len(outputs) > 1
    return Targets(
        {"codes": [output.class_numbers for output in outputs], **saved},
        {"classes_": classes if has_columns else classes[0], "outputs_2d_": has_columns},
    )


def read_labels(y: Any, count: int) -> Targets:
    columns = [as_targets(column, count) for column in _columns_of(y)]
    return _as_targets(columns, outputs=output_names(y))


class Voter(Classifier, NeighborModel):
    """Its live targets are a `TrainingLabels` for each column."""

    outputs_2d_: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _classes_by_output(self) -> list[Array]:
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _labels_with_batch(self, y: Any, classes: Any, count: int) -> Targets:
        """`read_labels`, for `partial_fit`. With several columns, `classes` has a list for each."""
        is_fitted = self.__sklearn_is_fitted__()
        names = self._saved.get("outputs") if is_fitted else output_names(y)
        y = self._in_fitted_order(y) if is_fitted else y
        batches = [as_batch_targets(column, count) for column in _columns_of(y)]
        earlier: list[Any] = [None] * len(batches)
        if is_fitted:
            earlier = list(map(Labels, self._classes_by_output(), self._saved["codes"]))
        listed = [classes] * len(batches) if classes is None or len(batches) == 1 else classes
        if not len(batches) == len(earlier) == len(listed):
            raise ValueError(
                f"y has {len(batches)} columns, unlike the earlier batches or `classes`."
            )
        were_listed = is_fitted and self._saved.get("closed", False)
        each = zip(earlier, batches, listed, strict=True)
        outputs = [with_batch(old, new, own, were_listed) for old, new, own in each]
        return _as_targets(outputs, outputs=names, closed=were_listed or classes is not None)

    def _live_targets(self) -> list[TrainingLabels]:
        outputs = zip(self._saved["codes"], self._classes_by_output(), strict=True)
        return [
            TrainingLabels(numbers.astype(np.int64), len(names), self._saved["weights"])
            for numbers, names in outputs
        ]

    def _empty_shares(self, n_queries: int) -> list[Array]:
        widths = [training.n_classes for training in self._live.targets]
        refuse_oversized((n_queries, sum(widths)), 8, ADVICE)
        return [np.empty((n_queries, width)) for width in widths]
