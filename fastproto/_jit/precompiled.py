"""The machine code that was compiled when the package was built.

It has a folder for each target, whose name includes a hash of all the package's source. So code
that was built from other sources is never found. That hash needs no version of Python, NumPy or
Numba, unlike the disk cache's key, and any edit at all changes it.
"""

import functools
import hashlib
import platform
from pathlib import Path

from fastproto._jit import compat

PACKAGE = Path(__file__).parents[1]
ROOT = PACKAGE / "_precompiled"


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")):
        digest.update(name.encode() + hashlib.sha256((PACKAGE / name).read_bytes()).digest())
    return digest.hexdigest()[:20]


def folder_for(target_name: str) -> Path:
    system = f"{platform.system()}-{platform.machine()}".lower()
    return ROOT / f"{system}-{target_name}-{_source_hash()}"


def has_code_for(target_name: str) -> bool:
    """Always False under settings that change the code, such as NUMBA_BOUNDSCHECK."""
    return ROOT.is_dir() and compat.has_default_settings() and folder_for(target_name).is_dir()


def failure() -> str:
    """What the build had to say, if it could not compile."""
    path = ROOT / "failure.txt"
    return path.read_text(encoding="utf-8") if path.is_file() else ""
