"""The metrics, by SciPy's names and parameters."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastproto._engines import moments
from fastproto._engines.metric import Metric
from fastproto._engines.table import Table
from fastproto._inputs import as_finite_array, check_choice
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._kernels.exact import COSINE, PLAIN, SQUARED
from fastproto._linalg import as_semidefinite, spectrum

_ALIASES = {"l2": "euclidean", "cityblock": "manhattan", "l1": "manhattan", "infinity": "chebyshev"}
_PLAIN = {
    "euclidean": (2.0, PLAIN),
    "sqeuclidean": (2.0, SQUARED),
    "manhattan": (1.0, PLAIN),
    "chebyshev": (math.inf, PLAIN),
    "cosine": (2.0, COSINE),
}
_PARAMETERS = {
    "minkowski": ("p", "w"),
    "seuclidean": ("V",),
    "weighted": ("W",),
    "mahalanobis": ("VI",),
}
METRICS = (*_PLAIN, *_PARAMETERS, *_ALIASES)
"""Every name that `metric` accepts."""

# A matrix metric maps rows about the median of this many leading prototypes, so that a common
# offset cancels first. The count is fixed, so the result does not depend on any chunking.
CENTRE_ROWS = 33


class DegenerateEstimate(ValueError):
    """The rows do not vary enough to estimate `V` or `VI`."""


def check_p(p: Any) -> float:
    if isinstance(p, bool) or not isinstance(p, numbers.Real) or not float(p) > 0:
        raise ValueError(f"p must be a number above 0, or inf, not {p!r}.")
    return float(p)


def _minkowski(width: int, p: Any = 2.0, w: Any = None) -> Metric:
    p = check_p(p)
    if w is None:
        return Metric(width, p)
    weights = as_finite_array(w, "w", (width,))
    if (weights < 0).any():
        raise ValueError(f"w is negative at position {np.argmax(weights < 0)}.")
    with np.errstate(over="ignore"):
        scale = np.where(weights > 0, weights ** (1 / p), 0.0)
    if not np.isfinite(scale).all() or (scale[weights > 0] < 1e-300).any():
        raise ValueError(f"With p={p:g}, w ** (1 / p) is outside float64's range.")
    return Metric(width, p, scale=scale)


def _seuclidean(variances: Array, source: str) -> Metric:
    if (variances <= 0).any():
        column = np.argmax(variances <= 0)
        raise DegenerateEstimate(
            f"{source} must be positive, but is {variances[column]:g} for column {column}. "
            "Drop that feature, or give it a variance in V."
        )
    return Metric(len(variances), scale=1 / np.sqrt(variances))


def _through(matrix: Array, prototypes: Table, run: Run) -> Metric:
    leading = prototypes.block(slice(0, CENTRE_ROWS), run).astype(np.float64)
    return Metric(prototypes.width, matrix=matrix, centre=np.median(leading, axis=0))


def estimator_params(name: Any, p: Any, metric_params: Any) -> dict[str, Any]:
    """An estimator's `p` and `metric_params` as one mapping, in which the second wins."""
    if not isinstance(metric_params, Mapping | None):
        raise TypeError(f"metric_params must be a dict or None, not {metric_params!r}.")
    params = dict(metric_params or {})
    if check_choice(name, "metric", METRICS) == "minkowski":
        params.setdefault("p", p)
    elif p is not None:
        check_p(p)
    return params


def estimated_detail(name: Any, params: Mapping[str, Any]) -> int | None:
    """Which moments of the prototypes this metric needs, if any."""
    if name == "seuclidean" and params.get("V") is None:
        return moments.DIAGONAL
    return moments.FULL if name == "mahalanobis" and params.get("VI") is None else None


def resolve(
    name: Any,
    params: Mapping[str, Any],
    prototypes: Table,
    run: Run,
    overall: moments.Moments | None = None,
) -> Metric:
    """The metric of this name. `overall` stands in for the prototypes' own moments."""
    name = _ALIASES.get(check_choice(name, "metric", METRICS), name)
    width, allowed = prototypes.width, _PARAMETERS.get(name, ())
    if unknown := [key for key in params if key not in allowed]:
        takes = " and ".join(allowed) or "no parameters"
        raise TypeError(f"Unexpected argument {unknown[0]!r}: metric={name!r} takes {takes}.")
    if name in _PLAIN:
        return Metric(width, *_PLAIN[name])
    if name == "minkowski":
        return _minkowski(width, **params)
    if (detail := estimated_detail(name, params)) is not None:
        covariance = (
            overall or moments.measure(prototypes, run.without_progress(), detail)
        ).covariances[0]
        if name == "seuclidean":
            return _seuclidean(covariance, f"V, estimated from {prototypes.name},")
        if (parts := spectrum(covariance)).is_singular:
            raise DegenerateEstimate(
                f"VI cannot be estimated: the covariance of {prototypes.name} is singular "
                "(a constant or redundant feature, or too few samples). Pass VI."
            )
        return _through(parts.inverse_root(), prototypes, run)
    if name == "seuclidean":
        return _seuclidean(as_finite_array(params["V"], "V", (width,)), "V")
    if name == "mahalanobis":
        return _through(as_semidefinite(params["VI"], "VI", width)[1].root(), prototypes, run)
    if params.get("W") is None:
        raise ValueError("metric='weighted' needs W, a vector or a matrix.")
    weights = as_finite_array(params["W"], "W", (width,), (None, width))
    if weights.ndim == 1:
        return Metric(width, scale=np.abs(weights))
    return _through(weights, prototypes, run)
