"""Exact searches of up to a million rows, beside an earlier commit and the approximate indexes.

python bench/large_searches.py ours [COMMIT]     our times, and those of that commit
python bench/large_searches.py peers             pynndescent and FAISS's IVF, at a recall of 0.99
python bench/large_searches.py memory            the peak on a million rows
python bench/large_searches.py picture           time against rows, for the manual

Set ONLY to some words, with | between them, to run just the rows that have any of those.
"""

import fair  # noqa: F401

# isort: split
import json
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from against_commit import checkout_of
from datasets import cells, flights, patches, real
from timing import best_seconds, markdown

import fastproto as fp

K = 15
RECALL = 0.99
_JUDGED_ROWS = 2000
_EFFORTS = K + 1, 20, 25, 30, 36, 44, 56, 80  # pynndescent's `n_neighbors`
# The targets, as ratios to commit cc89866.
GRAPHS: dict[str, tuple[Callable[[], Any], float | None]] = {
    "500,000 cells": (lambda: cells(500_000).X, 4),
    "250,000 cells at noise 0.2": (lambda: cells(250_000, noise=0.2).X, 5),
    "250,000 patches": (lambda: patches(250_000).X, 5),
    "flights": (lambda: flights().X, None),
    "MNIST": (lambda: real("mnist").X.astype("f4"), 1.3),
    "embeddings": (lambda: real("embeddings").X.astype("f4"), None),
}


def _is_chosen(name: str) -> bool:
    return any(word in name for word in os.environ.get("ONLY", "").split("|"))


def _seconds(call: Callable[[], Any]) -> float:
    """One round of a long call, and the best of three of a short one."""
    once = best_seconds(call, rounds=1)
    return once if once > 8 else min(once, best_seconds(call, rounds=2))


def _graph_seconds(rows: Any) -> float:
    fp.nearest(rows[:300], rows, K)  # So that little is left to compile.
    return _seconds(lambda: fp.nearest(None, rows, K))


def _our_rows() -> Iterator[tuple[str, float | None, float]]:
    for name, (make, target) in GRAPHS.items():
        if _is_chosen(name):
            yield f"every row's neighbours: {name}", target, _graph_seconds(make())
    X, y, queries, _ = cells(1_000_000, 1000)
    for words, groups in ("", None), (", five folds", np.arange(len(X)) % 5):
        if _is_chosen(name := f"leave-one-out for k = 1..25 on 1,000,000 rows{words}"):

            def curve(n: int = len(X), groups: Any = groups) -> Any:
                own = None if groups is None else groups[:n]
                model = fp.KNeighborsClassifier()
                return fp.leave_one_out_curve(model, X[:n], y[:n], range(1, 26), groups=own)

            curve(50_000)
            yield name, 5, _seconds(curve)
    if _is_chosen("kept"):
        index = fp.PrototypeIndex(X)
        index.prepare(k=K, batch_size=len(queries))
        singly = _seconds(lambda: [index.nearest(row[None], K) for row in queries[:200]])
        yield "kept 1,000,000 rows, 1 query", 4, singly / 200
        yield "kept 1,000,000 rows, 1,000 queries", 4, _seconds(lambda: index.nearest(queries, K))


def ours(commit: str | None = None) -> str:
    rows = list(_our_rows())
    if commit is None:
        return markdown(["workload", "seconds"], [[name, f"{own:.3g}"] for name, _, own in rows])
    command = [sys.executable, __file__, "as_json"]
    with checkout_of(commit) as folder:
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(folder)})
    table = [
        [name, f"{own:.3g} s", f"{theirs:.3g} s", f"{theirs / own:.1f}", target or ""]
        for (name, target, own), theirs in zip(rows, json.loads(output), strict=True)
    ]
    return markdown(["workload", "ours", commit, "ratio", "target"], table)


def as_json() -> str:
    return json.dumps([seconds for _, _, seconds in _our_rows()])


