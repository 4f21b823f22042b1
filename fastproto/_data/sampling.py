"""Fixed samples of rows. They are not random, so a search makes the same plan every time."""

import numpy as np

from fastproto._jit import Array

# Steps of this fraction of the rows do not fall in with data that repeats with a period.
_GOLDEN_RATIO = 0.6180339887498949


def spread_indices(n_rows: int, count: int, skip: int = 0) -> Array:
    """Up to `count` ascending indices from all over range(n_rows).

    They come from one fixed sequence. Passing over its first `skip` entries gives a second sample
    that has few rows in common with the first.
    """
    if n_rows <= count:
        return np.arange(n_rows)
    fractions = np.arange(skip, skip + count) * _GOLDEN_RATIO % 1
    return np.unique((fractions * n_rows).astype(np.intp))


def spread_sample(rows: Array, count: int) -> Array:
    return rows[spread_indices(len(rows), count)]
