"""Sparse tables that are hard in different ways, and the comparison with their dense copies."""

import numpy as np
import scipy.sparse

METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine", "inner_product", "jaccard")


def _pattern(random, shape, entries=6):
    """As in text, a few columns are common and most are rare. Some rows are empty."""
    chances = 1 / np.arange(1, shape[1] + 1)
    lengths = random.choice([0, 0.5, 1, 1, 1, 2], (shape[0], 1))
    return random.random(shape) < random.permutation(entries * chances / chances.sum()) * lengths


def _near_copies(random, shape):
    rows = (_pattern(random, shape) * random.normal(size=shape))[random.integers(0, 9, shape[0])]
    return rows * (1 + random.normal(size=shape) * 10.0 ** random.integers(-12, -3, (shape[0], 1)))


def _with_offset(random, shape):
    rows = _pattern(random, shape) * random.random(shape)
    rows[:, 3] = 1e7 + random.random(shape[0])
    return rows


def _unit(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


KINDS = {
    "text": lambda r, shape: _unit(_pattern(r, shape) * r.random(shape)),
    "flags": lambda r, shape: _pattern(r, shape, 3) * 1.0,
    "counts": lambda r, shape: _pattern(r, shape) * r.geometric(0.5, shape) * 1.0,
    "signs": lambda r, shape: _pattern(r, shape) * r.choice([-1.0, 1.0], shape),
    "nearly cancelling": lambda r, shape: (
        _pattern(r, shape) * r.choice([-1.0, 1.0], shape) * (1 + 1e-9 * r.random(shape))
    ),
    "near copies": _near_copies,
    "an offset": _with_offset,
    "mixed scales": lambda r, shape: (
        _pattern(r, shape) * r.normal(size=shape) * 10.0 ** r.integers(-25, 25, (shape[0], 1))
    ),
    "mixed units": lambda r, shape: (
        _pattern(r, shape) * r.normal(size=shape) * 10.0 ** r.integers(-25, 3, shape[1])
    ),
    "few shared columns": lambda r, shape: (r.random(shape) < 1.5 / shape[1]) * r.random(shape),
}


def table(kind, n_rows, width=60, seed=0):
    return scipy.sparse.csr_array(KINDS[kind](np.random.default_rng(seed), (n_rows, width)))


def widened(rows, width):
    """The same entries, with their columns spread in order over so many."""
    columns = rows.indices.astype(np.int64) * (width // rows.shape[1])
    return scipy.sparse.csr_array((rows.data, columns, rows.indptr), (rows.shape[0], width))


def tolerance(metric, queries, rows):
    """What the promise allows each of the (m, n) distances, besides 1e-12 of itself."""
    if metric == "inner_product":
        return 1e-12 * np.outer(*(np.linalg.norm(each, axis=1) for each in (queries, rows)))
    return 1e-14 * (metric == "cosine")


def assert_near(found, expected, allowed):
    assert (np.abs(found - expected) <= 1e-12 * np.abs(expected) + allowed).all()
