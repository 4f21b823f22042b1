"""Growth with the input, memory, and other measures that are not a race with a peer.

`python bench/scaling.py` runs every section; name some to run only those.
"""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import fair  # noqa: F401
import numpy as np
from datasets import Data, available, blobs, scattered, uniform
from live_index import kept_rows
from numba.core import event
from timing import best_seconds, markdown

import fastproto as fp
from fastproto._jit.parallel import Kernel

Rows = Iterator[tuple[str, str]]


def seconds(data: Data, engine: str | None = None, **options: Any) -> float:
    with fp.use_engine(engine):
        fp.nearest(data.queries[:3000], data.X, 10)
        return best_seconds(partial(fp.nearest, data.queries, data.X, 10, **options), rounds=3)


def large_searches() -> dict[str, Data]:
    generated = {
        "blobs at 128": blobs(100_000, 5_000, 128),
        "uniform at 8": uniform(10**6, 10**5, 8),
    }
    return generated | available("mnist")


def _serial_seconds(call: Callable[[], Any]) -> float:
    """The time that a call spends outside the launches that several threads share."""
    launch, shared = Kernel.__call__, [0.0]

    def timed(kernel: Kernel, n_tasks: int, workers: int, *arguments: Any) -> None:
        start = time.perf_counter()
        launch(kernel, n_tasks, workers, *arguments)
        shared[0] += (time.perf_counter() - start) * (min(n_tasks, workers) > 1)

    with mock.patch.object(Kernel, "__call__", timed):
        return best_seconds(call, rounds=1) - shared[0]


def serial_share() -> Rows:
    """With a share s, no number of cores makes a call more than 1 / s times as quick as one."""
    million, searches = blobs(1_000_000, 0, 64, "f8"), large_searches()
    searches["uniform at 3"] = uniform(10**6, 10**5, 3)
    calls = {name: partial(fp.nearest, d.queries, d.X, 10) for name, d in searches.items()}
    for kind in (fp.MEDClassifier, fp.MICDClassifier):
        calls[f"{kind.__name__}, fit and predict"] = lambda n_jobs, kind=kind: (
            kind(n_jobs=n_jobs).fit(million.X, million.y).predict(million.X)
        )
    for name, data in available("letter").items():
        calls[f"CDW on {name}"] = lambda n_jobs, data=data: fp.CDWClassifier(
            max_iter=8, n_jobs=n_jobs
        ).fit(data.X, data.y)
    for name, call in calls.items():
        serial = min(_serial_seconds(partial(call, n_jobs=None)) for _ in range(4))
        alone = best_seconds(partial(call, n_jobs=1), rounds=2)
        yield f"time outside parallel kernels, {name}", f"{serial / alone:.1%} of one thread's"


def growth() -> Rows:
    base = seconds(blobs(100_000, 2_000, 128))
    yield (
        "ten times the prototypes",
        f"{seconds(blobs(1_000_000, 2_000, 128)) / base:.1f} times the time",
    )
    yield (
        "ten times the queries",
        f"{seconds(blobs(100_000, 20_000, 128)) / base:.1f} times the time",
    )


def peak_megabytes() -> dict[str, float]:
    cases, peaks = large_searches() | {"3,000,000 x 2,000 x 128": blobs(3_000_000, 2_000, 128)}, {}
    for name, data in cases.items():
        fp.nearest(data.queries, data.X, 10)
        tracemalloc.start()
        result = sum(part.nbytes for part in fp.nearest(data.queries, data.X, 10))
        peaks[name] = (tracemalloc.get_traced_memory()[1] - result) / 1e6
        tracemalloc.stop()
    return peaks


def memory() -> Rows:
    for name, peak in peak_megabytes().items():
        yield f"peak memory beyond inputs and result, {name}", f"{peak:.0f} MB"


def sparse_growth() -> Rows:
    for name, like_text in ("like text", True), ("with no common columns", False):
        times, peaks = [], []
        for count in (100_000, 1_000_000):
            data = scattered(count, 5_000, 100_000, 40, like_text=like_text)
            times.append(seconds(data, metric="cosine"))
            tracemalloc.start()
            fp.nearest(data.queries, data.X, 10, metric="cosine")
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        yield (
            f"ten times the sparse rows, {name}",
            f"{times[1] / times[0]:.1f} times the time, {peaks[1] / peaks[0]:.1f} times the memory",
        )