class _Judge:
    """Recall on a sample. A row that ties with the k-th true neighbour counts as found."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.sample = np.random.default_rng(0).permutation(len(rows))[:_JUDGED_ROWS]
        self._radii = fp.nearest(rows[self.sample], rows, K + 1).distances[:, -1:]

    def accepts(self, found: Any) -> bool:
        """`found` has at least K + 1 indices for each sampled row, of which one may be its own."""
        found = found[:, : K + 1]
        gaps = self._rows[found].astype("f8") - self._rows[self.sample, None]
        is_right = (np.linalg.norm(gaps, axis=2) <= self._radii * (1 + 1e-9)) & (found >= 0)
        return (is_right.sum(axis=1).mean() - 1) / K >= RECALL


def ivf_seconds(rows: Any, judge: _Judge) -> float:
    """The best over two list counts. The search is timed on about 10,000 rows, and scaled."""
    import faiss

    best = np.inf
    width, timed = rows.shape[1], rows[:: max(1, len(rows) // 10_000)].copy()
    for per_root in 1, 3:
        began = time.perf_counter()
        n_lists = int(per_root * len(rows) ** 0.5)
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, n_lists)
        index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 40, 1
        index.train(rows)
        index.add(rows)
        building = time.perf_counter() - began
        while not judge.accepts(index.search(rows[judge.sample], K + 1)[1]):
            if index.nprobe >= n_lists:
                break
            index.nprobe += 1 + index.nprobe // 6
        searching = best_seconds(lambda index=index: index.search(timed, K + 1), rounds=1)
        best = min(best, building + searching * len(rows) / len(timed))
    return best


def descent_seconds(
    rows: Any, judge: _Judge, efforts: list[int], give_up_after: float = np.inf
) -> float:
    """The time with the first of these numbers of neighbours that reaches the recall, or inf.

    Those that fall short are removed from `efforts`, since they would on more rows too.
    """
    from pynndescent import NNDescent

    NNDescent(rows[:5000], n_neighbors=K + 1, n_jobs=-1).neighbor_graph  # noqa: B018  It compiles.
    while efforts:
        began = time.perf_counter()
        found = NNDescent(rows, n_neighbors=efforts[0], n_jobs=-1, random_state=0).neighbor_graph
        seconds = time.perf_counter() - began
        if judge.accepts(found[0][judge.sample]):
            return seconds
        if seconds > give_up_after:
            break
        del efforts[0]
    return np.inf


def peers() -> str:
    table = []
    for name in filter(_is_chosen, GRAPHS):
        judge = _Judge(rows := GRAPHS[name][0]())
        own, ivf = _graph_seconds(rows), ivf_seconds(rows, judge)
        descent = descent_seconds(rows, judge, [*_EFFORTS], give_up_after=ivf)
        words = f"{descent:.3g} s" if descent < np.inf else "slower"
        ratio = min(ivf, descent) / own
        table.append([name, f"{own:.3g} s", f"{ivf:.3g} s", words, f"{ratio:.1f}"])
        print(table[-1], file=sys.stderr)
    return markdown(["data", "fastproto, exact", "FAISS IVF", "pynndescent", "ratio"], table)


def memory() -> str:
    rows = cells(1_000_000).X
    fp.nearest(None, rows[:100_000], K)
    tracemalloc.start()
    found = fp.nearest(None, rows, K)
    beyond = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in found)
    tracemalloc.stop()
    return f"The peak beyond inputs and result is {beyond / rows.nbytes:.2f} times the rows' size."


def picture() -> str:
    sizes = [10_000, 30_000, 100_000, 300_000, 1_000_000]
    every = cells(sizes[-1]).X
    times = []
    efforts = [*_EFFORTS]
    for rows in (every[:size] for size in sizes):
        judge = _Judge(rows)
        approximate = ivf_seconds(rows, judge), descent_seconds(rows, judge, efforts)
        times.append([_graph_seconds(rows), *approximate])
        print(len(rows), times[-1], efforts[:1], file=sys.stderr)
    return _drawn(sizes, times)


def _drawn(sizes: list[int], times: list[list[float]]) -> str:
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    labels = "fastproto, exact", "FAISS IVF, recall 0.99", "pynndescent, recall 0.99"
    for label, seconds in zip(labels, np.transpose(times), strict=True):
        ax.loglog(sizes, seconds, "o-", label=label)
    ax.set(
        xlabel="rows", ylabel="seconds", title=f"Every row's {K} neighbours, 50 clustered features"
    )
    ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(Path(__file__).parents[1] / "docs/images/large-searches.png", dpi=90)
    rows = [
        [f"{size:,}", *(f"{each:.3g}" for each in row)]
        for size, row in zip(sizes, times, strict=True)
    ]
    return markdown(["rows", *labels], rows)


if __name__ == "__main__":
    sections = {each.__name__: each for each in (ours, as_json, peers, memory, picture)}
    print(sections[sys.argv[1]](*sys.argv[2:]))
