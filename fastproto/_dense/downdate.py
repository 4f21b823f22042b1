"""A row's quadratic form under a covariance, once the row is taken out of its class."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import ROW_WIDTHS, Rows, as_rows, centre_row
from fastproto._data.table import split_rows
from fastproto._jit import Array
from fastproto._jit.compiling import ArrayField
from fastproto._jit.ir import F64, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel, task_rows

# Keeps a quotient finite where taking out a row leaves no variance at all.
LEAST_REMAINDER = 1e-20


class Downdate(NamedTuple):
    """A row's terms, where h is its form and t = 1 - a h the variance share left without it.

    A diagonal covariance has an h and a t for each feature. docs/maths.md has the derivation.
    """

    form: Array  # the sum of h / t
    log_remainder: Array  # the sum of log t, which is the change in the log-determinant
    least_remainder: Array  # the least t


class _DowndateWork(NamedTuple):
    rows: Rows
    class_numbers: Array
    means: Array
    factors: Array  # (C, d): one over each standard deviation
    coefficients: Array  # (C,): each class's a
    step: int  # the rows in a task
    differences: Array  # scratch (workers, width)


@Kernel
def _downdate_rows(task: int, worker: int, work: _DowndateWork, out: Downdate) -> None:
    difference = work.differences[worker]
    for row in task_rows(task, work.step, len(work.class_numbers)):
        class_number = work.class_numbers[row]
        centre_row(work.rows, row, work.means[class_number], difference)
        total = 0.0
        logarithm = 0.0
        product = 1.0
        least = 1.0
        for column in range(work.rows.width):
            form = (difference[column] * work.factors[class_number, column]) ** 2
            remainder = max(1.0 - work.coefficients[class_number] * form, LEAST_REMAINDER)
            total += form / remainder
            least = min(least, remainder)
            # A product is much quicker than a logarithm for each feature.
            product *= remainder
            if product < 1e-250:
                logarithm = logarithm + math.log(product)
                product = 1.0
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
    """The `Downdate` of a full covariance, from each row's h and a."""
    remainders = np.maximum(1 - coefficients * forms, LEAST_REMAINDER)
    return Downdate(forms / remainders, np.log(remainders), remainders)


class _OverlapWork(NamedTuple):
    between_means: Array  # (m, C): the forms from each row's own mean to every mean
    own_forms: Array  # (m,)
    gains: Array  # (m,)
    offsets: Array  # (C,)


@Kernel
def _add_overlaps(task: int, worker: int, work: _OverlapWork, step: int, forms: Array) -> None:
    for row in task_rows(task, step, len(forms)):
        scores = forms[row]
        between_means = work.between_means[row]
        own = work.own_forms[row]
        gain = work.gains[row]
        offsets = work.offsets
        for column in range(len(scores)):
            # Twice the overlap u' inv(B) e of the row with this class, by the law of cosines.
            overlap = between_means[column] - scores[column] - own
            scores[column] = scores[column] + overlap * overlap * gain + offsets[column]


def add_pooled_downdate(
    forms: Array, between_means: Array, own_forms: Array, gains: Array, offsets: Array, workers: int
) -> None:
    """Turn (m, C) forms under a pooled covariance into those without each row, plus `offsets`.

    A row's gain is a / 4t, with a and t as `Downdate` has them. Its own class's column is not valid
    afterwards, since that mean moves.
    """
    n_tasks, step = split_rows(forms, workers, passes=2)
    work = _OverlapWork(between_means, own_forms, gains, offsets)
    _add_overlaps(n_tasks, workers, work, step, forms)


class DiagonalModels(NamedTuple):
    """For each of some rows, a diagonal model that differs from the full one in two ways.

    The row's own class has other means and variances, and every variance has a ridge added.
    """

    means: ArrayField  # (d, C)
    variances: ArrayField  # (d, C), in squared units
    inverse_units: ArrayField  # (d,)
    own_classes: ArrayField  # (rows,)
    own_means: ArrayField  # (rows, d), as are the rest
    own_variances: ArrayField
    ridges: ArrayField
    is_used: ArrayField


_EXPONENT_SHIFT, _EXPONENT_BIAS = 52, 1023
_MANTISSA = (1 << _EXPONENT_SHIFT) - 1
_BITS_OF_ONE = _EXPONENT_BIAS << _EXPONENT_SHIFT


@emitted()
def _score_classes(
    e: Emitter,
    cells: Pointer,
    models: DiagonalModels,
    row: Value,
    with_determinant: Value,
    scores: Pointer,
) -> None:
    """Score every class as if none were the row's own. Classes go across the lanes.

    A determinant is kept as a mantissa and a sum of exponents, so that it stays in range and takes
    only one logarithm.
    """
    for first, lanes in e.spans(scores.shape[0], ROW_WIDTHS):
        form, mantissa = (Variable(e.constant(start, F64, lanes)) for start in (0.0, 1.0))
        exponent = Variable(e.constant(0, I64, lanes))
        for column in e.loop(0, cells.shape[0]):
            with e.when(models.is_used.row(row).load(column) > 0):
                variance = models.variances.row(column).load(first, lanes)
                variance = variance + models.ridges.row(row).load(column)
                gap = models.means.row(column).load(first, lanes) - cells.load(column)
                gap = gap * models.inverse_units.load(column)
                form.value = form.value + gap * gap / variance
                bits = (mantissa.value * variance).view(I64)
                exponent.value = exponent.value + ((bits >> _EXPONENT_SHIFT) - _EXPONENT_BIAS)
                mantissa.value = (bits & _MANTISSA | _BITS_OF_ONE).view(F64)
        with e.when(with_determinant):
            logarithm = mantissa.value.overloaded("llvm.log") + exponent.value.to(F64) * math.log(2)
            form.value = form.value + logarithm
        scores.store(first, form.value)


@Kernel
def _score_refits(
    row: int, worker: int, rows: Array, models: DiagonalModels, with_determinant: bool, out: Array
) -> None:
    _score_classes(rows[row], models, row, with_determinant, out[row])
    own = 0.0
    for column in range(rows.shape[1]):
        if models.is_used[row, column]:
            variance = models.own_variances[row, column] + models.ridges[row, column]
            gap = (rows[row, column] - models.own_means[row, column]) * models.inverse_units[column]
            own += gap * gap / variance + (math.log(variance) if with_determinant else 0.0)
    out[row, models.own_classes[row]] = own


def refitted_scores(
    rows: Array, models: DiagonalModels, with_determinant: bool, workers: int
) -> Array:
    """(rows, C): each row's quadratic forms under its own model, plus log-determinants if asked."""
    out = np.empty((len(rows), models.means.shape[1]))
    _score_refits(len(rows), workers, rows, models, bool(with_determinant), out)
    return out
