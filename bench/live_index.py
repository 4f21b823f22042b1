"""The workloads for an index that changes, or is filtered, as it is served."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import fair  # noqa: F401
import numpy as np
from contest import Call, Contest, Workloads, close, exact
from datasets import Data, blobs
from peers import faiss_flat, faiss_masked_search
from scipy.spatial.distance import cdist

import fastproto as fp

_K, _ROUNDS, _CHANGED = 10, 50, 10


def kept_rows() -> Data:
    return blobs(200_000, 2_000, 384)


def _in_rounds(make: Callable[[], Any], play: Callable[[Any, int], Any]) -> Call:
    """The index is made at the warming call. Each later call goes on from where the last ended."""
    kept, numbers = cache(make), itertools.count()
    return lambda: [play(kept(), next(numbers)) for _ in range(_ROUNDS)]


def changing(data: Data, *, removes: bool) -> Contest:
    """Each round adds some rows, may remove as many of the oldest, and searches for one query."""
    added = np.split(data.queries[::-1].copy(), len(data.queries) // _CHANGED)

    def rows_for(number: int) -> Any:
        return added[number % len(added)] + np.float32(number // len(added) / 8)

    def ours(index: fp.PrototypeIndex, number: int) -> Any:
        index.add(rows_for(number))
        if removes:
            index.remove(np.arange(_CHANGED * number, _CHANGED * (number + 1)))
        return index.nearest(data.queries[number % _ROUNDS, None], _K).distances[0]

    def theirs(index: Any, number: int) -> Any:
        index.add(rows_for(number))
        if removes:  # Its later rows move up.
            index.remove_ids(np.arange(_CHANGED))
        return np.sqrt(index.search(data.queries[number % _ROUNDS, None], _K)[0][0])

    last = np.vstack([data.X[removes * _CHANGED * _ROUNDS :], *added[:_ROUNDS]])
    expected = np.sort(cdist(data.queries[_ROUNDS - 1, None], last)[0])[:_K]
    return Contest(
        _in_rounds(lambda: fp.PrototypeIndex(data.X).prepare(_K), ours),
        {"FAISS": _in_rounds(lambda: faiss_flat(data.X), theirs)},
        lambda found: exact(found[-1], expected),
        close,
    )


def masked(data: Data, share: float, batch_size: int = 32) -> Contest:
    """Each round has another mask. FAISS's are packed beforehand, and ours are not."""
    masks = np.random.default_rng(0).random((_ROUNDS, len(data.X))) < share
    bitmaps = np.packbits(masks, axis=1, bitorder="little")
    batches = np.split(data.queries[: _ROUNDS * batch_size], _ROUNDS)

    def ours(index: fp.PrototypeIndex, number: int) -> Any:
        return index.nearest(batches[number % _ROUNDS], _K, where=masks[number % _ROUNDS]).distances

    def theirs(index: Any, number: int) -> Any:
        return faiss_masked_search(index, batches[number % _ROUNDS], _K, bitmaps[number % _ROUNDS])

    expected = np.sort(cdist(batches[0], data.X[masks[0]]))[:, :_K]
    return Contest(
        _in_rounds(lambda: fp.PrototypeIndex(data.X).prepare(_K, batch_size), ours),
        {"FAISS": _in_rounds(lambda: faiss_flat(data.X), theirs)},
        lambda found: exact(found[0], expected),
        close,
    )


LIVE_INDEX: Workloads = {
    "kept 200,000 x 384, 50 times: add 10, remove 10, search 1": (
        3,
        lambda: changing(kept_rows(), removes=True),
    ),
    "kept, the same without removing": (2, lambda: changing(kept_rows(), removes=False)),
    "kept, 50 calls of 32 queries, masks that allow 50 %": (2, lambda: masked(kept_rows(), 0.5)),
    "kept, the same, masks that allow 1 %": (2, lambda: masked(kept_rows(), 0.01)),
}
