"""The engine for rows with few strong directions: a scan of their projections, then byte codes of
the whole rows, then float64.

Both sides go in k-d order, and each block of queries starts among its likely neighbours. Its gates
are then tight from the start, and its queries check the same rows while those are in cache.
"""

from collections.abc import Callable

import numpy as np

from fastproto._engines.basis import Basis, Projector
from fastproto._engines.engine import Tactics
from fastproto._engines.integer import Extent, byte_design
from fastproto._engines.metric import Metric
from fastproto._engines.packing import pack
from fastproto._engines.partition import Partition
from fastproto._engines.scan import Queries, Scan
from fastproto._engines.screens import Design, underflow_slack
from fastproto._kernels.collect import Finer, Job
from fastproto._kernels.exact import COSINE, Norm
from fastproto._kernels.rows import as_rows
from fastproto._runtime.memory import Array
from fastproto._runtime.target import LANES


class Unsuitable(Exception):
    """The prototypes turned out to have no codes under this basis."""


class Projection(Scan):
    def __init__(
        self,
        norm: Norm,
        basis: Basis,
        rows: Array,
        design_for: Callable[[Norm, Array], Design | None],
        workers: int,
    ) -> None:
        self._projector = projector = Projector(norm, basis)
        vectors, errors = projector(as_rows(rows), workers)
        self._margin = errors.max() + underflow_slack(norm, basis.scale) / basis.scale
        design = design_for(Metric(projector.width).norm, vectors)
        if design is None or not np.isfinite(self._margin):
            raise Unsuitable
        design = design._replace(
            bound=design.bound._replace(scale=design.bound.scale * basis.scale)
        )
        self._partition = Partition(projector.leading(vectors), workers)
        super().__init__(design, as_rows(vectors), workers, self._partition.order)
        self.name, self._finer = "projection", Finer()
        self._bytes = byte_design(norm, Extent.of(norm, rows, workers))
        if self._bytes is not None:
            coding = self._bytes.coding
            codes, sizes = pack(coding, as_rows(rows), 1, workers, self._order, multiple=LANES)
            as_given = not (norm.weighted or coding.centre.any()) and self._bytes.bound.scale == 1
            lossless = as_given and not sizes.any() and norm.report != COSINE
            self._finer = Finer(self._bytes.given(sizes).bound, codes, lossless)

    def _queries(self, job: Job, tactics: Tactics, workers: int) -> Queries:
        vectors, errors = self._projector(job.queries, workers, job.sign)
        order, homes = self._partition.grouped(
            self._projector.leading(vectors), job.sign < 0, workers
        )
        queries, finer = self._encode(as_rows(vectors), order, tactics, workers), self._finer
        if self._bytes is not None:
            codes, sizes = pack(self._bytes.coding, job.queries, 1, workers, multiple=LANES)
            finer = finer._replace(queries=codes, sizes=sizes)
        screen = queries.screen._replace(margins=errors + self._margin, eager=True, finer=finer)
        return queries._replace(homes=homes, screen=screen)
