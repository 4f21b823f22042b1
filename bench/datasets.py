"""Generated data, and real data from NAME.npz in the folder that FASTPROTO_DATA names."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import fetch_openml


class Data(NamedTuple):
    X: Any
    y: Any
    queries: Any = None
    answers: Any = None

    def astype(self, dtype: str) -> "Data":
        return self._replace(X=self.X.astype(dtype), queries=self.queries.astype(dtype))


class Unavailable(Exception):
    """A data set or a peer that this machine does not have."""


def blobs(n: int, m: int, d: int, dtype: str = "f4") -> Data:
    """Ten unit Gaussians, whose centres are drawn with standard deviation 0.5."""
    random = np.random.default_rng(0)
    y, rows = random.integers(0, 10, n + m), random.standard_normal((n + m, d), dtype)
    rows += random.normal(0, 0.5, (10, d)).astype(dtype)[y]
    return Data(rows[:n], y[:n], rows[n:], y[n:])


def uniform(n: int, m: int, d: int) -> Data:
    random = np.random.default_rng(0)
    return Data(random.random((n, d)), None, random.random((m, d)))


def real(name: str) -> Data:
    """`queries` and `answers` are the test set, or None where there is no standard split."""
    folder = os.environ.get("FASTPROTO_DATA")
    if folder and (path := Path(folder, f"{name}.npz")).exists():
        with np.load(path) as file:
            keys = ("X", "y") if "X" in file else ("X_train", "y_train", "X_test", "y_test")
            return Data(*(np.ascontiguousarray(file[key]) for key in keys))
    if name != "mnist":
        raise Unavailable(f"no {name}.npz in the folder named by FASTPROTO_DATA")
    try:
        X, y = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
    except OSError as error:
        raise Unavailable(f"MNIST is not in FASTPROTO_DATA, and OpenML gave: {error}") from error
    X, y = np.ascontiguousarray(X, np.uint8), y.astype(np.uint8)
    return Data(X[:60_000], y[:60_000], X[60_000:], y[60_000:])


def available(*names: str) -> dict[str, Data]:
    """Those of the real sets that can be had, with a message for each of the others."""
    found = {}
    for name in names:
        try:
            found[name] = real(name)
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}")
    return found
