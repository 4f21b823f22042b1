"""Adding and removing rows: whole or not at all, cheaply, and beside readers."""

import copy
import itertools
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import assert_same, directly

import fastproto as fp
from fastproto._data.files import is_large_file
from fastproto._jit import tuning


@pytest.fixture(autouse=True)
def no_small_segments():
    with tuning.override(small_segment_bytes=0):
        yield


@pytest.fixture
def index(rng):
    """Two segments, each with a removed row."""
    index = fp.PrototypeIndex(rng.random((100, 2)), np.arange(100) % 3)
    index.add(rng.random((10, 2)), np.arange(10))
    index.remove([7, 103])
    return index


def state_of(index):
    return index.indices, index.classes, *index.nearest(None, 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index: index.add([[1, 2, 3]], [0]), "rows has 3 features"),
        (lambda index: index.add([1, 2], [0]), "2-D"),
        (lambda index: index.add([[1, 2], [3, np.nan]], [0, 0]), "NaN.*row 1, column 1"),
        (lambda index: index.add([[1, 2]]), "has labels"),
        (lambda index: index.add([[1, 2]], [0, 1]), "one label for each"),
        (lambda index: index.add([[1, 2]], [None]), "missing"),
        (lambda index: index.add([[1, 2]], ["text"]), "cannot be sorted"),
        (lambda index: index.remove([1, 110]), "unknown index 110"),
        (lambda index: index.remove([1, -1]), "unknown index -1"),
        (lambda index: index.remove([1, 104, 103]), "103 has already been removed"),
        (lambda index: index.remove([1.0]), "integer indices"),
        (lambda index: index.remove([True, False]), "each of the 110 indices"),
        (lambda index: index.nearest([[0, 0]], where=np.ones(108, bool)), "each of the 110"),
        (lambda index: index.nearest([[0, 0]], where=np.ones(110, int)), "make it bool"),
        (lambda index: index.nearest([[0, 0]], where=[1, None]), "missing"),
        (lambda index: index.nearest([[0, 0]], 2, where=[1, 7]), "query 0 only 1.*pad=True"),
        (lambda index: index.nearest([[0, 0]], 109), "only 108 prototypes"),
        (lambda index: index.nearest([[0, 0]], same_label=[0, 1]), "same_label must have one"),
        (lambda index: index.nearest([[0, 0]], other_label=["0"]), "other_label and in the index"),
        (lambda index: index.nearest([[0, np.inf]], where=[], pad=True), "infinity"),
        (lambda index: index.nearest([[0, 0]], 2, per_class=True), "classes 4, 5"),
        (lambda index: index.nearest([[0, 0]], per_class=True, where=[0]), "after the filters"),
        (lambda index: index.prepare(0), "k must be"),
        (lambda index: index.prepare(1, 0.5), "batch_size must be"),
    ],
)
def test_bad_input_changes_nothing(index, change, words):
    before = state_of(index)
    with pytest.raises((ValueError, TypeError), match=words):
        change(index)
    index.remove(50)  # This would bring to light any stamp that was left behind.
    assert index.indices.tolist() == [each for each in before[0] if each != 50]
    assert index.add([[0, 0]], [0]).tolist() == [110]


def test_an_index_without_labels_takes_none():
    index = fp.PrototypeIndex([[0, 0]], metric="haversine")
    with pytest.raises(ValueError, match="labels that this index was not given"):
        index.add([[1, 1]], [0])
    with pytest.raises(ValueError, match="labels that this index was not given"):
        index.within([[1, 1]], 1, same_label=[0])
    with pytest.raises(ValueError, match="degrees"):
        index.add([[51.5, 0]])
    assert len(index) == 1


