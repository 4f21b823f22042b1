"""Kinds of data that are chosen to break a screen's bound."""

import numpy as np


def _outliers(random, shape):
    rows = random.normal(size=shape)
    rows[random.integers(0, shape[0], 3)] *= 10.0 ** random.integers(3, 30)
    return rows


def _shell(random, shape):
    """Distances from the first rows that differ in about the eighth digit."""
    rows = random.normal(size=shape)
    rows *= (1 + 1e-8 * random.normal(size=(shape[0], 1))) / np.linalg.norm(rows, axis=1)[:, None]
    rows[:10] *= 1e-9
    return rows


def _far_to_near(random, shape):
    rows = random.normal(size=shape) * np.geomspace(1e3, 1e-3, shape[0])[:, None]
    return np.roll(rows, 10, axis=0)


def _low_rank(random, shape):
    flat = random.normal(size=(shape[0], 3)) @ random.normal(size=(3, shape[1]))
    return flat + 10.0 ** random.integers(-9, 0) * random.normal(size=shape)


HARD = {
    "outliers": _outliers,
    "shell": _shell,
    "far to near": _far_to_near,
    "low rank": _low_rank,
    "heavy tails": lambda r, shape: r.standard_cauchy(shape),
    "mixed units": lambda r, shape: r.normal(size=shape) * 10.0 ** r.integers(-9, 9, shape[1]),
    "offset": lambda r, shape: r.normal(size=shape) + 10.0 ** r.integers(4, 14),
    "tight clusters": lambda r, shape: r.normal(size=shape) + 1e6 * r.integers(0, 3, (shape[0], 1)),
    "ties": lambda r, shape: r.integers(0, 2, shape) * 0.1,
    "constant": lambda r, shape: np.full(shape, r.normal()),
    "bytes": lambda r, shape: r.choice([0.0, 1, 254, 255], shape),
    "one sign": lambda r, shape: r.uniform(0.99, 1, shape) * r.choice([-1, 1], (shape[0], 1)),
}
