"""The base of the classifiers in which neighbours vote, for one or several columns of labels."""

from typing import Any

import numpy as np
from sklearn.utils import Tags

from fastproto._data.labels import Labels, label_array
from fastproto._estimators.neighbor_model import NeighborModel, Targets
from fastproto._jit.memory import Array, refuse_oversized
from fastproto.classifiers._base import Classifier
from fastproto.classifiers._neighbor_rules import Training
from fastproto.classifiers._targets import as_targets

ADVICE = "Pass the rows in batches."


def read_labels(y: Any, count: int) -> Targets:
    if y is not None and not isinstance(y, Labels):
        y = label_array(y, "y")
    has_columns = isinstance(y, np.ndarray) and y.ndim == 2 and y.shape[1] > 1
    outputs = [as_targets(column, count) for column in (y.T if has_columns else [y])]
    classes = [output.classes for output in outputs]
    return Targets(
        {"codes": [output.class_numbers for output in outputs]},
        {"classes_": classes if has_columns else classes[0], "outputs_2d_": has_columns},
    )


class Voter(Classifier, NeighborModel):
    """Its live targets are a `Training` for each column."""

    outputs_2d_: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _classes_by_output(self) -> list[Array]:
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _live_targets(self) -> list[Training]:
        outputs = zip(self._saved["codes"], self._classes_by_output(), strict=True)
        return [
            Training(numbers.astype(np.int64), len(names), self._saved["weights"])
            for numbers, names in outputs
        ]

    def _empty_shares(self, n_queries: int) -> list[Array]:
        widths = [training.n_classes for training in self._live.targets]
        refuse_oversized((n_queries, sum(widths)), 8, ADVICE)
        return [np.empty((n_queries, width)) for width in widths]