def hardware() -> Rows:
    square = np.ones((4000, 4000), np.float32)
    limit = 4000**3 / best_seconds(lambda: square @ square, rounds=6)
    yield "float32 matrix product (BLAS)", f"{2 * limit / 1e9:.0f} GFLOP/s"
    time.sleep(0.3)
    for engine in ("float32", None):
        for name, data in (
            {"blobs at 128": blobs(100_000, 5_000, 128)} | available("mnist")
        ).items():
            rate = data.X.size * len(data.queries) / seconds(data, engine)
            yield f"{engine or 'planned'} search, {name}", f"{rate / limit:.0%} of that rate"


def hard_data() -> Rows:
    (X, _, queries, _), random = blobs(50_000, 2_000, 64), np.random.default_rng(1)
    outliers, units = X.copy(), 10.0 ** random.integers(-4, 4, 64).astype("f4")
    outliers[::9973] *= 1e5
    cases = {
        "outliers": (outliers, queries),
        "heavy tails": (random.standard_cauchy(X.shape), random.standard_cauchy(queries.shape)),
        "mixed units": (X * units, queries * units),
        "queries far outside": (X, queries * 1e3),
        "masses of ties": (X[np.arange(len(X)) % 50], queries),
        "sorted far to near": (X * np.geomspace(100, 1, len(X), dtype="f4")[:, None], queries),
    }
    for name, (prototypes, asked) in cases.items():
        data = Data(prototypes, None, asked)
        yield f"planned over plain scan, {name}", f"{seconds(data) / seconds(data, 'float32'):.2f}"


