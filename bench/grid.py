"""The planner over a grid of shapes, against every forced engine and the fastest peer.

`python bench/grid.py` prints each cell and then a summary; `--no-peers` and
`--no-forced` each leave out one of the two comparisons.
`--dimensions` instead draws speed against the number of features into docs/images/.
"""

import itertools
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fair
import numpy as np
from datasets import Data, Unavailable, blobs
from peers import PEERS, DoesNotApply
from timing import best_seconds, markdown, peer_seconds

import fastproto as fp
from fastproto._jit.target import TARGET

QUERIES, PROTOTYPES = (1, 30, 1_000, 100_000), (10, 1_000, 30_000, 1_000_000)
FEATURES, KS = (2, 8, 32, 128, 1_536), (1, 10, 1_000)
timed = partial(best_seconds, budget=0.3)


def cells() -> Iterator[tuple[int, int, int, int]]:
    for n, d, m, k in itertools.product(PROTOTYPES, FEATURES, QUERIES, KS):
        work = n * m * (d + 8) / (1000 if d == 2 else 1)
        if k <= n and max(m, n) * d <= 1.6e8 and m * k <= 1e6 and work <= 6e10:
            yield n, d, m, k


def with_engine(engine: str | None, data: Data, k: int) -> tuple[str, float]:
    with fp.use_engine(engine):
        with fp.record_plans() as plans:
            fp.nearest(data.queries, data.X, k)
        return plans[0].engine, timed(lambda: fp.nearest(data.queries, data.X, k))


def contenders(n: int, d: int, m: int) -> list[str]:
    """The engines that would not take many seconds."""
    terms = n * m * (d + 8)
    limits = {
        "direct": 1e9,
        "int8": 1e11 * TARGET.has_int8_dots,
        "tree": np.inf if d <= 8 else 3e9,
        "projection": 1e11 * (d > 32),
    }
    return [engine for engine in fp.ENGINES if terms <= limits.get(engine, 1e11)]


def fastest_peer(data: Data, k: int) -> tuple[str, float]:
    seconds = {}
    for name, call in PEERS["search"].items():
        with suppress(DoesNotApply, Unavailable):
            to_beat = min(seconds.values(), default=np.inf)
            seconds[name] = peer_seconds(partial(call, data, k, 2), to_beat=to_beat, budget=0.3)
    time.sleep(0.15)  # Their idle threads spin for a while.
    return min(seconds.items(), key=lambda item: item[1])


def _summary(name: str, ratios: list[float], is_bad: Any, limit: str, worst: Any) -> list[str]:
    mean = np.exp(np.mean(np.log(ratios)))
    return [name, f"{mean:.2f}", f"{worst(ratios):.2f}", f"{sum(map(is_bad, ratios))} {limit}"]


def grid(with_forced: bool, with_peers: bool) -> None:
    regrets, leads, rows = [], [], []
    for n, d, m, k in cells():
        data = blobs(n, m, d)
        chosen, ours = with_engine(None, data, k)
        line = f"n={n} d={d} m={m} k={k}: {chosen} {ours * 1e3:.2f} ms"
        if with_forced:
            forced = {engine: with_engine(engine, data, k)[1] for engine in contenders(n, d, m)}
            best = min(forced, key=forced.__getitem__)
            regrets.append(ours / forced[best])
            line += f", {regrets[-1]:.2f} of {best}"
        if with_peers:
            peer, theirs = fastest_peer(data, k)
            leads.append(theirs / ours)
            line += f"; {leads[-1]:.2f} times as fast as {peer}"
        print(line, flush=True)
    if with_forced:
        name = "our time over the best forced engine's"
        rows.append(_summary(name, regrets, lambda ratio: ratio > 1.3, "above 1.3", max))
    if with_peers:
        name = "the fastest peer's time over ours"
        rows.append(_summary(name, leads, lambda ratio: ratio < 1, "below 1", min))
    print(markdown([f"{len(list(cells()))} cells", "geometric mean", "worst", "cells"], rows))
    print(*fair.blas_kernels(), sep="\n")


def dimensions() -> None:
    import matplotlib.pyplot as plt

    widths, rates = [2, 4, 8, 16, 32, 64, 128, 256], []
    for d in widths:
        data = blobs(100_000, 3_000, d)
        ours = [with_engine(engine, data, 10)[1] for engine in (None, "float32")]
        rates.append([3_000 / seconds for seconds in (*ours, fastest_peer(data, 10)[1])])
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    ax.loglog(
        widths, rates, marker="o", label=["fastproto", "its float32 scan alone", "the fastest peer"]
    )
    ax.set(
        xlabel="features",
        ylabel="queries a second",
        title="100,000 prototypes, 3,000 queries, k = 10, preparation included",
    )
    ax.set_xticks(widths, map(str, widths))
    ax.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "dimensions.png", dpi=90)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "--dimensions" in sys.argv:
        dimensions()
    else:
        grid("--no-forced" not in sys.argv, "--no-peers" not in sys.argv)
