"""Block sizes, budgets and the cost of each piece of work. None of them can change a result.

The planner weighs engines by `COSTS`, and kernels size their tasks by them. Only their ratios
matter much. bench/planner.py fits them to timings, and shows how well the planner then does.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from fastproto._jit.target import TARGET, Target

MB = 2**20


@dataclasses.dataclass
class Tuning:
    # Rows that are checked and then used while they are still in the last-level cache.
    stream_bytes: int = 8 * MB
    # Any one temporary array that grows with the queries.
    chunk_bytes: int = 24 * MB
    # What an engine builds at a time, when it is used once and when it is kept.
    shard_bytes: int = 128 * MB
    kept_shard_bytes: int = 512 * MB
    # A model copies the rows of a mapped file if they take no more than this share of the memory.
    copied_file_share: float = 1 / 4
    # Candidates that wait to be verified, over all threads.
    buffer_bytes: int = 32 * MB
    # Packed prototypes that stay in a core's own cache, and the queries that share a pass on them.
    panel_bytes: int = 128 * 1024
    block_rows: int = 240
    # The rows in one block of a symmetric self-search.
    symmetric_block_rows: int = 2000
    # The estimated time between returns to Python, and so also the longest that a task may take.
    step_seconds: float = 0.2
    # Less work than this is not worth waking a thread for.
    task_seconds: float = 2.5e-5
    # A search that would take one thread less than this is not planned. No plan could save as much
    # as it would cost to make and to build, or just to run if the prototypes are kept.
    fused_seconds: float = 2e-3
    kept_fused_seconds: float = 4e-4
    # A search that would take longer than this first tries its plan on a few queries.
    tried_seconds: float = 0.015
    # A search of each class takes all the classes of up to so many rows in one pass.
    small_class_rows: int = 4096

    # An index's segment of up to this size is written anew at each change.
    small_segment_bytes: int = MB

    # Dask blocks of fewer prototypes are always searched, since that takes less than a task does.
    least_skipped_rows: int = 2048

    # A column is common if this share of the sparse prototypes have it. So many get a dense tile.
    common_share: float = 1 / 12
    most_common_columns: int = 256
    # The share of the rows' size that the columns in the tile's prefix may hold.
    prefix_share: float = 1 / 8
    # The tile's codes for the prototypes that a task's queries all meet before they move on.
    screened_range_bytes: int = MB
    # A query skips the screen if its postings are at most this share of the rows, plus so many.
    most_exact_share: float = 1 / 6
    always_exact: int = 512

    # The places in a radius search's pool of matches, beyond those that it expects to need.
    least_pool: int = 2**16

    # The rest are for tests.
    # The most places in the pool at the first try.
    most_pool: int = 2**62
    # Whether a self-search screens each pair once. None leaves that to the planner.
    symmetric: bool | None = None
    # Whether a screen that passes too many rows hands the query over to a plainer engine.
    gives_up: bool = True
    # Whether the stream starts with 16-bit codes. None leaves that to its estimate.
    streams_integers: bool | None = None
    # The kernel variant that the stream takes wherever it can. None leaves that to the planner.
    stream_variant: str | None = None
    # Whether the rows that a filter allows are searched as a copy. None leaves that to an estimate.
    gathers: bool | None = None
    # The processor that the planner chooses for. Its choice runs on any processor.
    plan_for: Target = TARGET
    # It changes with any override, so that plans from other settings are not used.
    version: int = 0


TUNING = Tuning()

Function = TypeVar("Function", bound=Callable[..., Any])
_CACHES: list[Any] = []
_VERSIONS = itertools.count(1)


def cached(function: Function) -> Function:
    """Remember a function's recent results, for as long as the table stays as it is."""
    _CACHES.append(functools.lru_cache(1024)(function))
    return cast(Function, _CACHES[-1])


