"""Class centroids and their shrinkage, as in Tibshirani et al., PNAS 99 (2002)."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import Labels, class_members
from fastproto._data.table import Table
from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import refuse_oversized


class Centroids(NamedTuple):
    centres: Array  # (C, d)
    spreads: Array  # (d,): the pooled standard deviations about those
    deviations: Array  # (C, d): from the overall mean to each centre, in standard errors


def _sparse_moments(rows: Any, labels: Labels, sizes: Array) -> tuple[Array, Array]:
    entries = rows.tocoo()
    shape = len(sizes), rows.shape[1]
    cells = np.ravel_multi_index((labels.class_numbers[entries.row], entries.col), shape)
    n_cells = shape[0] * shape[1]
    means = np.bincount(cells, entries.data, n_cells).reshape(shape) / sizes
    n_zeros = sizes - np.bincount(cells, None, n_cells).reshape(shape)
    squares = np.bincount(entries.col, np.square(entries.data - means.flat[cells]), shape[1])
    return means, squares + (n_zeros * np.square(means)).sum(axis=0)


def _median(members: Table) -> Array:
    rows: Any = members.values
    median = np.zeros(members.width)
    columns = np.arange(members.width)
    if members.is_sparse:  # A column that is mostly zeros has a median of 0.
        columns = np.flatnonzero(2 * np.bincount(rows.indices, None, members.width) >= len(members))
    step = max(1, TUNING.chunk_bytes // (8 * len(members)))
    for some in np.split(columns, range(step, len(columns), step)):
        block: Any = rows[:, some]
        block = block.toarray() if members.is_sparse else block
        median[some] = np.median(
            np.array(block.T, np.float64, order="C"), axis=1, overwrite_input=True
        )
    return median


def centroids_of(
    table: Table, labels: Labels, by_median: bool, threshold: float, run: Run
) -> Centroids:
    """Each deviation is moved towards 0 by the threshold, and its centre moves with it."""
    n_classes = len(labels.classes)
    refuse_oversized((n_classes, table.width), 48, "Use MEDClassifier, whose means may be sparse.")
    sizes = np.bincount(labels.class_numbers)[:, None]
    if table.is_sparse:
        table.check(run)
        means, squares = _sparse_moments(table.values, labels, sizes)
    else:
        with run.stage(0.2 if by_median else 1):
            moments = measure(table, run, DIAGONAL, labels.class_numbers, n_classes)
        means, squares = moments.means, moments.scatter.sum(axis=0)
    if not squares.any() and (means == means[0]).all():
        raise ValueError("All features have zero variance, so the classes cannot be told apart.")
    centres = means
    if by_median:
        members = class_members(labels.class_numbers, 0)
        with run.stage(0.8):
            centres = np.array([_median(table.take(members[at])) for at in run.steps(n_classes)])
        squares = squares + (sizes * np.square(means - centres)).sum(axis=0)
    spreads = np.sqrt(squares / max(1, len(table) - n_classes))
    overall = (sizes / len(table) * means).sum(axis=0)
    errors = np.sqrt(1 / sizes - 1 / len(table)) * (spreads + np.median(spreads))
    gaps = centres - overall
    if threshold:
        gaps = np.sign(gaps) * np.maximum(np.abs(gaps) - threshold * errors, 0)
        centres = overall + gaps
    with np.errstate(divide="ignore"):  # Where no class varies, any gap is infinitely many errors.
        deviations = np.divide(gaps, errors, out=np.zeros(gaps.shape), where=gaps != 0)
    return Centroids(centres, spreads, deviations)
