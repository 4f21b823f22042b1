"""Pictures of what a model has learned."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from fastproto._data.labels import class_members
from fastproto._data.parameters import check_count
from fastproto._data.sampling import spread_sample
from fastproto._jit import Array, default_float_errors
from fastproto.plot._axes import Axes, add_legend_above, axes_for, draw_errors, name_ticks


def _name_features(ax: Axes, model: Any) -> None:
    if hasattr(model, "feature_names_in_"):
        name_ticks(ax.xaxis, model.feature_names_in_, rotation=90)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="feature", ylabel="class")


@default_float_errors
def training_history(cdw: Any, ax: Axes | None = None) -> Axes:
    """Draw a model's error and criterion as it learned, with the state that it kept marked.

    Parameters
    ----------
    cdw : a fitted CDWClassifier or PrototypeClassifier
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
    ax = axes_for(ax)
    is_cdw = "loo_error" in cdw.history_
    errors = cdw.history_["loo_error" if is_cdw else "error"]
    kept = cdw.best_iteration_ if is_cdw else len(errors) - 1
    unit = "step" if is_cdw and cdw.batch_size is None else "pass"
    draw_errors(ax, np.arange(len(errors)), errors, kept, f"kept: {unit} {kept}", label="error")
    if not is_cdw:
        ax.set_ylabel("training error")
    right = ax.twinx()
    right.plot(cdw.history_["criterion"], color="C1", label="criterion")
    right.set_ylabel("criterion")
    ax.set_xlabel(unit)
    add_legend_above(ax, [*ax.lines, *right.lines])
    return ax


@default_float_errors
def class_weights(cdw: Any, ax: Axes | None = None) -> Axes:
    """Draw a model's weights by class and feature, in units of their starting values.

    Parameters
    ----------
    cdw : a fitted CDWClassifier or PrototypeClassifier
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
    ax = axes_for(ax)
    weights = cdw._saved["start"] / cdw.sigma_
    image = ax.imshow(weights, aspect="auto", norm="log", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="relative weight")
    name_ticks(ax.yaxis, cdw.classes_)
    _name_features(ax, cdw)
    return ax


def _draw_images(ax: Axes, by_class: list[Array], shape: tuple[int, ...]) -> Array:
    """A row of images for each class, with gaps between them. Returns the rows' middles."""
    (height, width, *colours) = shape
    most = max(map(len, by_class))
    low, high = np.percentile(
        np.concatenate(by_class), [0.5, 99.5]
    )  # Learning overshoots a little.
    mosaic = np.full(
        (len(by_class), height + 1, most, width + 1, *colours), 1.0 if colours else np.nan
    )
    for line, rows in zip(mosaic, by_class, strict=True):
        images = np.clip((rows - low) / (high - low or 1), 0, 1).reshape(-1, *shape)
        line[:-1, : len(rows), :-1] = images.swapaxes(0, 1)
    ax.imshow(
        mosaic.reshape(-1, most * (width + 1), *colours), cmap="gray", interpolation="nearest"
    )
    ax.set(xticks=[], ylabel="class", frame_on=False)
    return np.arange(len(by_class)) * (height + 1) + (height - 1) / 2


def _draw_heat_map(ax: Axes, by_class: list[Array]) -> Array:
    """Each feature is standardised, so that units do not matter. Returns each class's middle."""
    rows = np.concatenate(by_class)
    sizes = np.array(list(map(len, by_class)))
    spreads = rows.std(axis=0)
    scores = (rows - rows.mean(axis=0)) / np.where(spreads > 0, spreads, 1)
    image = ax.imshow(scores, "RdBu_r", aspect="auto", interpolation="nearest", vmin=-3, vmax=3)
    ax.figure.colorbar(image, ax=ax, label="standard deviations")
    ax.hlines(sizes.cumsum()[:-1] - 0.5, -0.5, rows.shape[1] - 0.5, "black", linewidth=0.7)
    return sizes.cumsum() - (sizes + 1) / 2


@default_float_errors
def prototypes(
    model: Any,
    shape: Sequence[int] | None = None,
    ax: Axes | None = None,
    *,
    most_per_class: int = 20,
) -> Axes:
    """Draw a model's prototypes by class: as images if they have a shape, or else as a heat map.

    Parameters
    ----------
    model : a fitted classifier that has `prototypes_` or `means_`
    shape : (height, width) or (height, width, 3), optional
    ax : matplotlib Axes, optional
        By default, those of a new figure.
    most_per_class : int, default=20
        A class that has more is shown by a sample.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    TypeError
        If the model has no prototypes of its own.
    ValueError
        If it is not fitted, or `shape` does not suit its features.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_digits
    >>> model = fp.PrototypeClassifier(30, max_iter=0).fit(*load_digits(return_X_y=True))
    >>> fp.plot.prototypes(model, (8, 8)).get_ylabel()
    'class'
    """
    check_is_fitted(model)
    if hasattr(model, "prototypes_"):
        rows, owners = model.prototypes_, np.searchsorted(model.classes_, model.prototype_labels_)
    elif isinstance(getattr(model, "means_", None), np.ndarray):
        owners = np.flatnonzero(~np.isnan(model.means_).all(axis=1))
        rows = model.means_[owners]
    else:
        raise TypeError(f"This {type(model).__name__} has no prototypes_, and no dense means_.")
    most = check_count(most_per_class, "most_per_class")
    members = class_members(owners, 0)
    by_class = [rows[spread_sample(each, most)].astype(np.float64) for each in members if len(each)]
    if shape is None:
        middles = _draw_heat_map(ax := axes_for(ax), by_class)
        _name_features(ax, model)
    else:
        sides = tuple(check_count(side, "Each side in shape") for side in np.ravel(shape))
        if len(sides) < 2 or sides[2:] not in ((), (3,)) or math.prod(sides) != rows.shape[1]:
            raise ValueError(
                f"shape must be (height, width) or (height, width, 3), with the model's "
                f"{rows.shape[1]} features in all, not {shape!r}."
            )
        middles = _draw_images(ax := axes_for(ax), by_class, sides)
    name_ticks(ax.yaxis, model.classes_[np.unique(owners)], middles)
    return ax
