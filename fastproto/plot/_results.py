"""Pictures of how well a model does."""

from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter, ScalarFormatter
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from fastproto._data.labels import as_labels, name_classes
from fastproto._data.parameters import check_choice, check_count
from fastproto._jit import default_float_errors
from fastproto.evaluation import LeaveOneOutCurve, LeaveOneOutResult
from fastproto.plot import _axes
from fastproto.plot._axes import Axes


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
    ax = _axes.axes_for(ax)
    order = np.argsort(curve.ks)
    name = f"best k = {curve.best_k}"
    _axes.draw_errors(ax, curve.ks[order], curve.errors[order], curve.best_k, name, marker="o")
    if curve.is_regression:
        ax.yaxis.set_major_formatter(ScalarFormatter())
        ax.set_ylabel("leave-one-out mean squared error")
    ax.set_xlabel("k")
    _axes.add_legend_above(ax)
    return ax


@default_float_errors
def confusion(result: LeaveOneOutResult, ax: Axes | None = None) -> Axes:
    """Draw a confusion matrix, with the true classes down the side.

    A cell's colour is its share of the true class, so that a rare class shows. Its text is a count.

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
    if (counts := result.confusion) is None or result.classes is None:
        raise ValueError("A regressor's result has no confusion matrix.")
    ax = _axes.axes_for(ax)
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="share of the true class", format=PercentFormatter(1))
    if len(counts) <= 15:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            text = f"{count:.3g}" if counts.dtype.kind == "f" else count
            ax.text(column, row, text, ha="center", va="center", color=colour, size="small")
    are_long = sum(len(str(label)) for label in result.classes) > 40
    _axes.name_ticks(ax.xaxis, result.classes, rotation=90 * are_long)
    _axes.name_ticks(ax.yaxis, result.classes)
    ax.set(xlabel="predicted class", ylabel="true class", title=f"error {result.error:.2%}")
    return ax


def _text(value: Any) -> str:
    return getattr(value, "__name__", None) or " ".join(str(value).split())


def _short(name: str, names: list[str]) -> str:
    """A parameter's name without its pipeline step's, unless another would then have the same."""
    short = name.rpartition("__")[2]
    return short if [each.rpartition("__")[2] for each in names].count(short) == 1 else name


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


@default_float_errors
def search_scores(search: Any, ax: Axes | None = None, *, by: str | None = None) -> Axes:
    """Draw a search's scores against one parameter, with a line for each setting of the others.

    Parameters
    ----------
    search : a fitted LeaveOneOutSearch
    ax : matplotlib Axes, optional
        By default, those of a new figure.
    by : str, optional
        That parameter. By default, the one that has the most values.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    ValueError
        If the search is not fitted, or did not set `by`.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> grid = {"n_neighbors": range(1, 10), "weights": ["uniform", "distance"]}
    >>> search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), grid)
    >>> fp.plot.search_scores(search.fit(*load_wine(return_X_y=True))).get_xlabel()
    'n_neighbors'
    """
    check_is_fitted(search)
    candidates = search.cv_results_["params"]
    scores = search.cv_results_["mean_test_score"]
    defaults = search.estimator.get_params()
    names = sorted({*chain(*candidates)})
    values = {name: [(defaults | each).get(name) for each in candidates] for name in names}
    texts = {name: list(map(_text, each)) for name, each in values.items()}
    if by is None:
        by = max(names, key=lambda name: len(set(texts[name])), default="")
    else:
        check_choice(by, "by", names)
    ax = _axes.axes_for(ax, (9, 4.8))  # With room for a legend of long names.
    ticks = texts.get(by, [""] * len(scores))
    if (
        is_numeric := by in values
        and all(map(_is_number, values[by]))
        and np.isfinite(values[by]).all()
    ):
        xs = np.array(values[by])
        if xs.min() > 0 and xs.max() >= 100 * xs.min():
            ax.set_xscale("log")
        elif xs.dtype.kind in "iu":
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        _axes.name_ticks(ax.xaxis, distinct := list(dict.fromkeys(ticks)))
        xs = np.array(list(map(distinct.index, ticks)))
    others = [name for name in names if name != by and len(set(texts[name])) > 1]
    lines: dict[str, list[int]] = {}
    for at in np.argsort(xs, kind="stable").tolist():
        lines.setdefault(
            ", ".join(f"{_short(name, names)}={texts[name][at]}" for name in others), []
        ).append(at)
    style = "o-" if is_numeric else "o:"
    handles = [
        ax.plot(xs[places], scores[places], style, markersize=4)[0] for places in lines.values()
    ]
    best = ax.scatter(xs[search.best_index_], search.best_score_, 160, "none", edgecolors="black")
    n_named = len(lines) if others and len(lines) <= _axes.MOST_NAMES else 0
    _axes.add_legend(ax, [*handles[:n_named], best], [*list(lines)[:n_named], "best"])
    _axes.name_axes(ax, by, "score" if search.scoring is None else _text(search.scoring))
    return ax


@default_float_errors
def reliability(
    classifier: Any, X: ArrayLike, y: ArrayLike, ax: Axes | None = None, *, n_bins: int = 10
) -> Axes:
    """Draw how often a classifier is right against how sure it is. Honest ones follow the diagonal.

    A point's area follows its number of rows.

    Parameters
    ----------
    classifier : a fitted classifier that has `predict_proba`
    X : array-like of shape (m, d)
        Rows that it was not fitted to.
    y : array-like of shape (m,)
    ax : matplotlib Axes, optional
        By default, those of a new figure.
    n_bins : int, default=10
        The equal ranges of probability that the rows are put in.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    TypeError
        If the classifier has no probabilities.
    ValueError
        If it is not fitted, or an argument is bad.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = fp.CalibratedClassifier(fp.MEDClassifier()).fit(X[::2], y[::2])
    >>> fp.plot.reliability(model, X[1::2], y[1::2]).get_ylabel()
    'share that is right'
    """
    if not hasattr(classifier, "predict_proba"):
        kind = type(classifier).__name__
        raise TypeError(f"{kind} has no probabilities. Wrap it in CalibratedClassifier.")
    n_bins = check_count(n_bins, "n_bins")
    found = classifier.predict_proba(X)
    labels = as_labels(y, len(found), "y")
    class_numbers = labels.numbers_in(classifier.classes_)
    if (class_numbers < 0).all():
        raise ValueError(
            f"y has {name_classes(labels.classes)}, but the classifier has "
            f"{name_classes(classifier.classes_)}."
        )
    is_right = class_numbers == found.argmax(axis=1)
    sureness = found.max(axis=1)
    bins = np.minimum(sureness * n_bins, n_bins - 1).astype(np.intp)
    counts = np.bincount(bins)
    xs, ys = (
        np.bincount(bins, each)[counts > 0] / counts[counts > 0] for each in (sureness, is_right)
    )
    ax = _axes.axes_for(ax)
    (line,) = ax.plot(xs, ys)
    ax.scatter(xs, ys, 8 + 300 * counts[counts > 0] / len(bins), color=line.get_color())
    ax.axline((0, 0), (1, 1), color="black", linestyle=":")
    ax.set(xlim=(0, 1.04), ylim=(0, 1.04))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _axes.name_axes(ax, "probability of the predicted class", "share that is right")
    return ax
