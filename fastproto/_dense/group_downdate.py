"""Rows' quadratic forms under their classes' covariances, once their group is taken out of those.

A symmetric matrix is held as a *band*: cell [j, t] is its entry [j, j + t]. A diagonal one is a
band of one column, so the same loops serve both. docs/maths.md has the formulas.
"""

import math
from typing import NamedTuple

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import inline, serial
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel


def as_bands(scatter: Array) -> Array:
    """Convert (n, d, d) matrices, or (n, d) diagonals, to bands."""
    if scatter.ndim == 2:
        return np.array(scatter[:, :, None], order="C")
    bands = np.zeros(scatter.shape)
    width = scatter.shape[1]
    for row in range(width):
        bands[:, row, : width - row] = scatter[:, row, row:]
    return bands


class ClassScatter(NamedTuple):
    """The model of all the rows."""

    weights: Array  # (C,)
    means: Array  # (C, d), about any one origin
    bands: Array  # each class's scatter or, if it is pooled, the one that they share
    ridges: Array  # one for each band, to which each group adds its own
    is_pooled: bool
    with_determinant: bool


class Groups(NamedTuple):
    """Rows sorted by group."""

    starts: Array  # where each group starts, and where the last ends
    residuals: Array  # (m, d): each row less its class's mean
    class_numbers: Array
    weights: Array
    ridges: Array  # (groups, d)
    changes_ridge: bool  # If so, even a class that has no row in the group is scored again.


class Downdated(NamedTuple):
    scores: Array  # (m, C): forms, plus any log-determinants. Those that do not change are left.
    remaining: Array  # (groups, C): each class's weight
    least_shares: Array  # (groups,): the least pivot, over that feature's variance before


@inline
def _subtract_multiple(target: Array, source: Array, factor: float, count: int) -> None:
    for at in range(count):
        target[at] -= factor * source[at]


@serial
def _subtract_outer(band: Array, vector: Array, factor: float) -> None:
    for row in range(len(band)):
        count = min(band.shape[1], len(band) - row)
        _subtract_multiple(band[row], vector[row:], factor * vector[row], count)


@serial
def _factorise(band: Array, original: Array, ridge: Array, weight: float) -> tuple[float, float]:
    """Add the ridge to a scatter, and eliminate in place, which leaves pivots in the first column.

    Returns the covariance's log det(2 pi S), and the least pivot's share of its original diagonal.
    """
    log_determinant = 0.0
    least_share = 1.0
    for row in range(len(band)):
        band[row, 0] += weight * ridge[row]
        pivot = band[row, 0]
        count = min(band.shape[1], len(band) - row)
        if not pivot > 0.0:
            return 0.0, 0.0
        least_share = min(least_share, pivot / (original[row, 0] + weight * ridge[row]))
        log_determinant += math.log(2 * math.pi * pivot / weight)
        for at in range(1, count):
            _subtract_multiple(band[row + at], band[row, at:], band[row, at] / pivot, count - at)
    return log_determinant, least_share


@serial
def _form(band: Array, vector: Array) -> float:
    """vector' inv(scatter) vector, from the factorised band. It overwrites the vector."""
    total = 0.0
    for row in range(len(band)):
        ratio = vector[row] / band[row, 0]
        count = min(band.shape[1], len(band) - row)
        total += ratio * vector[row]
        _subtract_multiple(vector[row + 1 :], band[row, 1:], ratio, count - 1)
    return total


class _Space(NamedTuple):
    """Scratch, for each worker."""

    pulls: Array  # (C, d): the weighted sum of each class's residuals in the group
    bands: Array
    vectors: Array


@Kernel
def _score_group(
    group: int, worker: int, model: ClassScatter, groups: Groups, space: _Space, out: Downdated
) -> None:
    pulls = space.pulls[worker]
    band = space.bands[worker]
    vector = space.vectors[worker]
    rows = range(groups.starts[group], groups.starts[group + 1])
    remaining = out.remaining[group]
    residuals = groups.residuals
    numbers = groups.class_numbers
    width = len(band)
    for number in range(len(remaining)):
        remaining[number] = model.weights[number]
        for column in range(width):
            pulls[number, column] = 0.0
    for row in rows:
        remaining[numbers[row]] -= groups.weights[row]
        _subtract_multiple(pulls[numbers[row]], residuals[row], -groups.weights[row], width)

    for first in range(len(model.bands)):
        classes = range(first, len(remaining) if model.is_pooled else first + 1)
        weight = 0.0
        is_changed = model.is_pooled or groups.changes_ridge
        for row in rows:
            is_changed |= numbers[row] == first
        if not is_changed or not (model.is_pooled or remaining[first] > 0.0):
            continue
        for line in range(width):
            for at in range(band.shape[1]):
                band[line, at] = model.bands[first, line, at]
        for row in rows:
            if model.is_pooled or numbers[row] == first:
                _subtract_outer(band, residuals[row], groups.weights[row])
        for number in classes:
            weight += remaining[number]
            if 0.0 < remaining[number] < model.weights[number]:
                _subtract_outer(band, pulls[number], 1.0 / remaining[number])
        for column in range(width):
            vector[column] = model.ridges[first, column] + groups.ridges[group, column]
        determinant, share = _factorise(band, model.bands[first], vector, weight)
        out.least_shares[group] = min(out.least_shares[group], share)
        for number in classes:
            for row in range(rows.start, rows.stop if share and remaining[number] > 0.0 else 0):
                for column in range(width):
                    apart = model.means[numbers[row], column] - model.means[number, column]
                    moved = pulls[number, column] / remaining[number]
                    vector[column] = residuals[row, column] + apart + moved
                form = weight * _form(band, vector)
                out.scores[row, number] = form + model.with_determinant * determinant


def downdate_groups(model: ClassScatter, groups: Groups, scores: Array, workers: int) -> Downdated:
    """`scores` has each row's under the model of all the rows, and is overwritten."""
    n_groups = len(groups.ridges)
    (n_classes, width) = model.means.shape
    pulls = np.empty((workers, n_classes + 1, width))
    space = _Space(pulls, np.empty((workers, *model.bands.shape[1:])), scratch(workers, width))
    out = Downdated(scores, np.empty((n_groups, n_classes)), np.ones(n_groups))
    _score_group(n_groups, workers, model, groups, space, out)
    return out
