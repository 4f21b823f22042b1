"""Learning a matrix for each class together with the prototypes, by CDW's sigmoid criterion."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastproto._dense import class_matrices as kernels
from fastproto._estimators.prototypes.codebook import Codebook, Settings, batches, move_prototypes
from fastproto._estimators.prototypes.criterion import SHRINKAGE_TO_START, Assessment, assess
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.search import Sides
from fastproto._estimators.prototypes.subspace import Subspace
from fastproto._jit import Array, Run
from fastproto._jit.run import round_up

# Every row is mapped by every matrix. Past these sizes that is too slow, and one matrix is shared.
_MOST_MATRICES = 100
_MOST_MATRIX_CELLS = 2**22
# Adam's step size is at first this / (axes * sqrt(steps)).
_MATRIX_STEP = 6.0
_MOST_WARM_UP_STEPS = 100
_LARGEST_SLOPE = 1e12  # The square of a gradient must fit float32.


def _identity(n_axes: int, rank: int) -> Array:
    """The start of each matrix, as the kernels store it. It keeps the strongest axes."""
    matrix = np.zeros((n_axes, round_up(rank, kernels.COLUMNS)), np.float32)
    matrix[:rank, :rank] = np.eye(rank)
    return matrix


class MatrixCodebook(NamedTuple):
    subspace: Subspace
    prototypes: Array  # float64 coordinates, by class
    owners: Array  # their class numbers
    matrices: Array  # One for each class, or one for all, as `_dense/class_matrices.py` has them.

    @classmethod
    def starting_from(
        cls, start: Codebook, subspace: Subspace, rank: int, workers: int
    ) -> MatrixCodebook:
        identity = _identity(len(subspace.axes), rank)
        n_classes = len(start.sigma)
        is_shared = n_classes > _MOST_MATRICES or n_classes * identity.size > _MOST_MATRIX_CELLS
        matrices = np.tile(identity, (1 if is_shared else n_classes, 1, 1))
        return cls(subspace, subspace.project(start.prototypes, workers), start.owners, matrices)

    def _matrix_numbers(self, class_numbers: Array) -> Array:
        return class_numbers if len(self.matrices) > 1 else np.zeros_like(class_numbers)

    def _matrix_starts(self, sorted_numbers: Array) -> Array:
        every = np.arange(len(self.matrices) + 1)
        return np.searchsorted(sorted_numbers, every).astype(np.int64, copy=False)

    def assess_block(
        self, rows: DistinctRows, coordinates: Array, beta: float, workers: int
    ) -> Assessment:
        numbers = self._matrix_numbers(self.owners)
        prototypes = self.prototypes.astype(np.float32)
        mapped = kernels.MappedPrototypes(
            kernels.map_by_matrix(prototypes, numbers, self.matrices, workers),
            self.owners,
            self._matrix_starts(numbers),
        )
        classes = rows.class_numbers
        found = Sides(*kernels.nearest_mapped(coordinates, classes, self.matrices, mapped, workers))
        return assess(found, classes, self.owners, beta, weights=rows.weights)

    def assess(self, rows: DistinctRows, beta: float, run: Run) -> Assessment:
        return self.assess_block(rows, self.subspace.coordinates(rows, run), beta, run.workers)

    def gradient(self, coordinates: Array, now: Assessment, workers: int) -> Array:
        """The gradient in each stored matrix M. A pair with difference e adds slope * e e' M."""
        order = np.argsort(now.pairs.class_numbers, kind="stable")
        rows, prototypes, classes = (field.take(order) for field in now.pairs)
        numbers = self._matrix_numbers(classes)
        differences = coordinates.take(rows, axis=0)
        differences -= self.prototypes.take(prototypes, axis=0).astype(np.float32)
        mapped = kernels.map_by_matrix(differences, numbers, self.matrices, workers)
        slopes = now.slopes.take(order).clip(-_LARGEST_SLOPE, _LARGEST_SLOPE)
        mapped *= slopes.astype(np.float32)[:, None]
        return kernels.sum_outer_products(
            differences, mapped, self._matrix_starts(numbers), workers
        )

    def descend(
        self, rows: DistinctRows, settings: Settings, n_passes: int, seed: int, run: Run
    ) -> tuple[MatrixCodebook, Array]:
        """As `Codebook.descend`."""
        book = self._replace(prototypes=self.prototypes.copy(), matrices=self.matrices.copy())
        start = self.matrices[0]
        state = kernels.AdamState(np.zeros_like(book.matrices), np.zeros_like(book.matrices))
        shrinkage = settings.shrinkage / len(rows)
        history = np.zeros((n_passes, 2))
        beta = settings.beta
        workers = run.workers
        for step in batches(rows, n_passes, seed, run):
            coordinates = book.subspace.coordinates(step.rows, run)
            now = book.assess_block(step.rows, coordinates, beta, workers)
            history[step.pass_number] += now.totals
            gradient = book.gradient(coordinates, now, workers)

            # Steps rise at first, while Adam's running means are still rough.
            taken = step.number + 1
            pace = step.share_left * min(1, taken / min(_MOST_WARM_UP_STEPS, step.n_steps / 10))
            rate = pace * _MATRIX_STEP / len(start) / math.sqrt(step.n_steps)
            rate *= math.sqrt(1 - kernels.SECOND_DECAY**taken) / (1 - kernels.FIRST_DECAY**taken)
            adam = kernels.AdamStep(rate, shrinkage, SHRINKAGE_TO_START)
            kernels.step_matrices(book.matrices, start, gradient, state, adam, workers)
            prototype_rate = settings.learning_rate * pace
            move_prototypes(book.prototypes, coordinates, now, beta, prototype_rate, workers)
        return book, history