def interrupted(call, n_lines):
    """Whether a KeyboardInterrupt came before the package's line of this number in the call."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if "fastproto/_index" not in frame.f_code.co_filename.replace("\\", "/"):
            return None
        if event == "line" and frame.f_code.co_name[0] != "<" and next(lines) == n_lines:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index.add(np.ones((30, 2)), np.zeros(30, int)),
        lambda index: index.remove([1, 2, 104]),
        lambda index: index.remove(range(10, 100)),
    ],
)
def test_an_interrupt_at_any_line_changes_nothing(index, change):
    for n_lines in itertools.count():
        tried, untouched = copy.copy(index), copy.copy(index)
        if not interrupted(lambda tried=tried: change(tried), n_lines):
            break
        for each in (tried, untouched):
            each.remove([3, 4, 5, 105])
        assert_same(state_of(tried), state_of(untouched))
    assert n_lines > 30


def test_each_answer_is_that_of_some_whole_state(rng):
    """State s has the indices from 5 s on, and the rows' values say which they are."""
    n_states, n_rows, done = 150, 200, threading.Event()
    rows = np.column_stack([np.arange(n_rows + 5 * n_states), rng.random(n_rows + 5 * n_states)])
    index = fp.PrototypeIndex(rows[:n_rows])

    def write():
        try:
            for state in range(n_states):
                index.add(rows[n_rows + 5 * state :][:5])
                index.remove(range(5 * state, 5 * state + 5))
        finally:
            done.set()

    def read(uses_radius):
        seen = set()
        while not done.is_set():
            if uses_radius:
                distances, indices, _ = index.within([[-1, 0.5]], 1e9)
            else:
                distances, indices = (a[0] for a in index.nearest([[-1, 0.5]], 300, pad=True))
            first, count = indices[0], np.count_nonzero(indices >= 0)
            assert first % 5 == 0 and count in (n_rows, n_rows + 5)
            assert indices[:count].tolist() == list(range(first, first + count))
            assert distances[:count].round().tolist() == list(range(first + 1, first + count + 1))
            seen.add(first)
        return seen

    index.remove(index.add(rows[:0]))
    index.within([[0, 0]], 1, where=range(150)), index.nearest([[0, 0]], 300, pad=True)  # Compile.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            readers = [pool.submit(read, at % 2) for at in range(3)]
            pool.submit(write).result()
    finally:
        sys.setswitchinterval(interval)
    assert set.union(*(reader.result() for reader in readers))


def test_a_search_keeps_the_state_that_it_started_with(index):
    class Meddling:
        def __array__(self, dtype=None, copy=None):
            index.remove(expected.indices[0]), index.add([[0.5, 0.5]], [0])
            return np.array([[0.5, 0.5]])

    expected = index.nearest([[0.5, 0.5]], 3)
    assert_same(index.nearest(Meddling(), 3), expected)


def test_writers_take_turns(rng):
    index = fp.PrototypeIndex([[-1]])
    with ThreadPoolExecutor(8) as pool:
        given = np.concatenate(list(pool.map(lambda at: index.add([[at]]), range(200))))
    assert index.nearest(np.arange(200)[:, None]).indices.ravel().tolist() == given.tolist()


