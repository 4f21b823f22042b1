"""Compiling, and the disk cache."""

import os
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_code

import fastproto as fp

KERNEL = """
    import numpy as np
    from fastproto._jit.parallel import Kernel
    from fastproto._data.added.callee import number

    @Kernel
    def _fill(task, worker, out):
        out[0] = number() + {offset}

    def answer():
        _fill(1, 1, out := np.zeros(1, np.int64))
        return int(out[0])
"""
CALLEE = """
    from fastproto._jit.compiling import inline

    @inline
    def number():
        return {number}
"""
# Prints each kernel's answer, and whether anything was compiled.
PROGRAM = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from numba.core import event
    from fastproto._data.added import first, second
    assert first.__file__.startswith(sys.argv[1])
    exec(sys.argv[2])
    with event.install_recorder("numba:compile") as compiled:
        print(first.answer(), second.answer(), "compiled" if compiled.buffer else "cached")
"""


class Installation:
    """A copy of the package, with two kernels of one name in a subfolder."""

    def __init__(self, root):
        self.root, self.added = root, root / "fastproto" / "_data" / "added"
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(fp.__file__).parent, root / "fastproto", ignore=ignore)
        self.added.mkdir(parents=True)
        (self.added / "__init__.py").touch()
        (self.added / "first.py").write_text(textwrap.dedent(KERNEL.format(offset=0)))
        (self.added / "second.py").write_text(textwrap.dedent(KERNEL.format(offset=100)))
        self.set_number(1)

    def set_number(self, number):
        (self.added / "callee.py").write_text(textwrap.dedent(CALLEE.format(number=number)))

    def edit(self, file, old, new):
        path = self.root / "fastproto" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def cached_files(self):
        return list(self.root.rglob("*.kernel"))

    def run(self, after_import="", path=None, **environment):
        home = {"HOME": self.root / "home", "XDG_CACHE_HOME": self.root / "home"}
        settings = home | {"NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": 1} | environment
        return run_code(PROGRAM, path or self.root, after_import, **settings).strip()


@pytest.fixture
def installed(tmp_path):
    return Installation(tmp_path)


def test_kernels_of_one_name_survive_a_race_and_notice_an_edit_to_a_callee(installed):
    with ThreadPoolExecutor() as pool:
        assert "1 101 compiled" in list(pool.map(installed.run, ["", ""]))
    assert installed.run() == "1 101 cached"
    installed.set_number(2)
    assert installed.run() == "2 102 compiled"


def test_racing_processes_compile_each_kernel_once(installed):
    # A slow disk keeps the first process compiling until the others have started.
    log_saves = (
        "import pathlib, time; write = pathlib.Path.write_bytes\n"
        "def slowly(path, data): print('saved'); time.sleep(1); write(path, data)\n"
        "pathlib.Path.write_bytes = slowly"
    )
    with ThreadPoolExecutor() as pool:
        assert " ".join(pool.map(installed.run, [log_saves] * 3)).count("saved") == 2


def test_edits_that_cannot_change_the_code_compile_nothing(installed):
    installed.run()
    installed.edit("_data/added/callee.py", "    return", '    """A docstring."""\n\n    return')
    installed.edit("_data/added/first.py", "@Kernel", "UNUSED = 3  # A comment.\n@Kernel")
    installed.edit("_data/table.py", "LARGEST_VALUE = 1e300", "LARGEST_VALUE = 1e200")
    assert installed.run(PYTHONHASHSEED=1) == "1 101 cached"


INDIRECT = """
from typing import NamedTuple
from numba import types
from fastproto._data.added import constants
from fastproto._jit.compiling import inline
from fastproto._jit.ir import emitted
from fastproto._jit.compiling import record_method

@record_method
def value(record): ...

def adding(step):
    return emitted(types.int64)(lambda e, start, extra=1000: start + (step + extra))

add = adding(100)

class Record(NamedTuple):
    start: int = 10

    @inline
    def value(self):
        return add(self.start) + constants.TABLE[0]

@inline
def number():
    return value(Record(10))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "answer"),
    [
        ("_data/added/constants.py", "(1,", "(2,", 1112),
        ("_data/added/callee.py", "adding(100)", "adding(200)", 1211),
        ("_data/added/callee.py", "extra=1000", "extra=2000", 2111),
        ("_data/added/callee.py", "start) + constants", "start) - constants", 1109),
        ("_jit/ir.py", '_arithmetic("add"', '_arithmetic("sub"', -1089),
    ],
)
def test_an_edit_is_noticed_however_the_kernel_reaches_it(installed, file, old, new, answer):
    (installed.added / "constants.py").write_text("TABLE = (1, 5)")
    (installed.added / "callee.py").write_text(INDIRECT)
    assert installed.run() == "1111 1211 compiled"
    assert len(installed.cached_files()) == 2
    installed.edit(file, old, new)
    assert installed.run() == f"{answer} {answer + 100} compiled"


def test_an_edit_after_the_import_does_not_poison_the_cache(installed):
    edit = (
        "from pathlib import Path; callee = Path(first.__file__).with_name('callee.py'); "
        "callee.write_text(callee.read_text().replace('return 1', 'return 2'))"
    )
    assert installed.run(edit) == "1 101 compiled"
    assert installed.run() == "2 102 compiled"


