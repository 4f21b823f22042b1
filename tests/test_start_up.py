"""Compiling, and the disk cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_code

import fastproto as fp

COUNTED = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from numba.core import event
    with event.install_recorder("numba:compile") as compiled:
        import fastproto as fp
        assert fp.__file__.startswith(sys.argv[1])
        assert "sklearn" not in sys.modules
        fp.MEDClassifier, fp.CDWClassifier, fp.Whitener
        assert not compiled.buffer
        assert fp.sample_mean([[1.0], [2.0]], n_jobs=1) == 1.5
    print(bool(compiled.buffer))
"""


@pytest.fixture
def install(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(fp.__file__).parent, tmp_path / "fastproto", ignore=ignore)


def compiles(install, **environment):
    return run_code(COUNTED, install.parent, NUMBA_CACHE_DIR="", **environment).strip() == "True"


def test_the_cache_survives_a_race_and_notices_an_edit_to_a_callee(install):
    with ThreadPoolExecutor() as pool:
        assert any(list(pool.map(compiles, [install] * 2)))
    assert not compiles(install)
    with (install / "_kernels" / "rows.py").open("a") as source:
        source.write("# An edit.\n")
    assert compiles(install)


def test_no_writable_folder(install, tmp_path):
    # Files stand in the way, because permissions would not stop root.
    (blocked := install / "_runtime" / "__pycache__").touch()
    assert compiles(install, HOME=blocked, XDG_CACHE_HOME=blocked)
    assert not list(tmp_path.rglob("*.nbi"))


def test_warm_up_leaves_nothing_to_compile():
    code = """
        import gc, numpy as np, fastproto as fp
        from fastproto._runtime.parallel import Kernel
        def signatures():
            kernels = (each for each in gc.get_objects() if type(each) is Kernel)
            return {k._work.__name__: len(k.launcher.signatures) for k in kernels}
        fp.warm_up()
        before = signatures()
        assert all(before.values()), before
        X, y = np.random.default_rng(0).normal(size=(3000, 5)).astype("f4"), np.arange(3000) % 2
        X.flags.writeable = False
        fp.furthest(None, X[:, ::2], 3, metric="minkowski", p=3)
        fp.PrototypeIndex(X, y, metric="seuclidean").nearest(X[:1], per_class=True)
        fp.pairwise_distances(fp.Whitener().fit_transform(X[:9]).astype("f4"))
        for model in (*map(fp.MEDClassifier, ["mean", "nearest", "furthest", "k_nearest"]),
                      fp.MICDClassifier("pooled"), fp.CDWClassifier(2, learn_prototypes=True)):
            fp.leave_one_out(model, X, y), model.fit(X, y).class_distances(X)
        fp.KNeighborsClassifier(weights="distance").fit(X, y).predict_proba(X)
        print([name for name, count in signatures().items() if count != before[name]])
    """
    assert run_code(code).strip() == "[]"


def test_show_config(capsys):
    fp.show_config()
    facts = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert facts["fastproto"] == fp.__version__
    assert {"numba", "processor", "threads", "cache"} < set(facts)
