"""Pictures of rows that have two features."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from fastproto._data.arrays import as_table
from fastproto._data.labels import as_labels
from fastproto._jit import Array, Run, default_float_errors
from fastproto.plot._axes import MOST_NAMES, Axes, add_legend, add_legend_above, axes_for, name_axes
from fastproto.statistics import equiprobability_contour, sample_covariance
from fastproto.whitener import Whitener


def _plane(X: ArrayLike) -> tuple[Array, list[str]]:
    table = as_table(X, "X")
    if table.width != 2:
        raise ValueError(f"This plot needs X to have 2 features, not {table.width}.")
    names = ["feature 0", "feature 1"] if table.columns is None else list(map(str, table.columns))
    return table.block(slice(None), Run()).astype(np.float64), names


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
    if hasattr(model, "sigma_") and model._saved.get("prototypes") != "all":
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
    labels = as_labels(y, len(rows), "y")
    classes = classifier.classes_
    owners = labels.numbers_in(classes)
    if (owners < 0).any():
        raise ValueError("y has a class that the classifier was not fitted to.")
    classifier.predict(X[:1])  # type: ignore[index]  # Refuses other columns than it was fitted to.
    margin = np.where(np.ptp(rows, axis=0) > 0, 0.1 * np.ptp(rows, axis=0), 1.0)
    (left, bottom) = rows.min(axis=0) - margin
    (right, top) = rows.max(axis=0) + margin
    grid = np.meshgrid(np.linspace(left, right, resolution), np.linspace(bottom, top, resolution))
    regions = np.searchsorted(classes, classifier.predict(np.dstack(grid).reshape(-1, 2)))
    ax = axes_for(ax)
    colours = _colours(len(classes))
    tints = (0.75 + 0.25 * colours)[regions.reshape(resolution, resolution)]
    ax.imshow(tints, origin="lower", extent=(left, right, bottom, top), aspect="auto")
    dots = [
        ax.scatter(*rows[owners == at].T, s=9, color=colour) for at, colour in enumerate(colours)
    ]
    _draw_model(ax, classifier, colours, n_std)
    ax.set(xlim=(left, right), ylim=(bottom, top))
    name_axes(ax, *names)
    if len(classes) <= MOST_NAMES:
        add_legend(ax, dots, classes)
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
        add_legend_above(panel)
    name_axes(second, "whitened 0", "whitened 1")
    name_axes(first, *names)
    return ax
