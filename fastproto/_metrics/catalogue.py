"""The list of metrics, and the way from a name and parameters to a `Metric`."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastproto._data.arrays import as_table, rows_with_weight
from fastproto._data.joining import appended, stored_like
from fastproto._data.parameters import check_choice
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._dense import norms
from fastproto._dense.measuring import measure
from fastproto._dense.moments import Moments
from fastproto._jit import Array, Run, default_float_errors
from fastproto._metrics import (
    bits,
    cosine,
    function,
    gower,
    haversine,
    inner_product,
    minkowski,
    termwise,
)
from fastproto._metrics.metric import FIRST_ROWS, ColumnSummary, Metric, MetricDefinition
from fastproto._metrics.on_entries import as_searched
from fastproto._metrics.ranges import RANGES, Ranges

MetricName = str | Callable[..., float]  # What `metric=` takes.

BUILT_IN = (
    minkowski.EUCLIDEAN,
    minkowski.SQEUCLIDEAN,
    minkowski.MANHATTAN,
    minkowski.CHEBYSHEV,
    cosine.COSINE,
    minkowski.MINKOWSKI,
    minkowski.SEUCLIDEAN,
    minkowski.WEIGHTED,
    minkowski.MAHALANOBIS,
    inner_product.INNER_PRODUCT,
    cosine.CORRELATION,
    haversine.HAVERSINE,
    bits.HAMMING,
    bits.JACCARD,
    termwise.NAN_EUCLIDEAN,
    termwise.CANBERRA,
    termwise.BRAY_CURTIS,
    gower.GOWER,
)
# By every name that `metric=` accepts. Code outside the package may add to it.
DEFINITIONS: dict[str, MetricDefinition] = {
    **{definition.name: definition for definition in BUILT_IN},
    **{alias: definition for definition in BUILT_IN for alias in definition.aliases},
}
_WIDEST_REMEMBERED = 2**14
_OWN_P = {"manhattan": 1, "chebyshev": math.inf}
_INDEX_ARGUMENTS = ("where", "same_label", "other_label", "per_class", "pad", "labels")


def definition_of(name: Any, params: Mapping[str, Any]) -> MetricDefinition:
    """Raises unless the metric exists and takes parameters of these names."""
    if callable(name):
        definition = function.definition_for(name)
    else:
        definition = DEFINITIONS[check_choice(name, "metric", DEFINITIONS)]
    for key in params:
        if key in _INDEX_ARGUMENTS:
            raise TypeError(
                f"Unexpected argument {key!r}. Labels and filters belong to an index and its "
                "searches: PrototypeIndex(prototypes, labels).nearest(queries, other_label=y)."
            )
        if key not in definition.parameters:
            takes = " and ".join(definition.parameters) or "no parameters"
            raise TypeError(
                f"Unexpected argument {key!r}: metric={definition.name!r} takes {takes}."
            )
    return definition


def allows_nan(name: Any) -> bool:
    """Whether rows may have missing values. A bad name is left for `definition_of` to refuse."""
    if not isinstance(name, str):
        return callable(name)
    return name in DEFINITIONS and DEFINITIONS[name].allows_nan


def is_mixed(name: Any) -> bool:
    """Whether columns may be of any type."""
    return isinstance(name, str) and name in DEFINITIONS and DEFINITIONS[name].is_mixed


def require_own_nearest(metric: Any, params: Mapping[str, Any]) -> None:
    """Refuse a built-in metric under which a row may be nearer to another than to itself."""
    if definition_of(metric, params).may_be_negative and not callable(metric):
        raise ValueError(f"Under metric={metric!r} a row is not its own nearest. Use 'cosine'.")


def table_for(metric: Any, data: Any, name: str, may_be_empty: bool = False) -> Table:
    """`as_table`, with whatever gaps and types the metric of this name takes."""
    if not allows_nan(metric):
        return as_table(data, name, may_be_empty=may_be_empty)
    return as_table(
        data, name, may_be_empty=may_be_empty, allows_nan=True, is_mixed=is_mixed(metric)
    )


def summarize(table: Table, detail: int, run: Run, weights: Array | None) -> Moments | Ranges:
    """What a metric that has this `estimated_detail` is fitted to."""
    if detail == RANGES:
        return Ranges.of(table, run, weights)
    return measure(table, run, detail, weights=weights)


def estimator_params(name: Any, p: Any, metric_params: Any) -> dict[str, Any]:
    """An estimator's `p` and `metric_params` as one mapping, in which the second wins."""
    if not isinstance(metric_params, Mapping | None):
        raise TypeError(f"metric_params must be a dict or None, not {metric_params!r}.")
    params = dict(metric_params or {})
    if "p" in definition_of(name, {}).parameters:
        params.setdefault("p", p)
    elif p is not None:
        minkowski.check_p(p)
    return params


def refuse_unused_p(name: Any, p: Any, params: Mapping[str, Any]) -> None:
    """Raise if an estimator's `p` is not its default, and is not what the metric will use."""
    definition = definition_of(name, {})
    used = params.get("p", _OWN_P.get(definition.name))
    if p not in (None, 2, used):
        advice = "Use metric='minkowski'" if "p" not in params else "metric_params has another p"
        raise ValueError(f"p={p!r} would be ignored under metric={definition.name!r}. {advice}.")


