"""The build hook, which compiles kernels into the package. pyproject.toml has everything else.

This file is both the build backend and, when setuptools runs it, the setup script.
FASTPROTO_PRECOMPILE is 0 to compile nothing, or `all` for every kernel and target.
"""

import contextlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from setuptools import Distribution, build_meta, setup
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

SCOPE = os.environ.get("FASTPROTO_PRECOMPILE", "").strip() or "common"
if SCOPE not in ("0", "common", "all"):
    raise SystemExit(f"FASTPROTO_PRECOMPILE must be 0, common or all, not {SCOPE!r}.")
# Debugging settings are for the shell that has them, and must not reach the installed code.
_NOT_INHERITED = (
    *("FASTPROTO_VECTOR_BITS", "NUMBA_BOUNDSCHECK", "NUMBA_DEBUGINFO", "NUMBA_DISABLE_JIT"),
    *("NUMBA_LOOP_VECTORIZE", "NUMBA_OPT", "NUMBA_SLP_VECTORIZE"),
)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """Compiling imports the package, so it needs what that does. An editable install does not."""
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [] if SCOPE == "0" else project["dependencies"]
    return build_meta.get_requires_for_build_wheel(config_settings) + needed


def _precompile(root: Path) -> None:
    command = [sys.executable, "-B", "-m", "fastproto._jit.build"] + ["all"] * (SCOPE == "all")
    inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    if SCOPE == "all":
        inherited.pop("FASTPROTO_TARGET", None)
    with tempfile.TemporaryDirectory() as cache:  # By default the cache is inside the package.
        environment = {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": "1"} | inherited
        subprocess.run(command, cwd=root, env=environment, check=True)


def _report_failure(package: Path, error: Exception) -> None:
    message = (
        "fastproto could not precompile its kernels, so each will compile on first use. "
        f"Install with `pip install -v` to see why. ({error})"
    )
    print(message, file=sys.stderr)
    # Pip hides a successful build's output. So tell the terminal, and let the package say it too.
    with contextlib.suppress(OSError), open("CON" if os.name == "nt" else "/dev/tty", "w") as tty:
        print(f"\n{message}", file=tty)
    (package / "_precompiled").mkdir(exist_ok=True)
    (package / "_precompiled" / "failure.txt").write_text(message, encoding="utf-8")


class BuildWithKernels(build_py):
    def run(self) -> None:
        if self.editable_mode:
            super().run()
            return
        package = Path(self.build_lib, "fastproto").resolve()
        shutil.rmtree(package, ignore_errors=True)  # An earlier build may have left files there.
        super().run()
        if SCOPE == "0":
            return
        try:
            _precompile(package.parent)
        except (OSError, subprocess.CalledProcessError) as error:
            if SCOPE == "all":  # A wheel for others must contain every kernel.
                raise
            _report_failure(package, error)


class WithMachineCode(Distribution):
    def has_ext_modules(self) -> bool:
        return SCOPE != "0"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The code suits one system and architecture. It names no version of any library."""
        system = super().get_tag()[2]
        if SCOPE != "0" and sys.platform == "darwin":  # Python itself may be `universal2`.
            system = f"macosx_11_0_{platform.machine()}"
        elif SCOPE == "all" and system.startswith("linux_"):
            system = system.replace("linux", "manylinux_2_17")
        return "py3", "none", system


if __name__ == "__main__":
    commands = {"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython}
    setup(cmdclass=commands, distclass=WithMachineCode)
