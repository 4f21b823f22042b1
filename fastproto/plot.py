"""Pictures of classifiers and results. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from fastproto._data.arrays import as_table
from fastproto._data.labels import as_labels
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto.evaluation import LeaveOneOutCurve, LeaveOneOutResult
from fastproto.statistics import equiprobability_contour, sample_covariance
from fastproto.whitener import Whitener

try:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError(
        "fastproto.plot needs Matplotlib: install it, or the extra fastproto-classify[plot]."
    ) from error

__all__ = [
    "class_weights",
    "confusion",
    "decision_regions",
    "loo_curve",
    "training_history",
    "whitening",
]

Axes = Any
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text stays text.
_MOST_NAMES = 40


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _plane(X: ArrayLike) -> tuple[Array, list[str]]:
    table = as_table(X, "X")
    if table.width != 2:
        raise ValueError(f"This plot needs X to have 2 features, not {table.width}.")
    names = ["feature 0", "feature 1"] if table.columns is None else list(map(str, table.columns))
    return table.block(slice(None), Run()).astype(np.float64), names


def _name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **_LITERAL)
    ax.set_ylabel(y, **_LITERAL)


def _name_ticks(axis: Any, names: Iterable[Any], **style: Any) -> None:
    labels = list(map(str, names))
    if len(labels) <= _MOST_NAMES:
        axis.set_ticks(range(len(labels)), labels, **_LITERAL, **style)


def _legend(ax: Axes, handles: list[Any], names: Iterable[Any]) -> None:
    # The names go in afterwards, because Matplotlib drops any that start with an underscore.
    legend = ax.legend(
        handles, ["-"] * len(handles), fontsize="small", ncols=len(handles) // 12 + 1
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), **_LITERAL)


def _colours(count: int) -> Array:
    if count <= 10:
        return plt.get_cmap("tab10")(np.arange(count))
    return plt.get_cmap("turbo")(np.linspace(0, 1, count))


def _draw_ellipse(ax: Axes, mean: Array, covariance: Array, n_std: float, colour: Any) -> None:
    points = equiprobability_contour(mean, covariance, n_std).points()
    ax.plot(*points.T, color=colour, linewidth=1.5)


def _draw_model(ax: Axes, model: Any, colours: Array, n_std: float) -> None:
    centres, owners = getattr(model, "means_", None), np.arange(len(colours))
    covariances = getattr(model, "covariances_", None)
    if hasattr(model, "sigma_") and model._saved["prototypes"] != "all":
        centres = model.prototypes_
        owners = np.searchsorted(model.classes_, model.prototype_labels_)
        covariances = model.sigma_[:, None] ** 2 * np.eye(2)
    if centres is None:
        return
    ax.scatter(*centres.T, s=130, c=colours[owners], marker="X", edgecolors="black", zorder=3)
    for centre, owner in zip(centres, owners, strict=True):
        if covariances is not None and np.isfinite(centre).all():
            _draw_ellipse(ax, centre, covariances[owner], n_std, colours[owner, :3] * 0.7)


@default_float_errors
def decision_regions(
    classifier: Any,
    X: ArrayLike,
    y: ArrayLike,
    ax: Axes | None = None,
    *,
    n_std: float = 1.0,
    resolution: int = 400,
) -> Axes:
    """Draw a fitted classifier's regions in the plane, with the rows, prototypes and ellipses.

    Parameters
    ----------
    classifier : a fitted classifier
    X : array-like of shape (n, 2)
    y : array-like of shape (n,)
    ax : matplotlib Axes, optional
        By default, those of a new figure.
    n_std : float, default=1
        The size of each class's ellipse, in standard deviations.
    resolution : int, default=400
        The points that are classified along each side.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    ValueError
        If `X` does not have two features, or `y` has a class that the classifier lacks.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> ax = fp.plot.decision_regions(fp.MICDClassifier().fit(X[:, :2], y), X[:, :2], y)
    >>> ax.get_xlabel()
    'feature 0'
    """
    check_is_fitted(classifier)
    rows, names = _plane(X)
    labels, classes = as_labels(y, len(rows), "y"), classifier.classes_
    if not np.isin(labels.classes, classes).all():
        raise ValueError("y has a class that the classifier was not fitted to.")
    classifier.predict(X[:1])  # type: ignore[index]  # Refuses other columns than it was fitted to.
    margin = np.where(np.ptp(rows, axis=0) > 0, 0.1 * np.ptp(rows, axis=0), 1.0)
    (left, bottom), (right, top) = rows.min(axis=0) - margin, rows.max(axis=0) + margin
    grid = np.meshgrid(np.linspace(left, right, resolution), np.linspace(bottom, top, resolution))
    regions = np.searchsorted(classes, classifier.predict(np.dstack(grid).reshape(-1, 2)))
    ax, colours = _axes(ax), _colours(len(classes))
    tints = (0.75 + 0.25 * colours)[regions.reshape(resolution, resolution)]
    ax.imshow(tints, origin="lower", extent=(left, right, bottom, top), aspect="auto")
    owners = np.searchsorted(classes, labels.classes)[labels.class_numbers]
    dots = [
        ax.scatter(*rows[owners == at].T, s=9, color=colour) for at, colour in enumerate(colours)
    ]
    _draw_model(ax, classifier, colours, n_std)
    ax.set(xlim=(left, right), ylim=(bottom, top))
    _name_axes(ax, *names)
    if len(classes) <= _MOST_NAMES:
        _legend(ax, dots, classes)
    return ax


@default_float_errors
def whitening(X: ArrayLike, ax: Any = None) -> Any:
    """Draw 2-D rows before and after whitening, with contours at 1 and 2 standard deviations.

    Parameters
    ----------
    X : array-like of shape (n, 2)
    ax : a pair of matplotlib Axes, or one, optional
        By default, a pair in a new figure.

    Returns
    -------
    The pair of Axes, or the one that was given

    Raises
    ------
    ValueError
        If `X` does not have two features.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> before, after = fp.plot.whitening(X[:, :2])
    >>> after.get_xlabel()
    'whitened 0'
    """
    before, names = _plane(X)
    after = Whitener().fit_transform(before)
    if ax is None:
        ax = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")[1]
    first, second = ax if np.iterable(ax) else (ax, ax)
    for panel, rows, title, colour in (
        (first, before, "before", "C0"),
        (second, after, "after", "C1"),
    ):
        panel.scatter(*rows.T, s=9, color=colour, label=title)
        for n_std in (1, 2):
            _draw_ellipse(panel, rows.mean(axis=0), sample_covariance(rows), n_std, "black")
        panel.set_aspect("equal", adjustable="datalim")
        panel.legend()
    _name_axes(second, "whitened 0", "whitened 1")
    _name_axes(first, *names)
    return ax


def _draw_errors(ax: Axes, xs: Array, errors: Array, best: int, name: str, **style: Any) -> None:
    ax.plot(xs, errors, **style)
    ax.axvline(best, color="black", linestyle=":", label=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("leave-one-out error")


@default_float_errors
def loo_curve(curve: LeaveOneOutCurve, ax: Axes | None = None) -> Axes:
    """Draw the leave-one-out error against k, with the best k marked.

    Parameters
    ----------
    curve : LeaveOneOutCurve
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> fp.plot.loo_curve(fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y)).get_xlabel()
    'k'
    """
    ax, order = _axes(ax), np.argsort(curve.ks)
    name = f"best k = {curve.best_k}"
    _draw_errors(ax, curve.ks[order], curve.errors[order], curve.best_k, name, marker="o")
    ax.set_xlabel("k")
    ax.legend()
    return ax


@default_float_errors
def confusion(result: LeaveOneOutResult, ax: Axes | None = None) -> Axes:
    """Draw a confusion matrix, with the true classes down the side.

    Parameters
    ----------
    result : LeaveOneOutResult
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> fp.plot.confusion(fp.leave_one_out(fp.MEDClassifier(), X, y)).get_ylabel()
    'true class'
    """
    ax, counts = _axes(ax), result.confusion
    ax.figure.colorbar(ax.imshow(counts, cmap="Blues", vmin=0), ax=ax, label="rows")
    if len(counts) <= 15:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if count > counts.max() / 2 else "black"
            ax.text(column, row, count, ha="center", va="center", color=colour, size="small")
    _name_ticks(ax.xaxis, result.classes)
    _name_ticks(ax.yaxis, result.classes)
    ax.set(xlabel="predicted class", ylabel="true class", title=f"error {result.error:.2%}")
    return ax


@default_float_errors
def training_history(cdw: Any, ax: Axes | None = None) -> Axes:
    """Draw a CDW model's leave-one-out error and criterion by step, with the kept step marked.

    Parameters
    ----------
    cdw : a fitted CDWClassifier
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    sklearn.exceptions.NotFittedError
        If the model is not fitted.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> fp.plot.training_history(fp.CDWClassifier(max_iter=20).fit(X, y)).get_xlabel()
    'step'
    """
    check_is_fitted(cdw)
    ax, errors, kept = _axes(ax), cdw.history_["loo_error"], cdw.best_iteration_
    _draw_errors(ax, np.arange(len(errors)), errors, kept, f"kept: step {kept}", label="error")
    right = ax.twinx()
    right.plot(cdw.history_["criterion"], color="C1", label="criterion")
    right.set_ylabel("criterion")
    ax.set_xlabel("step")
    ax.legend(handles=[*ax.lines, *right.lines], loc="upper center")
    return ax


@default_float_errors
def class_weights(cdw: Any, ax: Axes | None = None) -> Axes:
    """Draw a CDW model's weights by class and feature, in units of their starting values.

    Parameters
    ----------
    cdw : a fitted CDWClassifier
    ax : matplotlib Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    sklearn.exceptions.NotFittedError
        If the model is not fitted.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> fp.plot.class_weights(fp.CDWClassifier(max_iter=20).fit(X, y)).get_ylabel()
    'class'
    """
    check_is_fitted(cdw)
    ax, weights = _axes(ax), cdw._saved["start"] / cdw.sigma_
    image = ax.imshow(weights, aspect="auto", norm="log", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="relative weight")
    _name_ticks(ax.yaxis, cdw.classes_)
    if hasattr(cdw, "feature_names_in_"):
        _name_ticks(ax.xaxis, cdw.feature_names_in_, rotation=90)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="feature", ylabel="class")
    return ax
