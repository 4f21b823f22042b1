"""The format number that every saved model carries."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto._data import pandas_values
from fastproto._data.column_types import ColumnType
from fastproto._data.files import MappedFile, is_large_file, memmap_behind, must_stay_mapped
from fastproto._data.sparse_formats import is_sparse

# Format 2 added each class's lows and highs to its moments, and keeps one scatter for a pooled
# model. `Moments` reads both formats, so a state from format 1 needs no change.
# Format 3 added sparse rows and sums. They are saved as plain arrays, under the key `_CSR`.
# Format 4 saves an index as segments. `_index/snapshot.py` reads the earlier form too.
# Format 5 added optional keys: the names of priors and of outputs, calibration weights, and the
# setting that tells today's "auto" regulariser from the one that older models keep.
# Format 6 added the optional key "factors", for a `PrototypeClassifier` that has learned matrices.
# Format 7 added the optional key "types", for rows under Gower's distance. It stores pandas's
# objects, `csr_matrix` and `RandomState` as plain values.
FORMAT = 7
# Format 1 names the index's class by this module.
_MOVED_CLASSES = {("fastproto.search", "PrototypeIndex"): "fastproto.index"}
_CSR = "CSR data, indices, indptr and shape"
_CSR_MATRIX = "CSR matrix's data, indices, indptr and shape"
_COLUMN_TYPE = "column kind, categories and ranks"
_OBJECTS = "objects and their shape"
_RANDOM_STATE = "RandomState's bit generator and state"


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A state after `change` has been applied to it, and to each thing in its containers."""
    value = change(value)
    if type(value) is dict:
        return {key: _changed(each, change) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_changed(each, change) for each in value)
    return value


def _as_plain(value: Any) -> Any:
    """Store another library's object as plain values, so that no model depends on its pickles."""
    if is_sparse(value) and value.format == "csr":
        key = _CSR_MATRIX if type(value).__name__ == "csr_matrix" else _CSR
        return {key: (value.data, value.indices, value.indptr, value.shape)}
    if isinstance(value, ColumnType):
        return {_COLUMN_TYPE: tuple(value)}
    if isinstance(value, np.random.RandomState):  # NumPy 1 cannot read NumPy 2's pickle of it.
        return {_RANDOM_STATE: value.get_state(legacy=False)}
    if isinstance(value, np.ndarray) and value.dtype == object:
        kinds = set(map(type, value.flat))
        has_own = any(kind.__module__.startswith("pandas") or kind is tuple for kind in kinds)
        return {_OBJECTS: (value.ravel().tolist(), value.shape)} if has_own else value
    return pandas_values.taken_apart(value)


def _from_plain(value: Any) -> Any:
    """The inverse, for a value whose parts have been restored."""
    if type(value) is not dict or len(value) != 1:
        return value
    ((key, parts),) = value.items()
    if key in (_CSR, _CSR_MATRIX):
        import scipy.sparse

        kind = scipy.sparse.csr_array if key == _CSR else scipy.sparse.csr_matrix
        return kind(parts[:3], parts[3])
    if key == _COLUMN_TYPE:
        return ColumnType(*parts)
    if key == _RANDOM_STATE:
        random = np.random.RandomState(getattr(np.random, parts["bit_generator"])())
        random.set_state(parts)
        return random
    if key == _OBJECTS:
        return np.fromiter(parts[0], object, len(parts[0])).reshape(parts[1])
    return pandas_values.put_together(value)


def _restored(value: Any) -> Any:
    if type(value) is dict:
        value = {key: _restored(each) for key, each in value.items()}
    elif type(value) in (tuple, list):
        value = type(value)(map(_restored, value))
    return _from_plain(value)


def _off_the_file(value: Any) -> Any:
    """`joblib.load` may map arrays from the saved file, which the next `dump` overwrites."""
    is_mapped = isinstance(value, np.ndarray) and memmap_behind(value) is not None
    return np.array(value) if is_mapped and not must_stay_mapped(value, value.itemsize) else value


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, **_changed(state, _as_plain)}


def opened(state: dict[str, Any]) -> dict[str, Any]:
    """A saved state as today's format has it."""
    if state["format"] > FORMAT:
        raise ValueError(
            f"This model was saved in format {state['format']}, and this release of fastproto "
            f"reads formats up to {FORMAT}. Upgrade fastproto to open it."
        )
    state = {key: value for key, value in state.items() if key != "format"}
    return _restored(_changed(state, _off_the_file))


def mapped_files(state: dict[str, Any]) -> tuple[MappedFile, ...]:
    """A watch on the file behind each array that has stayed mapped."""
    files = []

    def note(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.ndim == 2 and is_large_file(value):
            files.append(MappedFile(value))
        return value

    _changed(state, note)
    return tuple(files)


def finder_of_moved_classes(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module in which saved models look for a class that has since moved."""

    def find(name: str) -> Any:
        if (module, name) not in _MOVED_CLASSES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MOVED_CLASSES[module, name]), name)

    return find
