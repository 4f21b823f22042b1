"""Axes, and the text on them."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastproto._jit import Array

Axes = Any
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text stays text.
MOST_NAMES = 40


def axes_for(ax: Axes | None, figsize: tuple[float, float] | None = None) -> Axes:
    return plt.subplots(figsize=figsize, layout="constrained")[1] if ax is None else ax


def name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **LITERAL)
    ax.set_ylabel(y, **LITERAL)


def name_ticks(axis: Any, names: Iterable[Any], places: Any = None, **style: Any) -> None:
    labels = list(map(str, names))
    if len(labels) <= MOST_NAMES:
        axis.set_ticks(range(len(labels)) if places is None else places, labels, **LITERAL, **style)


def add_legend(ax: Axes, handles: list[Any], names: Iterable[Any]) -> None:
    """To the right of the axes, where it covers no data."""
    # The names go in afterwards, because Matplotlib drops any that start with an underscore.
    legend = ax.legend(
        handles,
        ["-"] * len(handles),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize="small",
        frameon=False,
        ncols=len(handles) // 21 + 1,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), **LITERAL)


def add_legend_above(ax: Axes, handles: list[Any] | None = None) -> None:
    """For a few of our own labels."""
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, ncols=3)


def draw_errors(ax: Axes, xs: Array, errors: Array, best: int, name: str, **style: Any) -> None:
    ax.plot(xs, errors, **style)
    ax.axvline(best, color="black", linestyle=":", label=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("leave-one-out error")
