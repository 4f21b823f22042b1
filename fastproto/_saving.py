"""The format number that every saved model carries."""

from collections.abc import Callable
from typing import Any

from fastproto._data.sparse_formats import is_sparse

# Format 2 added each class's lows and highs to its moments, and keeps one scatter for a pooled
# model. `Moments` reads both formats, so a state from format 1 needs no change.
# Format 3 added sparse rows and sums. They are saved as plain arrays, under the key `_CSR`.
# Format 4 saves an index as segments. `_index/saving.py` reads the earlier form too.
FORMAT = 4
_CSR = "CSR data, indices, indptr and shape"


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A state after `change` has been applied to it, and to each thing in its dicts and tuples."""
    value = change(value)
    if type(value) is dict:
        return {key: _changed(each, change) for key, each in value.items()}
    return tuple(_changed(each, change) for each in value) if type(value) is tuple else value


def _as_arrays(value: Any) -> Any:
    """So that a saved model does not depend on how SciPy pickles its own classes."""
    if is_sparse(value) and type(value).__name__ == "csr_array":
        return {_CSR: (value.data, value.indices, value.indptr, value.shape)}
    return value


def _from_arrays(value: Any) -> Any:
    if type(value) is dict and _CSR in value:
        import scipy.sparse

        return scipy.sparse.csr_array(value[_CSR][:3], value[_CSR][3])
    return value


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, **_changed(state, _as_arrays)}


def opened(state: dict[str, Any]) -> dict[str, Any]:
    """A saved state as today's format has it."""
    if state["format"] > FORMAT:
        raise ValueError(
            f"This model was saved in format {state['format']}, and this release of fastproto "
            f"reads formats up to {FORMAT}. Upgrade fastproto to open it."
        )
    return {key: _changed(value, _from_arrays) for key, value in state.items() if key != "format"}
