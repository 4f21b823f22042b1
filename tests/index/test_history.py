"""After any history, an index answers as the oracle does, and as a new one over its live rows."""

import contextlib
import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from live_oracle import ListIndex, best
from support import NORM_ENGINES, as_lists, assert_same, directly

import fastproto as fp
from fastproto._jit import tuning

SEEDS = st.integers(0, 2**32)
FILTERS = st.sets(st.sampled_from(["mask", "indices", "same_label", "other_label"]), max_size=3)
# The engine, and the metric and kind of rows that it is tried on.
SETUPS = {
    "planned": (None, "euclidean", "dense"),
    "planned, sparse": (None, "manhattan", "sparse"),
    **{name: (name, "euclidean", "dense") for name in NORM_ENGINES},
    "bits": ("bits", "jaccard", "bits"),
    "terms": ("terms", "braycurtis", "dense"),
    "inverted": ("inverted", "euclidean", "sparse"),
}
# Each of these compiles filtered kernels of its own.
SLOW_SETUPS = ("planned, sparse", "bits", "terms", "inverted")


class History(RuleBasedStateMachine):
    """Rows are small whole numbers, so there are many ties, and the oracle's are exact."""

    metric = kind = None

    def rows(self, random, count):
        rows = random.integers(0, 2 if self.kind == "bits" else 5, (count, 6))
        return rows * (random.random(rows.shape) < 0.25) if self.kind == "sparse" else rows

    def given(self, rows):
        return scipy.sparse.csr_array(rows) if self.kind == "sparse" else rows

    @initialize(seed=SEEDS, count=st.sampled_from([1, 30, 120]))
    def start(self, seed, count):
        random = np.random.default_rng(seed)
        rows, labels = self.rows(random, count), random.choice(list("bcd"), count)
        self.index = fp.PrototypeIndex(self.given(rows.astype("u1")), labels, metric=self.metric)
        self.oracle = ListIndex(rows, labels, self.metric)

    @rule(seed=SEEDS, count=st.sampled_from([0, 1, 3, 20]), offset=st.sampled_from([0, 0, -9000]))
    def add(self, seed, count, offset):
        random = np.random.default_rng(seed)
        rows, labels = self.rows(random, count), random.choice(["a", "c", "longer"], count)
        rows = rows + offset * (self.kind != "bits") * (rows != 0)
        given = self.given(rows) if seed % 2 else rows
        assert self.index.add(given, labels).tolist() == self.oracle.add(rows, labels)

    @rule(seed=SEEDS, share=st.sampled_from([0.03, 0.1, 0.2, 0.5, 1]))
    def remove(self, seed, share):
        live = self.index.indices
        chosen = live[np.random.default_rng(seed).random(len(live)) < share]
        self.index.remove(chosen[::-1])
        self.oracle.remove(chosen.tolist())

    @rule()
    def save_and_load(self):
        self.index = pickle.loads(pickle.dumps(self.index))

    @invariant()
    def has_the_live_rows(self):
        assert self.index.indices.tolist() == list(self.oracle.rows)
        assert len(self.index) == len(self.oracle.rows)
        assert self.index.classes.tolist() == self.oracle.classes

    def ask(self, seed, names, is_self):
        """The queries and filters for the index, and the oracle's pairs."""
        random, given, plain = np.random.default_rng(seed), {}, {}
        queries = None if is_self else self.rows(random, random.choice([1, 9]))
        if names & {"mask", "indices"}:
            mask = random.random(self.oracle.n_given) < random.choice([0.05, 0.5, 0.9])
            given["where"] = mask if "mask" in names else np.flatnonzero(mask)[::-1]
            plain["where"] = set(np.flatnonzero(mask).tolist())
        for name in sorted(names & {"same_label", "other_label"}):
            count = len(self.index) if is_self else len(queries)
            given[name] = plain[name] = random.choice(["a", "b", "c", "unknown"], count)
        return None if is_self else self.given(queries), given, self.oracle.pairs(queries, **plain)

    @rule(
        seed=SEEDS,
        names=FILTERS,
        is_self=st.booleans(),
        gathers=st.sampled_from([None, False, True]),
        k=st.sampled_from([1, 4, 40]),
        sign=st.sampled_from([1, -1]),
    )
    def search(self, seed, names, is_self, gathers, k, sign):
        queries, filters, pairs = self.ask(seed, names, is_self)
        search, labels = self.index.nearest if sign > 0 else self.index.furthest, self.oracle.labels
        radius = {"jaccard": 0.5, "braycurtis": 0.25}.get(self.metric, 4)
        with tuning.override(gathers=gathers):
            found = search(queries, k, pad=True, **filters)
            by_class = search(queries, 2, per_class=True, pad=True, **filters)
            matches = self.index.within(queries, radius, **filters)
            counts = self.index.count_within(queries, radius, **filters)
        assert_pairs(found, [best(each, k, sign) for each in pairs])
        expected = [
            [best([p for p in each if labels[p[1]] == c], 2, sign) for c in self.oracle.classes]
            for each in pairs
        ]
        assert_pairs(by_class, expected)
        near = [[index for distance, index in each if distance <= radius] for each in pairs]
        assert not pairs or as_lists(matches)[1] == near
        assert counts.tolist() == [*map(len, near)]

    @precondition(lambda self: len(self.oracle.rows) > 3)
    @rule(seed=SEEDS)
    def equals_a_new_index(self, seed):
        queries = self.rows(np.random.default_rng(seed), 5)
        rows = np.array(list(self.oracle.rows.values()))
        new = fp.PrototypeIndex(self.given(rows), metric=self.metric)
        distances, places = directly(new.nearest, queries, 3)
        assert_same(self.index.nearest(queries, 3), [distances, self.index.indices[places]])


def assert_pairs(found, expected):
    expected = np.array(expected, float).reshape(*found.indices.shape, 2)
    np.testing.assert_array_equal(found.indices, expected[..., 1])
    np.testing.assert_allclose(found.distances, expected[..., 0], rtol=1e-14)


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in SLOW_SETUPS else name
        for name in SETUPS
    ],
)
def test_any_history(setup):
    engine, metric, kind = SETUPS[setup]
    machine = type("Machine", (History,), {"metric": metric, "kind": kind})
    with contextlib.ExitStack() as stack:
        # Segments of any size then keep their removed rows, and few are merged.
        stack.enter_context(tuning.override(small_segment_bytes=0, gives_up=engine is None))
        stack.enter_context(fp.use_engine(engine))
        plans = stack.enter_context(fp.record_plans())
        options = settings(max_examples=settings().max_examples // 2, stateful_step_count=14)
        run_state_machine_as_test(machine, settings=options)
    ran = {plan.engine for plan in plans}
    # Another engine makes the furthest searches that `clusters` cannot.
    assert engine is None or ran == {engine} or (engine == "clusters" and engine in ran)