def _set(values: dict[str, Any]) -> None:
    vars(TUNING).update(values)
    for cache in _CACHES:
        cache.cache_clear()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change the table for a while. For tests and benchmarks: it affects every thread."""
    before = vars(TUNING).copy()
    _set(vars(dataclasses.replace(TUNING, version=next(_VERSIONS), **changes)))
    try:
        yield
    finally:
        _set(before)


def rows_per_task(rows: int, seconds_each: float, workers: int, multiple: int = 1) -> int:
    """Enough rows to give each worker a few tasks, but never so few that a task does not pay."""
    size = max(rows / (4 * workers), TUNING.task_seconds / seconds_each)
    return (int(min(size, rows)) // multiple + 1) * multiple


@dataclasses.dataclass
class Costs:
    """Seconds on one thread, unless a name says otherwise."""

    # Plain loops.
    read_byte: float = 5e-11
    float64_term: float = 3.6e-11  # One feature of one pair, in a float64 tile.
    vector_term: float = 1.5e-10  # The same in a vector loop over one pair,
    unknown_term: float = 1e-9  # and for a metric that gives no estimate of its own.

    # One float64 distance outside a tile: a fixed part, plus a multiple of the tile's time.
    distance: float = 9.3e-9
    distance_ratio: float = 2.0
    weighted_distance_ratio: float = 1.8  # For any norm but the unweighted Euclidean.
    # Verifying a candidate, whose row must first be fetched: likewise, in distances.
    verification: float = 6.3e-9
    verification_ratio: float = 0.38
    # What each of the k neighbours adds to that. Estimates count more candidates than are verified,
    # which makes the ratio above low, but no neighbour escapes its distance.
    neighbor_ratio: float = 1.0

    # Python's part in using a screened engine, for each call and for each build.
    call: float = 2.9e-5
    float_scan_setup: float = 2.2e-4
    integer_scan_setup: float = 3.6e-4
    tree_setup: float = 3.4e-4
    projection_setup: float = 3.1e-3
    probe_setup: float = 8e-4
    sample_box: float = 6e-5  # Looking at a small sample for distant rows.
    region: float = 5e-3  # A search takes so long for each region that is worth its overhead.

    # Turning a row into a code.
    encode_row: float = 2.1e-8
    encode_cell: float = 1.9e-9
    integer_encoding_ratio: float = 0.72
    measured_encoding_ratio: float = 1.1  # With a first pass to find the rows' range.
    prepare_half: float = 4e-9  # Widening and preparing one float16 cell.
    embedded_byte: float = 5e-10  # Embedding rows first, in new memory.

    # A screened search.
    query: float = 1e-7  # Opening and closing one query's threshold.
    tile_step: float = 1.5e-10  # One float32 multiply-add of a vector, inside a tile.
    candidate: float = 5e-9  # Taking up a pair that passed its threshold.
    ranking: float = 1.4e-8  # One change to a query's best k.
    counted_panel: float = 8e-9  # Counting one query's matches in a panel by their keys.
    symmetric_tile_ratio: float = 0.56  # The tiles of a symmetric search, over a plain one's.
    symmetric_tile: float = 1.2e-8  # What it adds to each tile.
    symmetric_candidate_ratio: float = 1.7
    reopen_query: float = 6e-8  # A symmetric search does this for each block of prototypes,
    reopen_neighbor: float = 1e-9  # and this for each of the query's k neighbours.

    # The stream.
    stream_screen: float = 2e-7  # What a search pays for having a screen at all.
    stream_row: float = 8.1e-10  # Encoding a row,
    stream_cell: float = 1.1e-10  # and each of its cells.
    single_row: float = 8.9e-10  # The same for a key that is taken with no tile.
    single_cell: float = 6.2e-11
    product_row: float = 3e-9  # Copying a row for its inner products.
    product_step_ratio: float = 1.2  # A step of their tile, over `tile_step`.
    stream_query: float = 3e-8  # One query's threshold in one range.
    stream_key: float = 5.9e-11
    # With queries across the lanes.
    per_lane_keys: float = 6e-10  # One comparison of a vector of keys,
    per_lane_query: float = 1e-8  # one query's threshold in one range,
    per_lane_tile: float = 8e-9  # and one query's look into a tile.
    stream_ranking: float = 3.3e-9  # For each candidate, and each doubling of a small k.

    # Tiles of two sums.
    two_sum_step: float = 6e-10  # One vector of words or cells, for one query.
    pack_bit: float = 1e-10

    # Sparse rows.
    merged_entry: float = 1.6e-9  # One entry of either row, in an exact distance.
    inverted_setup: float = 4e-4
    inverted_entry: float = 1e-8  # Putting an entry in its list.
    found_list: float = 1e-8
    posting: float = 1.2e-9  # Adding one entry of a list to a sum.
    exact_posting: float = 5e-9  # The same, with its share of an exact distance.
    screened_vector: float = 4e-10  # One vector of a common column.

    # A filtered search of an index.
    kept_term: float = 7.5e-12  # One feature of one pair, on a kept engine.
    gathered_cell: float = 6e-10  # Copying a cell that the filter allows, and encoding it,
    gathered_call: float = 6e-5  # and Python's part in searching such a copy.

    # The tree.
    partition_row: float = 4.5e-9  # For each level of the tree.
    locate_query: float = 1e-7
    leaf: float = 8.5e-9  # With its share of the nodes.
    leaf_feature: float = 1.4e-9
    leaf_power_ratio: float = 4.0  # For a general Minkowski p.
    filtered_row: float = 3e-10  # Asking the filter about one row of a box that is counted whole.

    # The clusters.
    cluster_setup: float = 2e-3  # Python's part in clustering some rows.
    cluster_floor: float = 1e-10  # One query's bound on one cluster, once it has the key.
    cluster_visit: float = 3e-8

    # The projection.
    fit_basis: float = 2e-3
    fit_basis_cell: float = 6e-9  # For each cell of the sample,
    fit_basis_term: float = 1.1e-10  # and for each cell and direction.
    project_row: float = 1.8e-7
    prefixed_tile_ratio: float = 0.65  # Tiles that can stop after their prefixes, over whole ones.
    second_screen: float = 2.3e-8
    second_screen_feature: float = 5.4e-11


COSTS = Costs()
