"""The workloads for sparse rows."""

import fair  # noqa: F401
import numpy as np
from contest import Contest, Workloads, close, peers
from datasets import Data, scattered, words
from sklearn.metrics.pairwise import cosine_distances

import fastproto as fp

_CHECKED = 20  # queries


def cosine(data: Data, k: int = 10) -> Contest:
    """The rows are of unit length, so the peers need only their products."""
    expected = np.sort(cosine_distances(data.queries[:_CHECKED].astype("f8"), data.X.astype("f8")))
    return Contest(
        lambda: fp.nearest(data.queries, data.X, k, metric="cosine").distances,
        peers("sparse cosine", data, k),
        lambda found: np.allclose(found[:_CHECKED], expected[:, :k], rtol=0, atol=1e-14),
        close,
    )


SPARSE_ROWS: Workloads = {
    "words as TF-IDF, 35,000 x 5,000, cosine": (5, lambda: cosine(words())),
    "sparse, 100,000 x 100,000, 20 of 1,000,000 columns": (
        1,
        lambda: cosine(scattered(100_000, 100_000, 1_000_000, 20)),
    ),
    "sparse, 35,000 x 5,000, 40 of 40,000 columns": (
        1,
        lambda: cosine(scattered(35_000, 5_000, 40_000, 40)),
    ),
}
