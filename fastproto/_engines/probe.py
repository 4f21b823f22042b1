"""A look at a small, fixed sample of a search, from which the planner predicts the whole."""

import math

import numpy as np

from fastproto._engines.basis import Basis
from fastproto._engines.best import Best
from fastproto._engines.direct import Direct
from fastproto._engines.engine import Tactics
from fastproto._engines.integer import Extent
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._kernels.collect import Job
from fastproto._kernels.exact import PLAIN, Norm
from fastproto._kernels.rows import as_rows

ROWS, QUERIES, _DEPTH = 1024, 12, 12
# The count of rows within a radius grows faster near the true neighbours than a sample shows.
_STEEPER = 1.4


class Probe:
    """Models the count of prototypes within a radius as a power of that radius.

    `radii` estimates each sampled query's k-th distance among `count` prototypes.
    """

    def __init__(
        self, norm: Norm, rows: Array, queries: Array, count: int, k: int, sign: float, workers: int
    ) -> None:
        self._norm, self._rows, self._queries = norm, rows, queries
        self._count, self._k, self._sign = count, k, sign
        self.extent = Extent.of(norm, rows, 1)
        reach = Extent.of(norm, queries, 1, self.extent.centre).radius
        self.room = min(4.0, max(1.0, reach / self.extent.radius)) if self.extent.radius else 1.0
        best = Best.vacant(len(queries), min(len(rows), _DEPTH + 1), sign)
        sides = as_rows(queries), as_rows(rows), np.arange(len(rows)), np.full(len(queries), -1)
        job = Job(norm._replace(report=PLAIN), *sides, sign, best.scores[None], best.indices[None])
        Direct().search(job, Tactics("direct", len(rows) * 5e-8), Run(workers))
        found = best.finish()[0][:, 1:]  # The first may be the query itself.
        self._edges = found[:, -1]
        with np.errstate(divide="ignore", invalid="ignore"):
            gaps = np.abs(np.log(found[:, :-1] / found[:, -1:]))
            self.dimension = float(1 / np.mean(np.nan_to_num(gaps, nan=3.0).clip(1e-3, 3)))
        depth = k * len(rows) / (count * _DEPTH)
        self.radii = self._edges * depth ** (sign / max(1.0, _STEEPER * self.dimension))

    def crowding(self, slack: float) -> float:
        """The prototypes within `slack` of the top k, as a multiple of k."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ratios = (1 + slack / self.radii) ** (_STEEPER * self.dimension) if slack else 1.0
        return float(np.mean(np.minimum(ratios, self._count / self._k)))

    def crowding_by_rank(self, basis: Basis, ranks: list[int]) -> list[tuple[float, float]]:
        """For each rank of projection, the same, and the share of the variance in the tail."""
        with np.errstate(over="ignore", invalid="ignore"):
            both = np.concatenate([self._queries, self._rows]) - basis.centre
            both *= self._norm.scale * basis.scale
            vectors, squares = both @ basis.directions.T, np.einsum("ij,ij->i", both, both)
            results, split = [], len(self._queries)
            for rank in ranks:
                heads = vectors[:, :rank]
                tails = np.sqrt(np.maximum(0, squares - np.einsum("ij,ij->i", heads, heads)))
                products = heads[:split] @ heads[split:].T + self._sign * np.outer(
                    tails[:split], tails[split:]
                )
                bounds = (
                    np.sqrt(np.abs(squares[:split, None] + squares[split:] - 2 * products))
                    / basis.scale
                )
                shallow, deep = (
                    np.mean(~(self._sign * (bounds - radii[:, None]) > 0))
                    for radii in (self._edges, self.radii)
                )
                # One row in a sampled query's own sample may be that query.
                deep = max(
                    0.0,
                    deep - 1 / len(self._rows) * (bounds.min(axis=1) < 0.02 * self._edges).mean(),
                )
                crowding = max(
                    1.0, deep * self._count / self._k, shallow * len(self._rows) / _DEPTH
                )
                results.append((crowding, float(np.sum(tails**2) / (np.sum(squares) or math.inf))))
        return results
