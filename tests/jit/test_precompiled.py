"""Code that comes with the package is only ever an optimisation."""

import os
import shutil
import subprocess
import sys

import pytest
from installation import Installation
from support import ROOT

from fastproto._jit import code_files, target

BUILD = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from fastproto._jit import build, kernel_list
    wanted = "_map_rows", "LAUNCHER"
    build.build([each for each in kernel_list.everything() if each.name.endswith(wanted)])
"""
# Prints a product's bits, the target, and whether Numba compiled anything.
PROGRAM = """
    import hashlib, sys
    sys.path.insert(0, sys.argv[1])
    import numpy as np
    from numba.core import event
    from fastproto._dense.tiles import LinearMap
    from fastproto._jit import target
    rows = np.random.default_rng(0).normal(size=(50, 20))
    with event.install_recorder("numba:compile") as compiled:
        bits = hashlib.sha256(LinearMap(rows, rows[0])(rows, 1)).hexdigest()
    print(bits, target.NAME, "compiled" if compiled.buffer else "loaded")
"""


class Built(Installation):
    def build(self, **environment):
        self.run(program=BUILD, NUMBA_CACHE_DIR=self.root / "build cache", **environment)

    def outcome(self, **environment):
        """With an empty disk cache."""
        shutil.rmtree(cache := self.root / "cache", ignore_errors=True)
        return self.run(program=PROGRAM, NUMBA_CACHE_DIR=cache, **environment).split()

    def kernel_file(self):
        (path,) = self.root.glob("fastproto/_precompiled/*/map_rows_*")
        return path


@pytest.fixture(scope="module")
def _original(tmp_path_factory):
    original = Built(tmp_path_factory.mktemp("built"))
    original.build()
    bits, name, source = original.outcome()
    assert (name, source) == (target.NAME, "loaded")
    return original.root / "fastproto" / "_precompiled", bits


@pytest.fixture
def built(_original, tmp_path):
    """A copy in another place, with the bits that its precompiled code gives."""
    copy = Built(tmp_path)
    shutil.copytree(_original[0], tmp_path / "fastproto" / "_precompiled")
    copy.bits = _original[1]
    return copy


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 3] ^= 1
    path.write_bytes(contents)


FAULTS = {
    "missing": lambda built: built.kernel_file().unlink(),
    "damaged": lambda built: flip_a_bit(built.kernel_file()),
    "cut short": lambda built: os.truncate(built.kernel_file(), 500),
    "from other sources": lambda built: built.edit("_dense/tiles.py", "+ 8", "+ 9"),
    "needs an unknown symbol": lambda built: code_files.write(
        path := built.kernel_file(), b"no_such_helper " + code_files.read(path)
    ),
}


def test_it_survives_a_move(built):
    assert built.outcome() == [built.bits, target.NAME, "loaded"]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_compiler_gives_the_same_bits_in_place_of_bad_code(built, fault):
    FAULTS[fault](built)
    assert built.outcome() == [built.bits, target.NAME, "compiled"]


def test_a_debugging_setting_is_not_overruled(built):
    assert built.outcome(NUMBA_BOUNDSCHECK=1) == [built.bits, target.NAME, "compiled"]


@pytest.mark.skipif(len(target.INSTRUCTION_SETS) < 2, reason="this architecture has one target")
def test_code_for_instructions_that_the_processor_lacks_is_not_run(tmp_path):
    built, generic = Built(tmp_path), {"NUMBA_CPU_NAME": "generic"}
    expected = built.outcome(**generic)
    best = next(iter(target.INSTRUCTION_SETS))
    built.build(FASTPROTO_TARGET=best)
    assert built.outcome(**generic) == expected == [expected[0], "generic", "compiled"]
    folder = built.kernel_file().parent  # Not even under the name of a target that it can run.
    folder.rename(folder.with_name(folder.name.replace(best, "generic")))
    assert built.outcome(**generic) == expected


@pytest.mark.parametrize(
    ("runnable", "has_code", "expected"),
    [
        ("avx512 avx2 generic", "avx512 avx2 generic", "avx512"),
        ("avx512 avx2 generic", "avx2", "avx2"),  # An image from an older machine.
        ("avx512 avx2 generic", "generic", "avx512"),
        ("avx2 generic", "amx avx512", "avx2"),
        ("generic", "avx2", "generic"),
    ],
)
def test_the_choice_of_target(monkeypatch, runnable, has_code, expected):
    monkeypatch.setattr(target, "RUNNABLE", runnable.split())
    monkeypatch.setattr(target.compat, "chosen_cpu_flags", lambda: None)
    monkeypatch.delenv("FASTPROTO_TARGET", raising=False)
    assert target._choose(has_code.split().__contains__) == expected


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(target, "RUNNABLE", ["another"])
    with pytest.raises(RuntimeError, match="this processor can run only"):
        target.require_support()


@pytest.mark.parametrize(("scope", "succeeds"), [("", True), ("0", True), ("all", False)])
def test_the_build_hook_when_compiling_fails(tmp_path, scope, succeeds):
    Installation(tmp_path).edit(
        "_jit/build.py", "import os\n", "raise ImportError('no compiler')\n"
    )
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", "import setup; print(setup.build_wheel('dist'))"],
        cwd=tmp_path,
        env=os.environ | {"FASTPROTO_PRECOMPILE": scope},
        capture_output=True,
        text=True,
        start_new_session=True,  # Away from the terminal, which the hook writes to.
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    assert ("no compiler" in done.stderr) == (scope != "0")
    assert ("will compile on first use" in done.stderr) == (scope == "")
    if succeeds:
        (wheel,) = tmp_path.glob("dist/*-py3-none-*.whl")
        assert wheel.stem.endswith("-any") == (scope == "0")
        assert (b"_precompiled/failure.txt" in wheel.read_bytes()) == (scope == "")
        assert b"kernels.toml" in wheel.read_bytes()
