"""How much quicker each workload is on 2, 4, 8, ... threads than on one.

`python bench/thread_scaling.py` goes up to the number of threads that is available, and checks that
each count gives the same answer. results.md explains the workloads' names.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import fair  # noqa: F401
import joblib
import numba
from datasets import Unavailable, cells
from timing import best_seconds, markdown
from workloads import WORKLOADS

import fastproto as fp
from fastproto._jit.threads import count_workers

CHOSEN = (
    "blobs 100,000 x 5,000 x 128",
    "MNIST, float32",
    "uniform 1,000,000 x 100,000 x 8, float64",
    "haversine, 1,000,000 x 100,000",
    "words as TF-IDF, 35,000 x 5,000, cosine",
    "within, blobs at 128, 50 matches",
    "pairwise 5,000 x 5,000 x 64, float64",
    "mean MED, fit and predict, 1,000,000 x 64",
    "Gaussian, fit and predict, 1,000,000 x 64",
    "CDW on Letter, 20 steps",
    "KNNImputer, 15,000 x 20, a tenth missing",
    "LocalOutlierFactor, 60,000 cells",
    "KernelDensity, 50,000 x 2,000 x 8",
    "NCA, 5,000 rows of Letter, 10 steps",
    "k_centers, 1,000 of 100,000 cells",
)


def calls() -> Iterator[tuple[str, Callable[[], Any]]]:
    for name in CHOSEN:
        _, make_contest = WORKLOADS[name]
        try:
            yield name, make_contest().ours
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}", file=sys.stderr)
    yield "self-search, 250,000 cells, k = 15", partial(fp.nearest, None, cells(250_000).X, 15)


def thread_counts() -> list[int]:
    most = count_workers(None)
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)})


def seconds_on(n_threads: int, call: Callable[[], Any], expected_hash: str) -> float:
    numba.set_num_threads(n_threads)
    assert joblib.hash(call()) == expected_hash, f"The answer differs on {n_threads} threads."
    return best_seconds(call, budget=1.5)


def main() -> None:
    counts, table = thread_counts(), []
    for name, call in calls():
        expected = joblib.hash(call())
        serial, *parallel = (seconds_on(count, call, expected) for count in counts)
        table.append([name, f"{serial:.3g} s", *(f"{serial / each:.1f}" for each in parallel)])
        print(table[-1], file=sys.stderr)
    print(markdown(["workload", "one thread", *(f"speed-up on {n}" for n in counts[1:])], table))


if __name__ == "__main__":
    main()
