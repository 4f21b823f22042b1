"""The two ways in which NCA learns its matrix: L-BFGS on all the rows, and Adam on mini-batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from fastproto._data.table import Table
from fastproto._dense.soft_neighbors import objective_and_gradient
from fastproto._dense.tiles import LinearMap
from fastproto._jit import Array, Run
from fastproto._jit.numpy_state import one_blas_thread
from fastproto._metrics.catalogue import fit_metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.dataset import Dataset, find_top_k

# The first two were chosen on held-out training rows of MNIST, USPS and Letter.
_FIRST_SQUARED_GAP = 3.0  # Between a typical row and its nearest in a batch, at the start.
_STEP = 1.0
_BETA_1, _BETA_2 = 0.9, 0.999  # Adam's usual decay rates.
_PATIENCE = 5  # The passes with no gain after which training stops.


class Schedule(NamedTuple):
    max_iter: int
    tol: float
    on_objective: Callable[[float], None]  # Called with each value that is found.
    on_iteration: Callable[[Array], None]  # Called with the flat matrix.


class _Objective:
    """On some rows, as a function of the matrix."""

    def __init__(self, rows: Array, class_numbers: Array) -> None:
        self._rows = rows - rows.mean(axis=0, dtype=np.float64)
        self._class_numbers = class_numbers
        self._transposed = LinearMap(self._rows.T, np.zeros(len(rows)))

    def __call__(self, matrix: Array, run: Run) -> tuple[float, Array]:
        mapped = LinearMap(matrix, np.zeros(matrix.shape[1]))(self._rows, run.workers)
        value, by_row = objective_and_gradient(mapped, self._class_numbers, run)
        return value, self._transposed(np.ascontiguousarray(by_row.T), run.workers)


def by_lbfgs(
    table: Table, class_numbers: Array, start: Array, schedule: Schedule, run: Run
) -> tuple[Array, str | None]:
    """The matrix, by scikit-learn's steps, and SciPy's message if it did not converge."""
    # Near rows then tend to be adjacent, and the kernels skip whole vectors of distant ones.
    order = np.argsort(class_numbers, kind="stable")
    objective = _Objective(table.block(order, run), class_numbers[order])
    quiet = run.without_progress()
    blas_limit = contextlib.ExitStack()

    @contextlib.contextmanager
    def blas_limit_lifted() -> Iterator[None]:
        """Lift the limit on BLAS's threads, and set it again before returning to SciPy.

        Only L-BFGS's own arithmetic needs it. The user's callback and threads should not have it.
        """
        blas_limit.close()
        yield
        blas_limit.enter_context(one_blas_thread())

    @blas_limit_lifted()
    def loss(flat: Array) -> tuple[float, Array]:
        value, gradient = objective(flat.reshape(start.shape), quiet)
        schedule.on_objective(value)
        return -value, -gradient.ravel()

    @blas_limit_lifted()
    def after_step(flat: Array) -> None:
        run.advance(1 / schedule.max_iter)
        schedule.on_iteration(flat)

    with blas_limit:
        found = minimize(
            loss,
            start.ravel(),
            method="L-BFGS-B",
            jac=True,
            tol=schedule.tol,
            callback=after_step,
            options={"maxiter": schedule.max_iter},
        )
    return found.x.reshape(start.shape), None if found.success else str(found.message)


def softened(matrix: Array, rows: Array, run: Run) -> Array:
    """The matrix on a scale at which each of these rows has a few likely neighbours.

    On a much larger scale only the nearest has any chance, and the gradient vanishes.
    """
    mapped = np.unique(LinearMap(matrix, rows[0])(rows, run.workers), axis=0)
    if len(mapped) < 2:
        return matrix
    table = Table(mapped, "X")
    dataset = Dataset(table, fit_metric("euclidean", {}, table, run))
    gaps, _ = find_top_k(dataset, None, 1, NEAREST, run.without_progress())
    return matrix * (_FIRST_SQUARED_GAP**0.5 / np.median(gaps))


def by_batches(
    table: Table,
    class_numbers: Array,
    start: Array,
    schedule: Schedule,
    batch_size: int,
    random: Any,
    run: Run,
) -> Array:
    """Each row's neighbours are the others in its batch. An iteration is one pass over the rows."""
    n_batches = max(1, len(table) // batch_size)
    n_steps = n_batches * schedule.max_iter
    matrix = start.copy()
    # A step is in units of the matrix's own entries, so that the data's unit does not matter.
    size = _STEP * np.sqrt(np.mean(np.square(start))) / np.sqrt(n_steps)
    mean = np.zeros(matrix.shape)
    square = 0.0
    quiet = run.without_progress()
    values = []
    for iteration in run.steps(schedule.max_iter):
        batches = np.array_split(random.permutation(len(table)), n_batches)
        values.append(0.0)
        for at in run.steps(n_batches):
            rows = np.sort(batches[at])
            value, gradient = _Objective(table.block(rows, run), class_numbers[rows])(matrix, quiet)
            values[-1] += value
            step = iteration * n_batches + at + 1
            mean += (1 - _BETA_1) * (gradient - mean)
            square += (1 - _BETA_2) * (np.square(gradient).mean() - square)
            # Unlike Adam's, this is one for all entries, so a rare feature takes no large steps.
            spread = np.sqrt(square / (1 - _BETA_2**step))
            if spread > 0:
                matrix += size * (1 - (step - 1) / n_steps) * mean / (1 - _BETA_1**step) / spread
        schedule.on_objective(values[-1])
        schedule.on_iteration(matrix.ravel().copy())
        earlier = max(values[:-_PATIENCE], default=-np.inf)
        if max(values[-_PATIENCE:]) <= earlier * (1 + schedule.tol):
            break
    return matrix