def estimated_detail(name: Any, params: Mapping[str, Any]) -> int | None:
    """The detail of the prototypes' moments that this metric is fitted to, if it is."""
    return definition_of(name, params).moment_detail(params)


def fit_metric(
    name: Any,
    params: Mapping[str, Any],
    prototypes: Table,
    run: Run,
    overall: Moments | Ranges | None = None,
    weights: Array | None = None,
) -> Metric:
    """The metric of this name, fitted to these prototypes.

    `overall` stands in for their own moments. A row counts as many times as its entry in `weights`.
    """
    is_simple = type(name) is str and not prototypes.is_sparse
    is_simple = is_simple and (not params or all(type(v) in (int, float) for v in params.values()))
    if is_simple and (shared := _fitted_to_width(name, prototypes.width, **params)):
        return shared
    return _fitted(definition_of(name, params), params, prototypes, run, overall, weights)


@default_float_errors
def _fitted(
    definition: MetricDefinition,
    params: Mapping[str, Any],
    prototypes: Table,
    run: Run,
    moments: Moments | Ranges | None,
    weights: Array | None,
) -> Metric:
    if (detail := definition.moment_detail(params)) is None:
        moments = None
    elif moments is None and not len(prototypes):
        raise ValueError(
            f"metric={definition.name!r} is fitted to the prototypes, so it needs some."
        )
    elif moments is None:
        moments = summarize(prototypes, detail, run.without_progress(), weights)

    def first_rows(count: int) -> Array:
        if not definition.needs_first_rows or count > FIRST_ROWS:
            raise TypeError(f"A metric that sets needs_first_rows may read {FIRST_ROWS} of them.")
        if not len(prototypes):
            return np.zeros((1, prototypes.width))
        live = rows_with_weight(weights)
        return prototypes.block(slice(0, count) if live is None else live[:count], run)

    summary = ColumnSummary(prototypes.chunk(slice(0, 0)), moments, first_rows)
    metric = definition.fit(summary, **params)
    if metric.sparse_kind is None:
        prototypes.require_dense_rows()
    return metric


@functools.lru_cache(64, typed=True)
def _fitted_to_width(name: str, width: int, /, **params: float) -> Metric | None:
    """A metric that depends on no row is made once, since that takes longer than a small search."""
    definition = definition_of(name, params)
    reads_rows = definition.moment_detail(params) is not None or definition.needs_first_rows
    if reads_rows or definition not in BUILT_IN or width > _WIDEST_REMEMBERED:
        return None
    outline = Table(np.empty((0, width), np.uint8), "prototypes")
    with contextlib.suppress(ValueError):  # The caller's own table gives the error its name.
        return _fitted(definition, params, outline, Run(1), None, None)
    return None


def check_values(table: Table, metric: Metric, run: Run) -> None:
    """Raise if the metric refuses any value of a checked table."""
    if type(metric).check_values is not Metric.check_values:  # Else this pass would find nothing.
        metric, _, rows = as_searched(metric, table, table)
        for _, block in rows.blocks(run.without_progress()):
            metric.check_values(block)


def owned_rows(table: Table, metric: Metric, run: Run) -> Table:
    """`Table.owned`, for rows that are kept. A value that the metric refuses is refused now."""
    check_values(owned := table.owned(run), metric, run)
    return owned


def kept_rows(
    name: Any,
    params: Mapping[str, Any],
    table: Table,
    weights: Array | None,
    run: Run,
    earlier: Any = None,
) -> tuple[Any, Metric]:
    """The rows that a model keeps, after any `earlier` ones, and the metric for them all."""
    if earlier is None:
        metric = fit_metric(name, params, table, run, weights=weights)
        return owned_rows(table, metric, run).values, metric
    batch = table.copied(run)
    rows = appended(earlier, stored_like(batch.values, earlier))
    whole = checked_table(rows, table.name, table.columns, allows_nan=table.allows_nan)
    whole = whole.typed(table.types)
    check_values(batch, metric := fit_metric(name, params, whole, run, weights=weights), run)
    return rows, metric


def save(metric: Metric) -> dict[str, Any]:
    """The metric as plain values, for a saved model."""
    fields = metric.__getstate__()
    # Format 1 names no class for these three, since their fields tell them apart.
    if type(metric) in (minkowski.Minkowski, cosine.Cosine, minkowski.Mapped):
        return fields
    return {"class": type(metric).__name__, **fields}


def restore(saved: Mapping[str, Any]) -> Metric:
    """The inverse of `save`."""
    fields = dict(saved)
    if (class_name := fields.pop("class", None)) is not None:
        if class_name not in Metric.classes_by_name:
            raise ValueError(f"This model uses the metric {class_name}. Import it first.")
        return Metric.classes_by_name[class_name](**fields)
    matrix, centre = fields.pop("matrix", None), fields.pop("centre", None)
    if matrix is not None:
        return minkowski.Mapped(**fields, matrix=matrix, centre=centre)
    return (cosine.Cosine if fields["report"] == norms.COSINE else minkowski.Minkowski)(**fields)
