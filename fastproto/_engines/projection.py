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
from fastproto._engines.packing import pack_bytes
from fastproto._engines.partition import Partition
from fastproto._engines.scan import Queries, Scan
from fastproto._engines.screens import Design, spread_sample, underflow_slack
from fastproto._jit.memory import Array
from fastproto._kernels.collect import Finer, Job
from fastproto._kernels.exact import COSINE, Norm
from fastproto._kernels.rows import as_rows


class Unsuitable(Exception):
    """The prototypes turned out to have no codes under this basis."""


class Projection(Scan):
    def __init__(
        self,
        norm: Norm,
        basis: Basis,
        rows: Array,
        design_for: Callable[[Norm, Array, int], Design | None],
        workers: int,
    ) -> None:
        self._projector = projector = Projector(norm, basis)
        vectors, errors = projector(as_rows(rows), workers)
        self._margin = errors.max() + underflow_slack(norm, basis.scale) / basis.scale
        design = design_for(Metric(projector.width).norm, vectors, workers)
        if design is None or not np.isfinite(self._margin):
            raise Unsuitable
        design = design._replace(
            bound=design.bound._replace(scale=design.bound.scale * basis.scale)
        )
        self._partition = Partition(projector.leading(vectors), workers)
        super().__init__(design, as_rows(vectors), workers, self._partition.order)
        self.name, self._finer = "projection", Finer()
        sample = spread_sample(rows, 64)
        lossless = not norm.weighted and (sample == sample.clip(0, 255).round()).all()
        if not (lossless and self._code_bytes(norm, rows, None, workers)):
            self._code_bytes(norm, rows, Extent.of(norm, rows, workers), workers)

    def _code_bytes(self, norm: Norm, rows: Array, extent: Extent | None, workers: int) -> bool:
        """Returns whether the codes are the rows themselves."""
        self._bytes, self._finer = byte_design(norm, extent), Finer()
        if self._bytes is None:
            return False
        codes, sizes = pack_bytes(self._bytes.coding, as_rows(rows), workers, self.order)
        lossless = extent is None and not sizes.any()
        self._finer = Finer(
            self._bytes.given(sizes).bound, codes, lossless and norm.report != COSINE
        )
        return lossless

    def _priming(self, job: Job) -> tuple[int, int]:
        return 0, 1  # A projection's key bounds the distance on one side only.

    def _queries(self, job: Job, tactics: Tactics, workers: int) -> Queries:
        vectors, errors = self._projector(job.queries, workers, job.sign)
        order, homes = self._partition.grouped(
            self._projector.leading(vectors), job.sign < 0, workers
        )
        queries, finer = self._encode(as_rows(vectors), order, tactics, workers), self._finer
        if self._bytes is not None:
            codes, sizes = pack_bytes(self._bytes.coding, job.queries, workers)
            finer = finer._replace(queries=codes, sizes=sizes)
        screen = queries.screen._replace(margins=errors + self._margin, eager=True, finer=finer)
        return queries._replace(homes=homes, screen=screen)