def maps() -> Rows:
    block, times = blobs(2**16, 500, 128), []
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "rows"), "wb") as file:
            for shift in range(70):
                np.roll(block.X, shift, axis=1).tofile(file)
        rows = np.memmap(path, "f4", "r").reshape(-1, 128)
        times = [seconds(block._replace(X=part)) for part in (rows[: len(rows) // 10], rows)]
    yield "500 queries against maps of 0.23 and 2.3 GB", f"{times[0]:.2f} s and {times[1]:.2f} s"


def _wait_after_ctrl_c(call: Callable[[], Any]) -> float:
    delays = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in (0.1, 0.7, 1.3, 2.1):
        timer = threading.Timer(wait, os.kill, (os.getpid(), signal.SIGINT))
        start = time.perf_counter()
        try:
            timer.start()
            call()
            timer.cancel()
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - start - wait)
    assert delays, "The call ended before any signal came."
    return max(delays)


def interrupts() -> Rows:
    data, random = blobs(500_000, 200_000, 128), np.random.default_rng(0)
    corners, centres = random.choice([-1.0, 1.0], (200_000, 30)), np.zeros((50_000, 30))
    fp.warm_up(["jaccard"], sparse=True)
    text = scattered(200_000, 200_000, 100_000, 40, like_text=True)
    cases = {
        "blobs": partial(fp.nearest, data.queries, data.X, 10),
        "masses of ties": partial(fp.nearest, centres, corners, 5, metric="manhattan"),
        "masses of tied bits": partial(fp.nearest, centres, corners > 0, 5, metric="jaccard"),
        "sparse rows": partial(fp.nearest, text.queries, text.X, 10),
        "a radius that holds every row": partial(fp.count_within, data.queries, data.X, 99),
        "distances between identical rows": partial(fp.pairwise_distances, np.ones((20_000, 8))),
    }
    for name, call in cases.items():
        yield f"longest wait after Ctrl-C, {name}", f"{_wait_after_ctrl_c(call):.2f} s"


def many_classes() -> Rows:
    random = np.random.default_rng(0)
    X, y = random.normal(size=(20_000, 300)), np.arange(20_000) % 1000
    model = fp.GaussianClassifier("pooled").fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak, saved = tracemalloc.get_traced_memory()[1] / 1e6, len(pickle.dumps(model)) / 1e6
    tracemalloc.stop()
    yield "pooled Gaussian, 1,000 classes x 300", f"{peak:.0f} MB at the peak, {saved:.0f} MB saved"
    cases = [("pooled", 6000, 8), ("pooled", 6000, 64), ("diagonal", 500, 8), ("diagonal", 500, 64)]
    for kind, n_classes, width in cases:
        X, y = random.normal(size=(2 * n_classes, width)), np.arange(2 * n_classes) // 2
        model = fp.GaussianClassifier(kind)
        left_out = best_seconds(partial(fp.leave_one_out, model, X, y), rounds=4)
        plain = best_seconds(lambda model=model, X=X, y=y: model.fit(X, y).predict(X), rounds=4)
        yield (
            f"leave-one-out, {kind}, {n_classes:,} classes of 2 rows x {width}",
            f"{left_out / plain:.1f} times fit and predict",
        )


def fresh_index() -> Rows:
    def timed_query(row: Any) -> float:
        return best_seconds(partial(index.nearest, row[None], 10), rounds=1)

    data = blobs(200_000, 2_000, 64)
    fp.warm_up()
    index = fp.PrototypeIndex(data.X)
    tracemalloc.start()
    with ThreadPoolExecutor(16) as pool:
        p99 = np.percentile(list(pool.map(timed_query, data.queries)), 99)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    yield "16 threads on a fresh 200,000 x 64 index", f"{peak:.0f} MB at the peak, p99 {p99:.2f} s"


def prepared_index() -> Rows:
    from fastproto._search.shards import Shards  # An earlier commit may not have it.

    def timed_query(row: Any) -> float:
        return best_seconds(partial(index.nearest, row[None], 10), rounds=1)

    data = kept_rows()
    index = fp.PrototypeIndex(data.X).prepare(10)
    for n_threads in (1, 16):
        with (
            event.install_recorder("numba:compiler_lock") as compiling,
            mock.patch.object(Shards, "_build", autospec=True, side_effect=Shards._build) as build,
            ThreadPoolExecutor(n_threads) as pool,
        ):
            times = 1000 * np.array(list(pool.map(timed_query, data.queries)))
        median, p99 = np.percentile(times, (50, 99))
        yield (
            f"prepared 200,000 x 384 index, 2,000 single queries from {n_threads} thread(s)",
            f"median {median:.1f} ms, p99 {p99:.1f} ms; "
            f"{len(compiling.buffer)} compiled, {build.call_count} built",
        )


def long_run() -> Rows:
    """Each round adds 100 rows, removes the oldest 100, and searches for one."""
    data, peaks, slowest = blobs(100_000, 0, 128), [0, 0, 0, 0, 0], 0.0
    tracemalloc.start()
    index = fp.PrototypeIndex(data.X).prepare(10)
    for first in range(0, 5 * len(data.X), 100):
        start = time.perf_counter()
        index.add(rows := data.X[first % len(data.X) :][:100])
        index.remove(np.arange(first, first + 100))
        slowest = max(slowest, time.perf_counter() - start)
        index.nearest(rows[:1], 10)
        turn = first // len(data.X)
        peaks[turn] = max(peaks[turn], tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    yield (
        "a 100,000 x 128 index whose rows are all replaced five times",
        f"at most {', '.join(f'{peak / 1e6:.0f}' for peak in peaks)} MB in each; "
        f"the slowest change {slowest:.2f} s",
    )


def dask() -> Rows:
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    from fastproto import distributed as fpd

    data = blobs(1_000_000, 24_000, 128)
    local = best_seconds(partial(fp.nearest, data.queries, data.X, 10), rounds=2)
    quiet = {
        "host": "127.0.0.1",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "dashboard_address": None,
    }
    with (
        LocalCluster(threads_per_worker=1, n_workers=os.cpu_count(), **quiet) as cluster,
        Client(cluster) as client,
    ):
        parts = [client.scatter(block) for block in np.split(data.X, 4)]
        X = da.concatenate([da.from_delayed(part, (250_000, 128), "f4") for part in parts])
        wait(X := X.persist())
        lazy = fpd.nearest(da.from_array(data.queries, (6_000, -1)), X, 10)
        spread = best_seconds(lambda: da.compute(*lazy), rounds=2)
    yield (
        "1,000,000 x 24,000 x 128, locally and on Dask",
        f"{local:.1f} s and {spread:.1f} s: {spread / local:.2f} times",
    )


SECTIONS: list[Callable[[], Rows]] = [
    serial_share,
    growth,
    memory,
    sparse_growth,
    hardware,
    hard_data,
    maps,
    interrupts,
    many_classes,
    fresh_index,
    prepared_index,
    long_run,
    dask,
]

if __name__ == "__main__":
    chosen = [section for section in SECTIONS if section.__name__ in sys.argv or not sys.argv[1:]]
    print(markdown(["measure", "result"], [row for section in chosen for row in section()]))
