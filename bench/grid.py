"""The planner over a grid of shapes, against every forced engine and the fastest peer.

`python bench/grid.py` prints each cell and then a summary; `--no-peers` is much quicker.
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

import numpy as np
from datasets import Data, Unavailable, blobs
from fastproto._kernels import dots
from peers import PEERS, DoesNotApply
from timing import best_seconds, markdown

import fastproto as fp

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
        "int8": 1e11 * dots.HAS_BYTE_DOTS,
        "tree": np.inf if d <= 8 else 3e9,
        "projection": 1e11 * (d > 32),
    }
    return [engine for engine in fp.ENGINES if terms <= limits.get(engine, 1e11)]


def fastest_peer(data: Data, k: int) -> tuple[str, float]:
    seconds = {}
    for name, call in PEERS["search"].items():
        with suppress(DoesNotApply, Unavailable):
            seconds[name] = timed(partial(call, data, k, 2))
    time.sleep(0.15)  # Their idle threads spin for a while.
    return min(seconds.items(), key=lambda item: item[1])


def grid(with_peers: bool) -> None:
    regrets, leads = [], []
    for n, d, m, k in cells():
        data = blobs(n, m, d)
        with_engine(None, data, k)
        forced = {engine: with_engine(engine, data, k)[1] for engine in contenders(n, d, m)}
        (chosen, ours), best = with_engine(None, data, k), min(forced, key=forced.__getitem__)
        regrets.append(ours / forced[best])
        line = f"n={n} d={d} m={m} k={k}: {chosen} {ours * 1e3:.2f} ms, {regrets[-1]:.2f} of {best}"
        if with_peers:
            peer, theirs = fastest_peer(data, k)
            leads.append(theirs / ours)
            line += f"; {leads[-1]:.2f} times as fast as {peer}"
        print(line, flush=True)
    rows = [
        [
            "our time over the best forced engine's",
            f"{np.median(regrets):.2f}",
            f"{max(regrets):.2f}",
            f"{np.sum(np.array(regrets) > 1.3)} above 1.3",
        ]
    ]
    if with_peers:
        rows.append(
            [
                "the fastest peer's time over ours",
                f"{np.median(leads):.2f}",
                f"{min(leads):.2f}",
                f"{np.sum(np.array(leads) < 1)} below 1",
            ]
        )
    print(markdown([f"{len(regrets)} cells", "median", "worst", "cells"], rows))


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
        grid(with_peers="--no-peers" not in sys.argv)
