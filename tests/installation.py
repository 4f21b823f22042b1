"""A copy of the package that a test may edit, and run in a process of its own."""

import shutil
import textwrap
from pathlib import Path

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
        ignore = shutil.ignore_patterns("__pycache__", "_precompiled")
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
        return list(self.root.rglob("_jit/**/fill_*.kernel"))

    def run(self, after_import="", path=None, program=PROGRAM, **environment):
        home = {"HOME": self.root / "home", "XDG_CACHE_HOME": self.root / "home"}
        settings = home | {"NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": 1} | environment
        return run_code(program, path or self.root, after_import, **settings).strip()
