"""Files of machine code, which are written whole and checked before they are run."""

import hashlib
import uuid
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the file's name and its folder's, which say what the code is and is for."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + code).digest()


def read(path: Path) -> bytes | None:
    """None if the file is missing, damaged or in the wrong place."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    code = contents[_DIGEST_BYTES:]
    return code if contents[:_DIGEST_BYTES] == _checksum(path, code) else None


def write(path: Path, code: bytes) -> None:
    """Another process sees all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(_checksum(path, code) + code)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
