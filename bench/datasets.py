"""Generated data, and real data from NAME.npz in the folder that FASTPROTO_DATA names."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.datasets import fetch_openml, load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize, scale


class Data(NamedTuple):
    X: Any
    y: Any
    queries: Any = None
    answers: Any = None

    def astype(self, dtype: str) -> "Data":
        return self._replace(X=self.X.astype(dtype), queries=self.queries.astype(dtype))


class Unavailable(Exception):
    """A data set or a peer that this machine does not have."""


def blobs(n: int, m: int, d: int, dtype: str = "f4", classes: int = 10) -> Data:
    """Unit Gaussians, whose centres are drawn with standard deviation 0.5."""
    random = np.random.default_rng(0)
    y, rows = random.integers(0, classes, n + m), random.standard_normal((n + m, d), dtype)
    rows += random.normal(0, 0.5, (classes, d)).astype(dtype)[y]
    return Data(rows[:n], y[:n], rows[n:], y[n:])


def cells(n: int, m: int = 0, noise: float = 0.8) -> Data:
    """Like single-cell data: 50 features, and 30 clusters of log-normal sizes in six families.

    Each cluster is a 10-dimensional sheet, with this much noise in every feature.
    """
    random = np.random.default_rng(0)
    ranks = np.arange(1, 51)
    families = 10 * ranks**-0.7 * random.standard_normal((6, 50))
    centres = families[np.arange(30) % 6] + 3 * ranks**-0.42 * random.standard_normal((30, 50))
    sizes = random.lognormal(size=30)
    y = random.choice(30, n + m, p=sizes / sizes.sum())
    rows = noise * random.standard_normal((n + m, 50), "f4")
    for number, centre in enumerate(centres):
        sheet = np.linalg.qr(random.standard_normal((50, 10)))[0] * 4 / np.sqrt(ranks[:10])
        members = np.flatnonzero(y == number)
        rows[members] += centre + random.standard_normal((len(members), 10)) @ sheet.T
    return Data(rows[:n], y[:n], rows[n:], y[n:])


def patches(n: int) -> Data:
    """The 6 x 6 x 3 patches of scikit-learn's two sample images, shuffled."""
    every = np.concatenate(
        [extract_patches_2d(each, (6, 6)) for each in load_sample_images().images]
    )
    chosen = np.random.default_rng(0).permutation(len(every))[:n]
    return Data(every[chosen].reshape(n, -1).astype("f4"), None)


def _one_hot(random: np.random.Generator, shape: tuple[int, int]) -> Any:
    """Categories of up to eight levels each, some levels much commoner than others."""
    count, width = shape
    rows = np.zeros(shape, np.float32)
    for start in range(0, width, 8):
        levels = np.minimum(random.geometric(0.35, count), min(8, width - start)) - 1
        rows[np.arange(count), start + levels] = 1
    return rows


def _long_tails(random: np.random.Generator, shape: tuple[int, int]) -> Any:
    """Integer readings of a few causes, as from sensors, with rare values that are far out."""
    count, width = shape
    causes = random.standard_normal((count, width // 3 + 1), np.float32)
    usual = 12 * causes @ random.standard_normal((causes.shape[1], width), np.float32)
    return np.rint(usual + random.standard_t(1.2, shape).clip(-30_000, 30_000))


# Made-up tables of the kinds that users hold. Each takes a generator and a shape.
TABLES = {
    "flags": lambda random, shape: random.random(shape) < 0.04,
    "rounded": lambda random, shape: random.standard_normal(shape, np.float32).round(1),
    "rounded to 4 places": lambda random, shape: random.random(shape).round(4),
    "one-hot": _one_hot,
    "long tails": _long_tails,
    "mixed units": lambda random, shape: (
        random.standard_normal(shape, np.float32) * 10 ** random.uniform(-2, 3, shape[1])
    ),
}


def table(kind: str, n: int, m: int, d: int) -> Data:
    rows = TABLES[kind](np.random.default_rng(0), (n + m, d)).astype(np.float32)
    return Data(rows[:n], None, rows[n:])


def uniform(n: int, m: int, d: int) -> Data:
    random = np.random.default_rng(0)
    return Data(random.random((n, d)), None, random.random((m, d)))


def scattered(n: int, m: int, d: int, entries: int, *, like_text: bool = False) -> Data:
    """Sparse unit rows. Every column is as rare as the next or, `like_text`, goes by Zipf's law."""
    random, count = np.random.default_rng(0), (n + m) * entries
    columns = d ** random.random(count) - 1 if like_text else random.integers(0, d, count)
    places = np.arange(count, dtype="i4") // entries, columns.astype("i4")
    rows = csr_array((random.random(count, "f4"), places), (n + m, d))
    rows = TfidfTransformer().fit_transform(rows) if like_text else normalize(rows)
    return Data(rows[:n], None, rows[n:])


def _path_to(file_name: str) -> Path:
    folder = os.environ.get("FASTPROTO_DATA")
    if not (folder and (path := Path(folder, file_name)).exists()):
        raise Unavailable(f"no {file_name} in the folder named by FASTPROTO_DATA")
    return path


def _open(name: str) -> Any:
    return np.load(_path_to(f"{name}.npz"))


def frame(name: str) -> Any:
    import pandas as pd

    return pd.read_parquet(_path_to(f"{name}.parquet"))


def flights() -> Data:
    """The standardised numeric columns of the nycflights13 table, without rows that have gaps."""
    table = frame("flights").select_dtypes("number").dropna()
    return Data(np.ascontiguousarray(scale(table.to_numpy(float)), "f4"), None)


@functools.cache
def words() -> Data:
    """Word counts as float32 TF-IDF. A random eighth of the rows are the queries."""
    with _open("words") as file:
        parts, y = (file["data"].astype("f4"), file["indices"], file["indptr"]), file["y"]
        rows = TfidfTransformer().fit_transform(csr_array(parts, tuple(file["shape"])))
    asked, kept = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 8])
    return Data(rows[kept], y[kept], rows[asked], y[asked])


@functools.cache
def real(name: str) -> Data:
    """`queries` and `answers` are the test set, or None where there is no standard split."""
    try:
        with _open(name) as file:
            keys = ("X", "y") if "X" in file else ("X_train", "y_train", "X_test", "y_test")
            return Data(*(np.ascontiguousarray(file[key]) for key in keys))
    except Unavailable:
        if name != "mnist":
            raise
    try:
        X, y = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
    except OSError as error:
        raise Unavailable(f"MNIST is not in FASTPROTO_DATA, and OpenML gave: {error}") from error
    X, y = np.ascontiguousarray(X, np.uint8), y.astype(np.uint8)
    return Data(X[:60_000], y[:60_000], X[60_000:], y[60_000:])


def training_groups(name: str) -> Any:
    with _open(name) as file:
        return file["groups_train"]


REAL = ("mnist", "usps", "letter", "dna", "embeddings")
KINDS = ("blobs", "rounded", "one-hot", "long tails", "mixed units", *REAL)


def of_kind(kind: str, n: int, m: int, d: int) -> Data:
    """In float32. A real set keeps its own width, is cut to n rows, and repeats its queries."""
    if kind not in REAL:
        return blobs(n, m, d) if kind == "blobs" else table(kind, n, m, d)
    data = real(kind)
    queries = data.queries[np.arange(m) % len(data.queries)]
    return Data(data.X[:n], data.y[:n], queries).astype("f4")


def available(*names: str) -> dict[str, Data]:
    """Those of the real sets that can be had, with a message for each of the others."""
    found = {}
    for name in names:
        try:
            found[name] = real(name)
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}")
    return found
