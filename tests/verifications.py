"""Counting the pairs that the stream verifies."""

from typing import Any, NamedTuple

import numpy as np
from support import assert_same, directly, only_engine

import fastproto as fp
from fastproto._data.table import Table
from fastproto._jit import tuning
from fastproto._jit.compiling import inline
from fastproto._jit.run import Run
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.top_k import TopK
from fastproto._search.dataset import Dataset
from fastproto._search.filters import RowFilter


class Tally(NamedTuple):
    pairs: Any

    @inline
    def allows(self, query, row_id):
        self.pairs[0] += 1
        return True


class CountsVerifications(RowFilter):
    """The stream asks its filter once for each pair that it verifies."""

    max_excluded = 0

    def __init__(self):
        self.pairs = np.zeros(1, np.int64)

    def record(self, queries):
        return Tally(self.pairs)


def verified_per_query(queries, rows, k, ids=None, metric=None, **tuned):
    metric = metric or Minkowski(rows.shape[1])
    counter, best = CountsVerifications(), TopK(len(queries), k, NEAREST)
    dataset = Dataset(Table(rows, "rows"), metric, ids=ids)
    with only_engine("stream"), tuning.override(**tuned):
        dataset.search(Table(queries, "queries"), best, counter, Run(1))
    by_id = rows if ids is None else rows[np.argsort(ids)]
    name = "inner_product" if isinstance(metric, InnerProduct) else "euclidean"
    assert_same(best.results(metric), directly(fp.nearest, queries, by_id, k, metric=name))
    return counter.pairs[0] / len(queries)