def test_a_zipped_package_with_no_home_and_then_upgraded(installed, tmp_path_factory):
    def zipped():
        return shutil.make_archive(folder / "package", "zip", installed.root, "fastproto")

    folder = tmp_path_factory.mktemp("zip")
    (blocked := folder / "file").touch()
    assert installed.run(path=zipped(), HOME=blocked, XDG_CACHE_HOME=blocked) == "1 101 compiled"
    assert installed.run(path=zipped()) == "1 101 compiled"
    assert installed.run(path=zipped()) == "1 101 cached"
    installed.set_number(2)
    assert installed.run(path=zipped()) == "2 102 compiled"


def test_unoptimised_code_is_kept_apart(installed):
    assert installed.run(NUMBA_OPT=0) == "1 101 compiled"
    assert installed.run() == "1 101 compiled"


def test_damaged_files_are_mended(installed):
    installed.run()
    first, second = installed.cached_files()
    whole = first.read_bytes(), second.read_bytes()
    flipped = whole[1][:-999] + bytes([whole[1][-999] ^ 1]) + whole[1][-998:]
    for damaged in (b"", flipped), (whole[1], whole[1][: len(whole[1]) // 2]):
        first.write_bytes(damaged[0]), second.write_bytes(damaged[1])
        assert installed.run() == "1 101 compiled"
    assert installed.run() == "1 101 cached"


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_warm_cache_needs_no_writing_and_a_full_disk_leaves_nothing_behind(installed):
    no_room = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    )
    assert installed.run(no_room) == "1 101 compiled"
    assert not list(installed.root.rglob("_fill-*"))
    installed.run()
    read_only = (
        "import pathlib\n"
        "def refuse(*arguments, **options): raise PermissionError\n"
        "pathlib.Path.mkdir = pathlib.Path.write_bytes = refuse"
    )
    assert installed.run(read_only) == "1 101 cached"
    assert all(
        path.stat().st_mode & 0o044 == 0o044 & ~_umask() for path in installed.cached_files()
    )


def _umask():
    os.umask(mask := os.umask(0))
    return mask


def test_importing_compiles_nothing():
    code = """
        import sys
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            import fastproto as fp
            print("sklearn" in sys.modules)
            fp.MEDClassifier, fp.CDWClassifier, fp.Whitener
        print(bool(compiled.buffer))
    """
    assert run_code(code).split() == ["False", "False"]


def test_no_writable_folder(installed):
    # Files stand in the way, because permissions would not stop root.
    (installed.root / "fastproto" / "_jit" / "__pycache__").touch()
    (installed.root / "home").touch()
    assert installed.run() == "1 101 compiled"
    assert not installed.cached_files()


@pytest.mark.slow
def test_warm_up_leaves_nothing_to_compile():
    code = """
        import gc, numpy as np, scipy.sparse, fastproto as fp
        from fastproto._jit.parallel import Kernel
        def signatures():
            kernels = (each for each in gc.get_objects() if type(each) is Kernel)
            return {k.name: len(k.launcher.signatures) for k in kernels}
        fp.warm_up(["inner_product", "haversine", "jaccard"], sparse=True)
        before = signatures()
        assert all(before.values()), [name for name in before if not before[name]]
        for kernel in (each for each in gc.get_objects() if type(each) is Kernel):
            store = kernel.launcher._cache._store
            assert all(map(store.load, kernel.launcher.signatures)), f"{kernel.name} is not cached"
        X, y = np.random.default_rng(0).normal(size=(3000, 5)).astype("f4"), np.arange(3000) % 2
        X.flags.writeable = False
        fp.furthest(None, X[:, ::2], 3, metric="minkowski", p=3)
        fp.PrototypeIndex(X, y, metric="seuclidean").nearest(X[:1], per_class=True)
        fp.pairwise_distances(fp.Whitener().fit_transform(X[:9]).astype("f4"))
        for model in (*map(fp.MEDClassifier, ["mean", "nearest", "furthest", "k_nearest"]),
                      fp.MICDClassifier("pooled"), fp.CDWClassifier(2, learn_prototypes=True)):
            fp.leave_one_out(model, X, y), model.fit(X, y).class_distances(X)
        fp.KNeighborsClassifier(weights="distance").fit(X, y).predict_proba(X)
        fp.RadiusNeighborsRegressor(9, metric="correlation").fit(X, y).predict(X[:9])
        fp.count_within(None, X, 0.3), fp.furthest(X, X, metric="inner_product")
        text = scipy.sparse.csr_array(X * (X > 1.5))
        fp.MEDClassifier(metric="manhattan").fit(text, y).predict(text), fp.furthest(text, text)
        print([name for name, count in signatures().items() if count != before[name]])
    """
    assert run_code(code, OMP_NUM_THREADS=1).strip() == "[]"


@pytest.mark.slow
def test_warm_up_with_filters():
    code = """
        import numpy as np, fastproto as fp
        from numba.core import event
        fp.warm_up(filters=True)
        X, y = np.random.default_rng(0).normal(size=(90_000, 5)), np.arange(90_000) % 2
        index = fp.PrototypeIndex(X, y)
        index.remove(7)
        with event.install_recorder("numba:compiler_lock") as compiling:
            for count in (1, 30, 3000):
                index.nearest(X[:count], 3), index.count_within(X[:count], 1, other_label=y[:count])
        print(len(compiling.buffer))
    """
    assert run_code(code).strip() == "0"


def test_show_config(capsys):
    fp.show_config()
    facts = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert facts["fastproto"] == fp.__version__
    assert {"numba", "processor", "threads", "cache"} < set(facts)
