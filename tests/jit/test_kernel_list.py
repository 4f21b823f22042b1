"""The list of kernels, and compiling from it. The manual's examples are checked as they run."""

import importlib
import pkgutil

import numpy as np
import pytest
from support import run_code

import fastproto as fp
from fastproto._jit import kernel_list
from fastproto._jit.parallel import Kernel
from fastproto._jit.signatures import TupleType
from fastproto._metrics.catalogue import BUILT_IN


def test_every_kernel_is_listed():
    names = (each.name for each in pkgutil.walk_packages(fp.__path__, "fastproto."))
    members = (each for name in names for each in vars(importlib.import_module(name)).values())
    kernels = {each.name.removeprefix("fastproto.") for each in members if type(each) is Kernel}
    listed = kernel_list.everything()
    assert kernels == {each.name for each in listed if isinstance(each.key, TupleType)}
    assert len({each.routine.symbol for each in listed}) == len(listed)


def test_each_listed_record_has_all_its_fields():
    def check(kind):
        if isinstance(kind, TupleType):
            assert kind.cls is tuple or len(kind.fields) == len(kind.cls._fields), kind.cls
            for field in kind.fields:
                check(field)

    for listed in kernel_list.everything():
        check(listed.key)


@pytest.mark.parametrize("definition", BUILT_IN, ids=lambda each: each.name)
def test_warm_up_compiles_a_metrics_own_kernels_and_no_others(monkeypatch, definition):
    asked = []
    monkeypatch.setattr("fastproto.runtime.compile_missing", lambda each, _: asked.extend(each))
    fp.warm_up([definition.name])
    rows = np.random.default_rng(0).random((9, 2))
    options = {"W": [1, 2]} if definition.name == "weighted" else {}
    own = type(
        fp.PrototypeIndex(rows, metric=definition.name, **options)._snapshot.schema.metric.exact
    )
    direct = (each.key.fields[0] for each in asked if each.name.endswith("_search_directly"))
    metrics = {job.fields[0].cls for job in direct}
    assert own in metrics
    assert len(metrics) <= 4  # The norms', the class weights', and at most two for bits.


def test_an_unlisted_signature_is_noticed(rng, only_listed_kernels):
    from fastproto._dense.votes import least_column

    least_column(rng.random((100, 3), np.float32), 1)
    assert only_listed_kernels.pop() == "fastproto._dense.votes._least_columns: (f4[2], int, i8[1])"


COMMON_CALLS = """
    import numpy as np, scipy.sparse, fastproto as fp
    from fastproto._jit import tuning
    from fastproto._jit.routines import Routine

    def refuse(routine):
        raise AssertionError(f"{routine.symbol} was compiled.")

    def searches(X, metrics, filters):
        y = np.arange(X.shape[0]) % 3
        for metric in metrics:
            index = fp.PrototypeIndex(X, y, metric=metric)
            fp.pairwise_distances(X[:3], X, metric=metric)
            for engine in None, *fp.ENGINES:
                for queries in X[:1], X[:20], X[:400], None:
                    for where in (None, y > 0)[: 1 + filters]:
                        with fp.use_engine(engine), tuning.override(gathers=False):
                            index.nearest(queries, 3, where=where)
                            index.furthest(queries, 30, where=where)
                            index.nearest(queries, per_class=True, where=where, pad=True)
                            index.within(queries, 0.01, where=where)

    def estimators(X, groups):
        y = np.arange(len(X)) % 3
        for model in (
            fp.KNeighborsClassifier(),
            fp.KNeighborsClassifier(weights="distance", metric="cosine"),
            *map(fp.MEDClassifier, ["mean", "nearest", "furthest", "k_nearest"]),
            fp.MEDClassifier(metric="mahalanobis"),
            *map(fp.GaussianClassifier, ["full", "diagonal", "pooled"]),
            fp.MICDClassifier(),
            fp.CDWClassifier(max_iter=1),
            fp.CDWClassifier(2, learn_prototypes=True, max_iter=1),
            fp.PrototypeClassifier(max_iter=1),
            fp.LocalHullClassifier(),
        ):
            fp.leave_one_out(model, X, y, groups=groups).margins
            model.fit(X, y).predict(X), model.predict(X[:1])
        fp.CalibratedClassifier(fp.MEDClassifier()).fit(X, y).predict_proba(X)
        fp.KNeighborsRegressor().fit(X, y).predict(X), fp.Whitener().fit_transform(X)
        fp.nearest(None, np.zeros((600, 2))), fp.edit(X, y), fp.k_centers(X, 99)
        fp.KNeighborsClassifier(class_weight="balanced").fit(X, y).predict(X)
        fp.LocalOutlierFactor().fit(X), fp.KernelDensity().fit(X).score(X)
        fp.NearestCentroid().fit(X, y).predict_proba(X)
        fp.NeighborhoodComponentsAnalysis(max_iter=1).fit_transform(X, y)

    X = np.random.default_rng(0).random((700, 5))
"""


@pytest.mark.slow
def test_after_warm_up_no_common_call_compiles():
    code = """
    fp.warm_up()
    Routine.compile = refuse
    for dtype in "f8", "f4", "u1", "i8":
        rows = (X * 200).astype(dtype)
        rows.flags.writeable = False
        searches(rows, ["euclidean", "manhattan", "cosine", "correlation", "mahalanobis"], False)
        estimators(rows, None)
    """
    run_code(COMMON_CALLS + code)


@pytest.mark.slow
def test_the_groups_of_a_pip_install_serve_filters_and_the_inner_product():
    code = """
    from fastproto._jit.build import COMMON_GROUPS
    assert COMMON_GROUPS == ("inner_product", "filters", "nan_euclidean", "gower")
    fp.warm_up(["inner_product", "nan_euclidean", "gower"], filters=True)
    Routine.compile = refuse
    searches(X, ["euclidean", "inner_product"], True)
    estimators(X, np.arange(700) // 100)
    fp.condense(X, np.arange(700) % 3)
    """
    run_code(COMMON_CALLS + code)


@pytest.mark.slow
def test_after_warm_up_no_sparse_or_bit_search_compiles():
    code = """
    fp.warm_up(["jaccard"], sparse=True)
    Routine.compile = refuse
    searches(X.round(), ["hamming", "jaccard"], False)
    searches(scipy.sparse.random(700, 300, 0.01, "csr", random_state=0), ["cosine", "l2"], False)
    """
    run_code(COMMON_CALLS + code)


def test_several_processes_compile_for_one_that_has_no_cache(tmp_path):
    code = """
        import numpy as np
        from numba.core import event
        from fastproto._data.table import in_range
        from fastproto._jit import bulk, kernel_list

        with event.install_recorder("numba:compile") as compiled:
            bulk.compile_missing(kernel_list.helpers()[:6], workers=2)
            print(in_range(np.full((300, 300), np.nan), 1), len(compiled.buffer))
    """
    (blocked := tmp_path / "file").touch()
    assert run_code(code, NUMBA_CACHE_DIR=blocked).split() == ["False", "0"]


def test_every_listed_kernel_can_be_cached():
    """A record whose Python methods lead to a kernel, say, would be compiled in every process."""
    for routine in {each.name: each.routine for each in kernel_list.everything()}.values():
        assert routine._cached._paths, routine.symbol