def test_a_change_copies_about_as_much_as_it_changes(rng):
    rows = rng.random((50_000, 32), "f4")
    index = fp.PrototypeIndex(rows, np.arange(len(rows)))
    tracemalloc.start()
    for step in range(30):
        index.add(rows[:10], np.arange(10))
        index.remove(range(10 * step, 10 * step + 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 20


def test_memory_stays_level_and_segments_stay_few(rng):
    tracemalloc.start()
    index, held, n_segments = fp.PrototypeIndex(rng.random((2000, 16))), np.zeros(1500), 0
    for step in range(1500):
        index.add(rng.random((40, 16)))
        index.remove(index.indices[:40] if step % 2 else rng.choice(index.indices, 40, False))
        held[step] = tracemalloc.get_traced_memory()[0]
        n_segments = max(n_segments, len(index._snapshot.parts))
    index.remove(index.indices[10:])
    emptied = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert max(held[-300:]) < 1.5 * max(held[:300])  # Removed rows would make it four times.
    assert emptied < held[-1] - 2000 * 16 * 8
    assert n_segments <= 4


def test_an_estimated_metric_keeps_its_first_value(rng):
    rows, far = rng.normal(size=(50, 3)), 1e4 * rng.normal(size=(50, 3))
    index = fp.PrototypeIndex(rows, metric="seuclidean")
    index.add(far), index.remove(range(50))
    expected = fp.nearest(rows, far, 2, metric="seuclidean", V=rows.var(axis=0))
    np.testing.assert_allclose(index.nearest(rows, 2).distances, expected.distances, rtol=1e-12)


def test_rows_far_outside_the_codes_get_codes_of_their_own(rng, engine):
    rows = rng.normal(size=(1500, 12))
    rows[1300:] = 1e7 + 1e-3 * rows[1300:]
    index = fp.PrototypeIndex(rows[:1300])
    index.nearest(rows[:3])
    index.add(rows[1300:])
    queries = rows[1280:1320] + 1e-4
    assert_same(index.nearest(queries, 3), directly(fp.nearest, queries, rows, 3))


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_a_distant_segment_is_searched_only_where_it_must_be(rng, metric):
    rows = rng.normal(size=(240, 4)) + 1e3 * (np.arange(240) >= 200)[:, None]
    index = fp.PrototypeIndex(rows[:200], metric=metric)
    index.add(rows[200:])
    with fp.record_plans() as plans:
        index.nearest(rows[195:207], 3), index.within(rows[195:207], 1)
    assert {(plan.prototypes, plan.queries) for plan in plans} == {(200, 5), (40, 7)}
    # These are between the two, beyond both, or want more rows than the nearer has.
    queries = np.vstack([np.linspace(-900, 1900, 57)[:, None].repeat(4, 1), rows[195:207]])
    for k in (3, 201):
        assert_same(index.nearest(queries, k), fp.nearest(queries, rows, k, metric=metric))
    assert_same(index.within(queries, 999), fp.within(queries, rows, 999, metric=metric))


def test_added_rows_keep_their_values_whatever_their_type():
    index = fp.PrototypeIndex(np.uint8([[1, 0]]))
    batches = [np.float16([[0.5, 0]]), [[-3, 0]], [[0.1, 0]], scipy.sparse.coo_array([[300, 0]])]
    for batch in batches:
        index.add(batch)
    batches[0][:] = 9  # They were copied.
    assert index.nearest([[0, 0]], 5).distances.tolist() == [[0.1, 0.5, 1, 3, 300]]


def test_added_columns_must_be_the_same():
    index = fp.PrototypeIndex(pd.DataFrame({"a": [0], "b": [1]}))
    with pytest.raises(ValueError, match="Column 0 of rows is 'b'"):
        index.add(pd.DataFrame({"b": [0], "a": [1]}))


def test_a_large_file_stays_on_disk_until_little_of_it_is_left(tmp_path, little_memory):
    np.save(tmp_path / "rows.npy", np.arange(4000.0).reshape(-1, 2))
    with tuning.override(shard_bytes=8000):
        index = fp.PrototypeIndex(np.load(tmp_path / "rows.npy", mmap_mode="r")).prepare(2)
        index.add(-np.ones((900, 2))), index.remove(range(1000))
        assert is_large_file(index._snapshot.parts[0].segment.table.values)
        assert index.nearest([[1900, 1900]], 2).indices.tolist() == [[1000, 1001]]
        index.remove(range(1000, 1990))
        assert index._snapshot.parts[0].segment.table.values.flags.owndata


def test_an_emptied_index_can_be_saved_and_filled_again(index):
    index.remove(index.indices)
    index = pickle.loads(pickle.dumps(index))
    assert index.nearest([[0, 0]], 2, pad=True).indices.tolist() == [[-1, -1]]
    assert index.within([[0, 0]], 9).to_sparse().shape == (1, 110)
    assert index.add([[1, 1]], [5]).tolist() == [110]
    assert index.nearest([[0, 0]], per_class=True).indices.tolist() == [[[110]]]
