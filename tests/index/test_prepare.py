"""After `prepare`, no search compiles or builds. A new process has compiled nothing by chance."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from support import PROCESSORS, assert_same, directly, run_code

import fastproto as fp
from fastproto._jit import tuning
from fastproto._search.shards import Shards

WATCHING = """
    import contextlib, gc, numpy as np, scipy.sparse, fastproto as fp
    from fastproto._jit.routines import Routine
    from fastproto._jit.target import Target
    from fastproto._jit.tuning import TUNING
    from fastproto._search.shards import Shards

    builds, build, random = [], Shards._build, np.random.default_rng(0)
    def counted(shards, rows, plan, run):
        is_large = shards.is_reused and len(shards) > 5000
        if not plan.engine.builds_nothing or (is_large and shards.metric.copies_rows):
            builds.append(plan.engine.name)
        return build(shards, rows, plan, run)
    Shards._build = counted
    compile_it = Routine.compile
    Routine.compile = lambda routine: builds.append(routine.symbol) or compile_it(routine)

    @contextlib.contextmanager
    def no_stall():
        before = len(builds)
        yield
        assert not builds[before:], builds[before:]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "metric"),
    [
        ("random.normal(size=(60_000, 128)).astype('f4')", "euclidean"),
        ("random.normal(size=(30_000, 128))[np.maximum(0, np.arange(-9000, 30_000))]", "cosine"),
        ("random.random((200_000, 3))", "manhattan"),
        ("scipy.sparse.random(9_000, 999, density=0.02, random_state=0).tocsr()", "cosine"),
    ],
)
def test_an_index_never_stalls(rows, metric):
    code = f"""
    X = {rows}
    y = np.minimum(random.geometric(0.3, X.shape[0]), 20)
    TUNING.plan_for = Target.of("x86_64", ["ssse3", "avx2", "avx512bw", "avx512vnni"])
    index = fp.PrototypeIndex(X, y, metric={metric!r}).prepare(10, batch_size=9)
    assert builds
    for n_added in (0, 5, 3000, X.shape[0]):
        new = index.add(X[:n_added] * 3, y[:n_added])
        index.remove(index.indices[: n_added // 3])
        n_given = index.indices[-1] + 1
        with no_stall():
            for call in range(80):
                count, k = (1, 2, 3, 9)[call % 4], (10, 1, 7)[call % 3]
                queries = X[call : call + count] * (1e4 if call % 7 == 0 else 1)
                index.nearest(queries, k)
                mask = random.random(n_given) < (0.5, 0.03, 0.002)[call % 3]
                index.nearest(queries, k, where=mask, pad=True)
                index.nearest(queries, k, same_label=[1 + call % 20] * count, pad=True)
                index.nearest(queries, k, other_label=y[:count], where=mask, pad=True)
    """
    run_code(WATCHING + code)


@pytest.mark.slow
def test_no_estimator_stalls():
    code = """
    X, y = random.normal(size=(30_000, 32)).astype("f4"), np.arange(30_000) % 3
    models = [
        fp.KNeighborsClassifier().fit(X[:500], y[:500]),
        fp.KNeighborsClassifier().fit(X, y),
        fp.KNeighborsRegressor().fit(X, y),
        fp.NearestNeighbors().fit(X),
        fp.RadiusNeighborsTransformer(radius=5).fit(X),
        *(fp.MEDClassifier(kind).fit(X, y) for kind in ("mean", "nearest", "k_nearest")),
        fp.GaussianClassifier().fit(X, y),
        fp.CDWClassifier(2, max_iter=1).fit(X[:500], y[:500]),
        fp.Whitener().fit(X),
    ]
    for model in models:
        assert model.prepare(batch_size=6) is model
        names = "predict", "predict_proba", "decision_function", "transform", "kneighbors"
        with no_stall():
            for call in range(70):
                for name in names:
                    getattr(model, name, len)(random.normal(size=(1 + call % 6, 32)))
    """
    run_code(WATCHING + code)


@pytest.fixture
def builds(monkeypatch):
    names, build = [], Shards._build

    def counted(shards, rows, plan, run):
        names.extend([] if plan.engine.builds_nothing else [plan.engine.name])
        return build(shards, rows, plan, run)

    monkeypatch.setattr(Shards, "_build", counted)
    with tuning.override(plan_for=PROCESSORS["AVX-512 VNNI"]):
        yield names


def test_it_builds_at_once_what_calls_would_build_later(rng, builds):
    rows = rng.normal(size=(60_000, 256)).astype("f4")
    unprepared = fp.PrototypeIndex(rows)
    unprepared.nearest(rows[:1], 10)
    assert not builds
    for _ in range(300):
        unprepared.nearest(rows[:1], 10)
    late, index = builds.pop(), fp.PrototypeIndex(rows).prepare()
    with fp.record_plans() as plans:
        found = index.nearest(rows[:1], 10)
    assert builds[-1] == plans[0].engine == late
    assert_same(found, directly(fp.nearest, rows[:1], rows, 10))


def test_threads_share_one_build(rng, builds):
    rows, together = rng.random((50_000, 3)), threading.Barrier(8)
    index = fp.PrototypeIndex(rows)

    def search(at):
        together.wait()
        with fp.use_engine("tree"):
            return index.nearest(rows[at : at + 1]).indices.item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(search, range(8))) == list(range(8))
    assert builds == ["tree"]


def test_a_row_that_has_no_neighbour_does_not_stop_it():
    model = fp.RadiusNeighborsClassifier(0.1, metric="cosine").fit([[0, 0], [1, 0]], [0, 1])
    assert model.prepare(2).predict([[5, 0]]) == 1
    assert fp.NearestNeighbors().fit([[0], [1]]).prepare().kneighbors([[1]], 1, False) == 1


def test_an_estimator_must_be_fitted_first():
    with pytest.raises(NotFittedError):
        fp.KNeighborsClassifier().prepare()
    listed = fp.NearestNeighbors(n_neighbors=1, metric="precomputed").fit(np.zeros((2, 2)))
    assert listed.prepare() is listed
