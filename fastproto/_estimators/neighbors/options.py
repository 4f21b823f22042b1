"""What scikit-learn's `metric`, `p`, `metric_params` and `algorithm` ask for.

Where a program could match on the words of a warning or an error, they are scikit-learn's.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from numba.extending import is_jitted
from sklearn.metrics import DistanceMetric
from sklearn.neighbors import VALID_METRICS

from fastproto._data.parameters import check_choice
from fastproto._estimators.model import warn_caller
from fastproto._metrics.catalogue import DEFINITIONS, definition_of, estimator_params
from fastproto._metrics.minkowski import check_p

TREES = ("kd_tree", "ball_tree")
ALGORITHMS = ("auto", "brute", *TREES)
_THEIR_NAMES = sorted({name for names in VALID_METRICS.values() for name in names})
# Scikit-learn has parameters for these that we do not.
_WITH_MORE_PARAMETERS = ("hamming", "jaccard", "canberra", "braycurtis", "nan_euclidean")
_NAMES_BY_P = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


AnyMetric = Any  # A name, a function of two rows, or one of scikit-learn's `DistanceMetric`s.


class MetricChoice(NamedTuple):
    metric: AnyMetric
    params: dict[str, Any]
    is_ours: bool  # Whether our engines serve it.

    @property
    def takes_sparse(self) -> bool:
        return not self.is_ours and (self.metric == "precomputed" or callable(self.metric))

    @property
    def effective(self) -> tuple[Any, dict[str, Any]]:
        """The metric and its parameters, as scikit-learn's fitted attributes have them."""
        if self.metric != "minkowski":
            return self.metric, self.params
        p, w = self.params["p"], self.params.get("w")
        if w is None and p in _NAMES_BY_P:
            return _NAMES_BY_P[p], {}
        return "minkowski", {"p": p, "w": w}


def choose_metric(metric: Any, p: Any, metric_params: Any) -> MetricChoice:
    params = estimator_params("euclidean", p, metric_params)  # This checks both.
    if is_jitted(metric) and not params:
        return MetricChoice(metric, params, True)
    if callable(metric) or isinstance(metric, DistanceMetric):
        return MetricChoice(metric, params, False)
    name = check_choice(metric, "metric", dict.fromkeys([*DEFINITIONS, *_THEIR_NAMES]))
    name = "minkowski" if name == "p" else name
    if name in DEFINITIONS:
        if name in _WITH_MORE_PARAMETERS and not set(params) <= {*DEFINITIONS[name].parameters}:
            return MetricChoice(name, params, False)
        params = estimator_params(name, p, metric_params)
        definition_of(name, params)
        if name == "minkowski":
            check_p(params["p"])
        return MetricChoice(name, params, True)
    return MetricChoice(name, params, False)


def as_listed(metric: Any, params: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """Resolve a metric that is not ours. Only scikit-learn's trees know some names."""
    if isinstance(metric, str) and metric not in VALID_METRICS["brute"]:
        return DistanceMetric.get_metric(metric, **params), {}
    return metric, params


def warn_of_p(choice: MetricChoice, p: Any, metric_params: Any) -> None:
    if p is not None and "p" in (metric_params or ()):
        message = "Parameter p is found in metric_params, so the estimator's own p is ignored."
        warn_caller(message, SyntaxWarning)
    if choice.metric == "minkowski" and choice.params["p"] < 1:
        message = (
            "Mind that for 0 < p < 1, Minkowski metrics are not distance metrics. Continuing the "
            "execution with `algorithm='brute'`."
        )
        warn_caller(message, UserWarning)


def check_tree_serves(algorithm: str, choice: MetricChoice) -> None:
    """Refuse what scikit-learn's trees do, so that a program which runs here also runs there."""
    if algorithm not in TREES:
        return
    metric, params = choice.effective
    if metric == "minkowski" and params["p"] < 1:
        raise ValueError(
            f'algorithm="{algorithm}" does not support 0 < p < 1 for the Minkowski metric. To '
            'resolve this problem either set p >= 1 or algorithm="brute".'
        )
    is_unsuited = metric in _THEIR_NAMES and metric not in VALID_METRICS[algorithm]
    needs_ball = callable(metric) or (metric == "minkowski" and params["w"] is not None)
    if is_unsuited or (algorithm == "kd_tree" and needs_ball):
        raise ValueError(f"algorithm={algorithm!r} is not valid for this metric. Use 'auto'.")
