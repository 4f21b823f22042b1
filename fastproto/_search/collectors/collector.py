"""The contract for a collector: what is kept of the pairs that an engine verifies.

A pair's *score* is its distance times the collector's `sign`, so a lower score is always better.

A collector has a Python side, `Collector`, and a compiled side: the record that `Collector.begin`
makes, which has the three methods declared below. When queries are few, threads share the
prototypes instead, and the record keeps separate results for each *part* of them.
"""

from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.memory import Array, scratch
from fastproto._jit.records import record_method

NEAREST, FURTHEST = 1.0, -1.0
SPARE_PLACES = 8

Selection = slice | Array  # Some of a search's queries.


class Batch(NamedTuple):
    """A worker's newly verified pairs. `ids` has twice the room, which a collector may use.

    Both have SPARE_PLACES more, so that they can be read in whole vectors.
    """

    scores: Any
    ids: Any


def make_batches(workers: int, size: int) -> Batch:
    return Batch(
        scratch(workers, size + SPARE_PLACES), scratch(workers, 2 * (size + SPARE_PLACES), np.int64)
    )


@record_method
def cutoff(record: Any, part: int, query: int) -> float:
    """The worst score that could still be kept.

    It never rises, and engines set thresholds by it.
    """
    raise NotImplementedError


@record_method
def keep(record: Any, part: int, query: int, batch: Batch, count: int) -> None:
    """Take the batch's first `count` pairs. Each is new, and within a cutoff given earlier."""
    raise NotImplementedError


@record_method
def prefetch_query(record: Any, query: int) -> None:
    """A hint that this query will soon come up in part 0. It need do nothing."""
    raise NotImplementedError


class Collector:
    """The results so far for every query of a search. Each shard of prototypes adds to them."""

    sign: float
    # How many pairs a query keeps or, if that is not fixed, is expected to.
    k: int
    # Whether only the best k are wanted. Engines can then tighten a threshold from low-precision
    # keys, ahead of the cutoff.
    is_ranked: bool
    # If the parts are the collector's own choice, as one for each class is: where each starts among
    # the searcher's rows, and where the last ends. No query may then be given up.
    sections: Array | None = None

    @property
    def bytes_per_query(self) -> int:
        """What one part of a record holds for one query."""
        return 16 * self.k

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> Any:
        """The record for one job, in which these queries are numbered from 0.

        It may work on this collector's own arrays, if `commit` can then undo what it must.
        """
        raise NotImplementedError

    def commit(self, queries: Selection, record: Any, given_up: Array) -> None:
        """Take in what the record kept, except for the job's queries that are in `given_up`."""
        raise NotImplementedError
