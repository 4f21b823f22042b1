"""Compiling, and the disk cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from installation import Installation
from support import run_code

import fastproto as fp


@pytest.fixture
def installed(tmp_path):
    return Installation(tmp_path)


def test_kernels_of_one_name_survive_a_race_and_notice_an_edit_to_a_callee(installed):
    with ThreadPoolExecutor() as pool:
        assert "1 101 compiled" in list(pool.map(installed.run, ["", ""]))
    assert installed.run() == "1 101 cached"
    installed.set_number(2)
    assert installed.run() == "2 102 compiled"


@pytest.mark.slow
def test_racing_processes_compile_each_kernel_once(installed):
    # A slow disk keeps the first process compiling until the others have started. The third file is
    # the launcher's.
    log_saves = (
        "import pathlib, time; write = pathlib.Path.write_bytes\n"
        "def slowly(path, data): print('saved'); time.sleep(1); write(path, data)\n"
        "pathlib.Path.write_bytes = slowly"
    )
    with ThreadPoolExecutor() as pool:
        assert " ".join(pool.map(installed.run, [log_saves] * 3)).count("saved") == 3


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
    return emitted(types.int64)(lambda e, start, extra=1000: (start | 0) + (step + extra))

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
        ("_jit/ir.py", '_arithmetic("or_")', '_arithmetic("and_")', 1101),
    ],
)
@pytest.mark.slow
def test_an_edit_is_noticed_however_the_kernel_reaches_it(installed, file, old, new, answer):
    (installed.added / "constants.py").write_text("TABLE = (1, 5)")
    (installed.added / "callee.py").write_text(INDIRECT)
    assert installed.run() == "1111 1211 compiled"
    assert len(installed.cached_files()) == 2
    installed.edit(file, old, new)
    assert installed.run() == f"{answer} {answer + 100} compiled"


@pytest.mark.slow
def test_an_edit_after_the_import_does_not_poison_the_cache(installed):
    edit = (
        "from pathlib import Path; callee = Path(first.__file__).with_name('callee.py'); "
        "callee.write_text(callee.read_text().replace('return 1', 'return 2'))"
    )
    assert installed.run(edit) == "1 101 compiled"
    assert installed.run() == "2 102 compiled"


@pytest.mark.slow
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


@pytest.mark.slow
def test_damaged_files_are_mended(installed):
    installed.run()
    first, second = installed.cached_files()
    whole = first.read_bytes(), second.read_bytes()
    flipped = whole[1][:-99] + bytes([whole[1][-99] ^ 1]) + whole[1][-98:]
    for damaged in (b"", flipped), (whole[1], whole[1][: len(whole[1]) // 2]):
        first.write_bytes(damaged[0]), second.write_bytes(damaged[1])
        assert installed.run() == "1 101 compiled"
    assert installed.run() == "1 101 cached"


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
@pytest.mark.slow
def test_a_warm_cache_needs_no_writing_and_a_full_disk_leaves_nothing_behind(installed):
    no_room = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    )
    assert installed.run(no_room) == "1 101 compiled"
    assert not list(installed.root.rglob("fill_*"))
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


def test_show_config(capsys):
    fp.show_config()
    facts = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert facts["fastproto"] == fp.__version__
    assert {"numba", "processor", "target", "threads", "precompiled", "cache"} < set(facts)
