"""From a sparse matrix in any format to checked, canonical CSR. The caller's is never changed.

SciPy's conversions trust a matrix's indices, and its checks rewrite a matrix's attributes. So the
checks come first, on a new object that shares the arrays. No cached flag is believed.
"""

import sys
from typing import Any

import numpy as np

_COMPRESSED = ("csr", "csc", "bsr")


SparseRows = Any  # A SciPy `csr_array`. SciPy is slow to import, and dense calls do without it.


def is_sparse(data: Any) -> bool:
    """SciPy is slow to import, and has made no matrix unless it has been imported."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(data)


def as_scipy(data: Any) -> Any:
    """Sparse data as SciPy has it, or None if it is not sparse or its gaps do not mean zero."""
    if is_sparse(data):
        return data
    if hasattr(data, "to_scipy_sparse") and data.ndim == 2:  # The usual blocks of a Dask array.
        return data.to_scipy_sparse()
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(data, pandas.DataFrame):
        return None
    kinds = set(data.dtypes)
    sparse = [kind for kind in kinds if isinstance(kind, pandas.SparseDtype)]
    plain = [kind.subtype if isinstance(kind, pandas.SparseDtype) else kind for kind in kinds]
    if not sparse or any(pandas.isna(kind.fill_value) or kind.fill_value for kind in sparse):
        return None
    if not all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in plain):
        return None
    is_uniform = len(kinds) == 1
    return (data if is_uniform else data.astype(pandas.SparseDtype(np.float64, 0))).sparse.to_coo()


def _checked_twin(matrix: Any) -> Any:
    import scipy.sparse

    shape = matrix.shape
    kind = getattr(scipy.sparse, f"{matrix.format}_array")
    if matrix.format in _COMPRESSED:
        twin = kind((matrix.data, matrix.indices, matrix.indptr), shape)
        twin.check_format(full_check=True)
        if twin.indptr[-1] <= 0 and twin.indptr.any():  # SciPy skips a matrix that looks empty.
            raise ValueError("indptr must be a non-decreasing sequence")
        return twin
    if matrix.format == "coo":
        return kind((matrix.data, (matrix.row, matrix.col)), shape)
    if matrix.format == "dia":
        return kind((matrix.data, matrix.offsets), shape)
    if matrix.format == "lil":
        lengths = [*map(len, matrix.rows)]
        if len(lengths) != shape[0] or lengths != [*map(len, matrix.data)]:
            raise ValueError("rows and data must have the same lengths")
        return _checked_twin(matrix.tocsr())
    return _checked_twin(matrix.tocoo())


def checked(matrix: Any, name: str) -> Any:
    """A 2-D matrix with the same entries, whose indices are safe to follow."""
    try:
        return _checked_twin(matrix)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} is a malformed sparse matrix: {error}.") from error


def _summed_in_order(matrix: Any) -> Any:
    """Adds repeated entries in the order that `toarray` does, which a sort need not keep."""
    import scipy.sparse

    triples = matrix.tocoo()
    order = np.lexsort((triples.col, triples.row))
    starts = np.searchsorted(triples.row[order], np.arange(matrix.shape[0] + 1))
    rows = scipy.sparse.csr_array((triples.data[order], triples.col[order], starts), matrix.shape)
    rows.sum_duplicates()
    return rows


def as_canonical(matrix: Any, name: str) -> Any:
    """A CSR array whose rows have ascending columns and no stored zero. It may share memory."""
    twin = checked(matrix, name)
    rows = twin.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    if rows.nnz < twin.nnz and rows.dtype.kind == "f":
        rows = _summed_in_order(twin)
    if (rows.data == 0).any():
        rows = rows.copy()
        rows.eliminate_zeros()
    return rows
