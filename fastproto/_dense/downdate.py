"""A row's quadratic form under a covariance, once the row is taken out of its class."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows, centre_row
from fastproto._data.table import split_rows
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel, task_rows

# Keeps a quotient finite where taking out a row leaves no variance at all.
LEAST_REMAINDER = 1e-20


class Downdate(NamedTuple):
    """With h a row's form and t = 1 - a h the share of the variance that remains without it.

    A diagonal covariance has an h and a t for each feature. docs/maths.md has the derivation.
    """

    form: Any  # the sum of h / t
    log_remainder: Any  # the sum of log t, which is the change in the log-determinant
    least_remainder: Any  # the least t


class _DowndateWork(NamedTuple):
    rows: Rows
    class_numbers: Any
    means: Any
    factors: Any  # (C, d): one over each standard deviation
    coefficients: Any  # (C,): each class's a
    step: Any  # the rows in a task
    differences: Any  # scratch (workers, width)


@Kernel
def _downdate_rows(task: int, worker: int, work: _DowndateWork, out: Downdate) -> None:
    difference = work.differences[worker]
    for row in task_rows(task, work.step, len(work.class_numbers)):
        class_number = work.class_numbers[row]
        centre_row(work.rows, row, work.means[class_number], difference)
        total, logarithm, product, least = 0.0, 0.0, 1.0, 1.0
        for column in range(work.rows.width):
            form = (difference[column] * work.factors[class_number, column]) ** 2
            remainder = max(1.0 - work.coefficients[class_number] * form, LEAST_REMAINDER)
            total += form / remainder
            least = min(least, remainder)
            # A product is much quicker than a logarithm for each feature.
            product *= remainder
            if product < 1e-250:
                logarithm, product = logarithm + math.log(product), 1.0
        out.form[row], out.least_remainder[row] = total, least
        out.log_remainder[row] = logarithm + math.log(product)


def diagonal_downdate(
    block: Array,
    class_numbers: Array,
    means: Array,
    factors: Array,
    coefficients: Array,
    workers: int,
) -> Downdate:
    out = Downdate(*np.empty((3, len(block))))
    n_tasks, step = split_rows(block, workers, passes=4)
    work = _DowndateWork(
        rows=as_rows(block),
        class_numbers=class_numbers.astype(np.int64),
        means=means,
        factors=factors,
        coefficients=coefficients,
        step=step,
        differences=scratch(workers, block.shape[1]),
    )
    _downdate_rows(n_tasks, workers, work, out)
    return out


def full_downdate(forms: Array, coefficients: Array) -> Downdate:
    """For a full covariance, from each row's h and a."""
    remainders = np.maximum(1 - coefficients * forms, LEAST_REMAINDER)
    return Downdate(forms / remainders, np.log(remainders), remainders)


class DiagonalModels(NamedTuple):
    """For each of some rows, a diagonal model that differs from the full one in two ways.

    The row's own class has other means and variances, and every variance has a ridge added.
    """

    means: Any  # (d, C)
    variances: Any  # (d, C), in squared units
    inverse_units: Any  # (d,)
    own_classes: Any  # (rows,)
    own_means: Any  # (rows, d), as are the rest
    own_variances: Any
    ridges: Any
    is_used: Any


_FEATURES_BETWEEN_CHECKS = 4  # So many variances cannot take a product out of float64's range.


@Kernel
def _score_refits(
    row: int, worker: int, rows: Array, models: DiagonalModels, spare: Array, out: Array
) -> None:
    """`out` gets the forms, and then the log-determinants. Classes go across the vector lanes."""
    forms, logarithms, products = out[0, row], out[1, row], spare[worker]
    own, n_classes = models.own_classes[row], len(forms)
    for number in range(n_classes):
        forms[number], logarithms[number], products[number] = 0.0, 0.0, 1.0
    own_form = own_logarithm = 0.0
    for column in range(rows.shape[1]):
        if models.is_used[row, column]:
            cell, ridge = rows[row, column], models.ridges[row, column]
            means, variances = models.means[column], models.variances[column]
            inverse_unit = models.inverse_units[column]
            for number in range(n_classes):
                variance = variances[number] + ridge
                forms[number] += ((cell - means[number]) * inverse_unit) ** 2 / variance
                products[number] *= variance
            variance = models.own_variances[row, column] + ridge
            own_form += ((cell - models.own_means[row, column]) * inverse_unit) ** 2 / variance
            own_logarithm += math.log(variance)
        if column % _FEATURES_BETWEEN_CHECKS == 0:
            for number in range(n_classes):
                if not 1e-100 < products[number] < 1e100:
                    logarithms[number] += math.log(products[number])
                    products[number] = 1.0
    for number in range(n_classes):
        logarithms[number] += math.log(products[number])
    forms[own], logarithms[own] = own_form, own_logarithm


def refitted_scores(
    rows: Array, models: DiagonalModels, with_determinant: bool, workers: int
) -> Array:
    """(rows, C): each row's quadratic forms under its own model, plus log-determinants if asked."""
    n_classes = models.means.shape[1]
    out = np.empty((2, len(rows), n_classes))
    _score_refits(len(rows), workers, rows, models, scratch(workers, n_classes), out)
    return np.add(out[0], out[1], out=out[0]) if with_determinant else out[0]
