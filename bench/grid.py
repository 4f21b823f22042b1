"""Every shape against the fastest peer, on blobs and on each other kind of data.

`python bench/grid.py` prints each cell and a summary, and draws bench/grid.png. Name some
kinds of data to print only those.
"""

import itertools
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fair
import matplotlib.pyplot as plt
import numpy as np
from datasets import KINDS, REAL, Data, Unavailable, of_kind, real
from peers import PEERS, DoesNotApply
from timing import IDLE_SECONDS, best_seconds, in_turns, markdown, peer_seconds

import fastproto as fp

QUERIES, PROTOTYPES = (1, 30, 1_000, 100_000), (10, 1_000, 30_000, 1_000_000)
FEATURES, KS = (2, 8, 32, 128, 1_536), (1, 10, 1_000)
_TABLE_FEATURES = 16
_ROUND_BUDGET_SECONDS = 0.2


class Shape(NamedTuple):
    n: int
    m: int
    d: int
    k: int


class Cell(NamedTuple):
    kind: str
    shape: Shape
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def is_behind(self) -> bool:
        """By more than timings of one call differ."""
        return self.ours > 1.1 * self.theirs + 5e-6


def shapes(kind: str) -> Iterator[Shape]:
    """Only blobs come in every width. A real set's largest cells have the rows that it has."""
    widths, most_rows, most_work = FEATURES, PROTOTYPES[-1], 6e10
    if kind != "blobs":
        most_rows, width = real(kind).X.shape if kind in REAL else (PROTOTYPES[-2], _TABLE_FEATURES)
        widths, most_work = (width,), 3e10
    sizes = sorted({min(n, most_rows) for n in PROTOTYPES})
    for d, n, m, k in itertools.product(widths, sizes, QUERIES, KS):
        work = n * m * (d + 8) / (1000 if d == 2 else 1)
        if k <= n and max(m, n) * d <= 1.6e8 and m * k <= 1e6 and work <= most_work:
            yield Shape(n, m, d, k)


def fastest_peer(data: Data, k: int) -> tuple[str, float]:
    seconds: dict[str, float] = {}
    for name, call in PEERS["search"].items():
        with suppress(DoesNotApply, Unavailable):
            seconds[name] = peer_seconds(
                partial(call, data, k, 2),
                to_beat=2 * min(seconds.values(), default=np.inf),
                budget=_ROUND_BUDGET_SECONDS,
                long_seconds=0.1,
            )
    return min(seconds.items(), key=lambda item: item[1])


def measure(kind: str, shape: Shape) -> Cell:
    data = of_kind(kind, shape.n, shape.m, shape.d)
    search = partial(fp.nearest, data.queries, data.X, shape.k)
    time.sleep(IDLE_SECONDS)
    with fp.record_plans() as plans:
        search()
    ours = best_seconds(search, budget=_ROUND_BUDGET_SECONDS)
    peer, theirs = fastest_peer(data, shape.k)
    if max(ours, theirs) < _ROUND_BUDGET_SECONDS:  # A shared machine's speed drifts.
        again = in_turns(search, partial(PEERS["search"][peer], data, shape.k, 2), turns=1)
        ours, theirs = min(ours, again[0]), min(theirs, again[1])
    cell = Cell(kind, shape, ours, theirs)
    times = f"{plans[0].engine} {1e3 * cell.ours:.3f} ms, {peer} {1e3 * theirs:.3f} ms"
    print(f"{kind} {shape}: {times}: {cell.ratio:.2f}{' behind' * cell.is_behind}", flush=True)
    return cell


def _summary(name: str, cells: list[Cell]) -> list[Any]:
    ratios = [cell.ratio for cell in cells]
    mean, behind = np.exp(np.mean(np.log(ratios))), sum(cell.is_behind for cell in cells)
    return [name, len(cells), f"{mean:.2f}", f"{min(ratios):.2f}", behind]


def draw(cells: list[Cell]) -> None:
    """A row for each kind and width of data, and a column for each shape."""

    def column_of(cell: Cell) -> tuple[int, int, int]:
        n = min(PROTOTYPES, key=lambda size: (size < cell.shape.n, abs(size - cell.shape.n)))
        return n, cell.shape.m, cell.shape.k

    rows = list(dict.fromkeys((cell.kind, cell.shape.d) for cell in cells))
    columns = sorted(set(map(column_of, cells)))
    ratios = np.full((len(rows), len(columns)), np.nan)
    figure, ax = plt.subplots(figsize=(15, 6.5), layout="constrained")
    for cell in cells:
        row, column = rows.index((cell.kind, cell.shape.d)), columns.index(column_of(cell))
        ratios[row, column] = cell.ratio
        colour = "white" if abs(np.log2(cell.ratio)) > 2 else "black"
        ax.text(
            column,
            row,
            f"{cell.ratio:.{cell.ratio < 10:d}f}",
            ha="center",
            va="center",
            c=colour,
            size=8,
        )
    ax.imshow(np.log2(ratios), cmap="RdBu", vmin=-3, vmax=3, aspect="auto")
    ax.set_yticks(range(len(rows)), [f"{kind} x {d:,}" for kind, d in rows])
    labels = [f"{n:,} x {m:,}, k = {k:,}" for n, m, k in columns]
    ax.set_xticks(range(len(columns)), labels, rotation=60, ha="right", size=8)
    ax.set(title="The fastest peer's time over ours", xlabel="prototypes (at most) x queries")
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=80)


def main(kinds: list[str]) -> None:
    by_kind = {}
    for kind in kinds or KINDS:
        try:
            by_kind[kind] = [measure(kind, shape) for shape in shapes(kind)]
        except Unavailable as reason:
            print(f"Skipping {kind}: {reason}")
    cells = [cell for each in by_kind.values() for cell in each]
    rows = (_summary(name, each) for name, each in (by_kind | {"all": cells}).items())
    print(markdown(["data", "cells", "geometric mean", "worst", "cells behind"], rows))
    print(*fair.blas_kernels(), sep="\n")
    if not kinds:
        draw(cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
