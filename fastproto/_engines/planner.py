"""Which engine a search uses. Engines differ in speed alone."""

from typing import Protocol

from fastproto._engines import packing
from fastproto._engines.direct import Direct, seconds_per_check
from fastproto._engines.scan import Scan, scan_seconds
from fastproto._engines.screens import float_design, scan_operation
from fastproto._engines.tuning import TUNING
from fastproto._kernels.collect import Job
from fastproto._kernels.exact import Norm
from fastproto._runtime.memory import Array

ENGINES = ("direct", "float32")
_SET_UP_SECONDS = 2e-4


class Engine(Protocol):
    def seconds_per_query(self, k: int) -> float: ...

    def search(self, job: Job, workers: int) -> None: ...


def choose(norm: Norm, count: int, queries: int, k: int, uses: int) -> str:
    """The engine for `queries` against `count` prototypes, prepared once for `uses` calls."""
    if TUNING.engine:
        return TUNING.engine
    per_row = packing.SECONDS_PER_ROW + len(norm.scale) * packing.SECONDS_PER_CELL
    scan = (_SET_UP_SECONDS + count * per_row) / uses + 2e-5
    scan += queries * scan_seconds(norm, scan_operation(norm), count, k)
    return "float32" if scan < queries * count * seconds_per_check(norm) else "direct"


def bytes_per_row(name: str, norm: Norm) -> int:
    """What the engine holds, at its peak, for each prototype."""
    return 0 if name == "direct" else 4 * len(norm.scale) + 16


def build(name: str, norm: Norm, rows: Array, workers: int) -> Engine:
    design = None if name == "direct" else float_design(norm, rows, scan_operation(norm), workers)
    return Direct(norm, len(rows)) if design is None else Scan(norm, design, rows, workers)
