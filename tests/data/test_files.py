"""A model never follows a mapped file that changes, and never dies of one that shrinks."""

import os
import pickle

import joblib
import numpy as np
import pytest
from saved import answers
from support import assert_same

import fastproto as fp
from fastproto import distributed as fpd
from fastproto._jit import run, tuning

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows locks a mapped file")

ROWS, OTHERS = np.random.default_rng(0).normal(size=(2, 300, 4))
LABELS, QUERIES = np.arange(300) % 2, ROWS[:5] + 0.1
HOLDERS = {
    "index": lambda X: fp.PrototypeIndex(X, LABELS),
    "kNN": lambda X: fp.KNeighborsClassifier().fit(X, LABELS),
    "listed": lambda X: fp.NearestNeighbors(metric="russellrao").fit(X),
    "MED": lambda X: fp.MEDClassifier("k_nearest").fit(X, LABELS),
    "CDW": lambda X: fp.CDWClassifier(max_iter=1).fit(X, LABELS),
    "calibrated": lambda X: fp.CalibratedClassifier(fp.MEDClassifier("nearest")).fit(X, LABELS),
}
every_holder = pytest.mark.parametrize("holder", HOLDERS)


def _edit_one_cell(path, rows):
    np.load(path, mmap_mode="r+")[7, 1] = 5


CHANGES = {
    "overwritten": lambda path, rows: np.save(path, OTHERS),
    "shrunk": lambda path, rows: os.truncate(path, 0),
    "edited": _edit_one_cell,
}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    os.utime(tmp_path / "rows.npy", (0, 0))  # So that a change within one clock tick shows.
    with tuning.override(shard_bytes=8000):  # The file then counts as a large one.
        yield tmp_path / "rows.npy"


@every_holder
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_fits_in_memory_is_copied(path, holder, change):
    model = HOLDERS[holder](rows := np.load(path, mmap_mode="r"))
    CHANGES[change](path, rows)
    assert_same(answers(model, QUERIES), answers(HOLDERS[holder](ROWS), QUERIES))


@every_holder
@pytest.mark.parametrize("change", CHANGES)
def test_a_larger_file_is_an_error_once_it_has_changed(path, little_memory, holder, change):
    model = HOLDERS[holder](rows := np.load(path, mmap_mode="r"))
    assert_same(answers(model, QUERIES), answers(HOLDERS[holder](ROWS), QUERIES))
    CHANGES[change](path, rows)
    calls = [lambda: answers(model, QUERIES), lambda: pickle.dumps(model), model.prepare]
    calls += [model.kneighbors] if hasattr(model, "kneighbors") else []
    calls += [lambda: model.remove(0), model.nearest] if holder == "index" else []
    for call in calls:
        with pytest.raises(ValueError, match="rows.npy has changed"):
            call()
    if holder != "index":
        assert_same(
            answers(model.fit(ROWS, LABELS), QUERIES), answers(HOLDERS[holder](ROWS), QUERIES)
        )


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_an_edit_through_the_map_itself(path, little_memory, mode):
    index = fp.PrototypeIndex(rows := np.load(path, mmap_mode=mode))
    rows[7, 1] = 5
    with pytest.raises(ValueError, match="has changed"):
        index.nearest(QUERIES)


def test_a_new_file_under_the_same_name_changes_nothing(path, little_memory):
    index = fp.PrototypeIndex(np.load(path, mmap_mode="r"))
    np.save(other := path.with_name("other.npy"), OTHERS)
    other.replace(path)
    assert_same(index.nearest(QUERIES), fp.nearest(QUERIES, ROWS))


def test_a_change_during_a_call_gives_no_answer(path, little_memory, monkeypatch):
    index = fp.PrototypeIndex(np.load(path, mmap_mode="r"), LABELS)
    monkeypatch.setattr(run.Run, "__enter__", lambda self: _edit_one_cell(path, None) or self)
    with pytest.raises(ValueError, match="has changed"):
        index.nearest(QUERIES, per_class=True)


def test_results_that_are_computed_later(path, little_memory):
    rows = np.load(path, mmap_mode="r")
    lazy = fpd.nearest(QUERIES, rows).indices
    result = fp.leave_one_out(fp.MEDClassifier("nearest"), rows, LABELS)
    assert_same([lazy.compute()], [fp.nearest(QUERIES, ROWS).indices])
    os.truncate(path, 0)
    for call in (lazy.compute, lambda: result.margins):
        with pytest.raises(ValueError, match="has changed"):
            call()


@every_holder
def test_a_model_can_be_saved_over_the_file_that_it_was_mapped_from(path, holder):
    joblib.dump(expected := HOLDERS[holder](ROWS), path)
    model = joblib.load(path, mmap_mode="r")
    if holder == "index":
        assert_same(*(each.add(OTHERS[:9], LABELS[:9]) for each in (model, expected)))
    joblib.dump(model, path)
    for each in (model, joblib.load(path)):
        assert_same(answers(each, QUERIES), answers(expected, QUERIES))


@every_holder
def test_a_larger_saved_model_stays_mapped_and_is_watched(path, little_memory, holder):
    joblib.dump(HOLDERS[holder](ROWS), path)
    model = joblib.load(path, mmap_mode="r")
    os.truncate(path, 0)
    with pytest.raises(ValueError, match="has changed"):
        answers(model, QUERIES)
