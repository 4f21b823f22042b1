"""Awkward inputs beside their plain forms. Each should take at most twice as long.

python bench/cliffs.py [GROUP ...]    such as `ties`. By default, all
"""

import gc
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from timing import in_turns, markdown

import fastproto as fp

Call = Callable[[], Any]
Pair = tuple[str, Call, Call]  # A name, the awkward call and the plain one.
K = 15


def _normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape)


def _self_search(rows: Any, k: int = K, **options: Any) -> Call:
    return lambda: fp.nearest(None, rows, k, **options)


def _changed(rows: Any, where: Any, value: Any) -> Any:
    rows = rows.copy()
    rows[where] = value
    return rows


def distant_rows() -> Iterator[Pair]:
    for n, d, k in (50_000, 3, 1), (50_000, 3, K), (20_000, 32, K):
        rows = _normal(n, d)
        cases = {
            "one cell of 1e30": _changed(rows, (7, 1), 1e30),
            "one cell of 9.97e36": _changed(rows, (7, 1), 9.97e36),
            "one cell of -9999": _changed(rows, (7, 1), -9999),
            "a fill value in a tenth of the rows": _changed(rows, np.s_[::10, 1], 9.97e36),
        }
        for name, awkward in cases.items():
            yield f"{n:,} x {d}, k = {k}, {name}", _self_search(awkward, k), _self_search(rows, k)
        rows = rows[:20_000]
        moved = _changed(rows, np.s_[::2], rows[::2] + 1e6)
        name = f"20,000 x {d}, k = {k}, half moved by 1e6"
        yield name, _self_search(moved, k), _self_search(rows, k)


def far_queries() -> Iterator[Pair]:
    for d in 3, 16, 128:
        rows, queries = _normal(50_000, d), _normal(2000, d, seed=1)
        yield (
            f"50,000 x 2,000 x {d}, queries 10,000 times further out",
            lambda rows=rows, far=1e4 * queries: fp.nearest(far, rows, K),
            lambda rows=rows, near=queries: fp.nearest(near, rows, K),
        )


def ties() -> Iterator[Pair]:
    rows = _normal(16, 8)[np.random.default_rng(0).integers(0, 16, 30_000)]
    y, folds = np.arange(30_000) % 3, np.arange(30_000) % 5
    model = fp.KNeighborsClassifier(K)
    yield (
        "30,000 rows, 16 distinct, leave-one-out with five folds",
        lambda: fp.leave_one_out(model, rows, y, folds),
        lambda: fp.leave_one_out(model, rows, y),
    )

    def self_search(removed: list[int]) -> Any:
        index = fp.PrototypeIndex(rows)
        index.remove(removed)
        return index.nearest(None, K)

    yield "the same rows, after one removal", lambda: self_search([0]), lambda: self_search([])
    plain = _normal(20_000, 32)
    yield (
        "20,000 x 32, cosine, half the rows zero",
        _self_search(_changed(plain, np.s_[::2], 0), metric="cosine"),
        _self_search(plain, metric="cosine"),
    )


def growing() -> Iterator[Pair]:
    rows = _normal(1_000_000, 16)
    rows[:, 0] = 1.7e9 + np.arange(len(rows)) // 10_000 * 86_400 + 3600 * np.abs(rows[:, 0])
    fed, whole = fp.PrototypeIndex(rows[:10_000]), fp.PrototypeIndex(rows)
    for batch in np.split(rows, 100)[1:]:
        fed.add(batch)
    queries = rows[::1000] + 0.1
    yield (
        "an index fed 100 daily batches with a timestamp, 1,000 queries",
        lambda: fed.nearest(queries, K),
        lambda: whole.nearest(queries, K),
    )

    def online(n: int, d: int, batch: int) -> Pair:
        X, y = _normal(n + 300 * batch, d), np.arange(n + 300 * batch) % 10
        spans = [slice(start, start + batch) for start in range(n, len(X), batch)]

        def by_model() -> None:
            model = fp.KNeighborsClassifier(5).fit(X[:n], y[:n])
            for span in spans:
                model.predict(X[span])
                model.partial_fit(X[span], y[span])

        def by_index() -> None:
            index = fp.PrototypeIndex(X[:n], y[:n])
            for span in spans:
                index.nearest(X[span], 5)
                index.add(X[span], y[span])

        name = f"kNN on {n:,} x {d}: predict and partial_fit {batch} rows, 300 times"
        return name, by_model, by_index

    yield from (online(1000, 32, 1), online(50_000, 64, 50), online(200_000, 128, 1))

    def add_singly(labels: list[Any]) -> None:
        index = fp.PrototypeIndex(rows[:1], labels[:1])
        for at in range(1, len(labels)):
            index.add(rows[at : at + 1], labels[at : at + 1])

    for count in 2000, 8000:
        numbers = list(range(count))
        names = [f"item {number}" for number in numbers]
        name = f"{count:,} single adds with distinct text labels"
        yield name, lambda names=names: add_singly(names), lambda each=numbers: add_singly(each)


def one_row() -> Iterator[Pair]:
    for dtype in "float32", "float64":
        X = _normal(16_000, 384).astype(dtype)
        yield (
            f"pairwise_distances from one row to 16,000 x 384 {dtype}",
            lambda X=X: fp.pairwise_distances(X[:1], X),
            lambda X=X: fp.nearest(X, X[:1]),
        )


def kept_halves() -> str:
    rows = _normal(100_000, 384).astype(np.float16)
    tracemalloc.start()
    index = fp.PrototypeIndex(rows, metric="cosine")
    for count in (1, 1000) * 5:
        index.nearest(rows[:count], K)
    gc.collect()
    ratio = tracemalloc.get_traced_memory()[0] / rows.nbytes
    tracemalloc.stop()
    return f"A kept float16 index holds {ratio:.1f} times its rows' bytes under the cosine."


def main(words: list[str]) -> None:
    table = []
    for group in distant_rows, far_queries, ties, growing, one_row:
        if words and group.__name__ not in words:
            continue
        for name, awkward, plain in group():
            awkward(), plain()
            slow, quick = in_turns(awkward, plain, turns=2)
            table.append([name, f"{float(f'{1000 * quick:.3g}'):g} ms", f"{slow / quick:.1f}"])
    print(markdown(["input", "plain form", "times as long"], table))
    if not words or "kept_halves" in words:
        print(f"\n{kept_halves()}")


if __name__ == "__main__":
    main(sys.argv[1:])
