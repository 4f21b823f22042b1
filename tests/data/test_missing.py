"""A missing value, in any container, is an error that names its place."""

from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import assert_same, run_code

import fastproto as fp

NUMBERS, TEXT, OTHER = [1, 2, None, 4], ["a", "b", None, "a"], [5, 6, 7, 8]


def _objects(marker):
    return lambda cells: np.array([marker if cell is None else cell for cell in cells], object)


def _masked(cells):
    return np.ma.array([cell or cells[0] for cell in cells], mask=[cell is None for cell in cells])


# Each makes a column from a list, in which None is missing.
ANY_COLUMNS = {
    "list": list,
    "masked": _masked,
    "list with masked": lambda cells: list(_masked(cells)),
    **{f"objects, {m!r}": _objects(m) for m in (None, np.nan, pd.NA, pd.NaT, Decimal("NaN"))},
    "pandas": pd.Series,
    "pandas index": pd.Index,
    "pandas nullable": pd.array,
    "pandas categorical": pd.Categorical,
    "pandas categorical series": lambda cells: pd.Series(cells, dtype="category"),
    "pandas arrow": lambda cells: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(cells))),
    "arrow": pa.array,
    "arrow chunks": lambda cells: pa.chunked_array([cells[:1], cells[1:]]),
    "arrow dictionary": lambda cells: pa.array(cells).dictionary_encode(),
    "arrow dictionary of nulls": lambda cells: pa.array(cells).dictionary_encode("encode"),
    "arrow dictionary chunks": lambda cells: pa.chunked_array([cells]).dictionary_encode(),
    "polars": pl.Series,
}
TEXT_COLUMNS = ANY_COLUMNS | {"polars categorical": lambda c: pl.Series(c, dtype=pl.Categorical)}
if hasattr(getattr(np, "dtypes", None), "StringDType"):
    TEXT_COLUMNS |= {
        f"strings, {marker}": lambda cells, marker=marker: _objects(marker)(cells).astype(
            np.dtypes.StringDType(na_object=marker)
        )
        for marker in (None, np.nan)
    }


def _pandas(dtype):
    return lambda cells: pd.DataFrame({"b": OTHER, "a": pd.Series(cells, dtype=dtype)})


FRAMES = {
    **{f"pandas {t}": _pandas(t) for t in ("category", "Int8", "Float64", "O", "int64[pyarrow]")},
    "pandas sparse": _pandas(pd.SparseDtype(float)),
    "arrow table": lambda cells: pa.table({"b": OTHER, "a": cells}),
    "arrow batch": lambda cells: pa.record_batch({"b": OTHER, "a": cells}),
    "arrow dictionary": lambda cells: pa.table(
        {"b": OTHER, "a": pa.array(cells).dictionary_encode()}
    ),
    "polars": lambda cells: pl.DataFrame({"b": OTHER, "a": cells}),
    "masked": lambda cells: np.ma.column_stack([OTHER, _masked(cells)]),
    "masked rows": lambda cells: list(np.ma.column_stack([OTHER, _masked(cells)])),
    "NaT among objects": lambda c: np.column_stack(
        [OTHER, _objects(np.timedelta64("NaT", "s"))(c)]
    ),
}
X = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize("name", FRAMES)
def test_in_features(name):
    assert_same([fp.sample_mean(FRAMES[name]([1, 2, 3, 4]))], [[6.5, 2.5]])
    with pytest.raises(ValueError, match="X contains .*missing.* at row 2, column 1"):
        fp.sample_mean(FRAMES[name](NUMBERS))


@pytest.mark.parametrize(
    ("make", "cells"),
    [
        *(pytest.param(make, NUMBERS, id=name) for name, make in ANY_COLUMNS.items()),
        *(pytest.param(make, TEXT, id=f"text {name}") for name, make in TEXT_COLUMNS.items()),
    ],
)
def test_in_labels(make, cells):
    whole = [cell or cells[0] for cell in cells]
    assert fp.KNeighborsClassifier(1).fit(X, make(whole)).predict(X).tolist() == whole
    for call in (
        lambda: fp.KNeighborsClassifier().fit(X, make(cells)),
        lambda: fp.MEDClassifier().partial_fit(X, whole, classes=make(cells)),
        lambda: fp.PrototypeIndex(X, make(cells)),
        lambda: fp.leave_one_out(fp.MEDClassifier(), X, make(cells)),
        lambda: fp.distributed.fit(fp.MEDClassifier(), X, make(cells)),
    ):
        with pytest.raises(ValueError, match="(y|classes|labels) contains .*missing.* at row 2"):
            call()


@pytest.mark.parametrize("name", ANY_COLUMNS)
def test_in_weights(name):
    model = fp.MEDClassifier().fit(X, [0] * 4, ANY_COLUMNS[name]([1, 2, 3, 4]))
    assert model.means_.tolist() == [[4, 5]]
    with pytest.raises(ValueError, match=r"sample_weight contains .* at (row 2|position \[2\])"):
        model.fit(X, [0] * 4, ANY_COLUMNS[name](NUMBERS))


def test_in_dask_collections():
    frame = dd.from_pandas(FRAMES["pandas category"](NUMBERS), npartitions=2)
    for features in (frame, da.from_array(FRAMES["masked"](NUMBERS), 2, asarray=False)):
        with pytest.raises(ValueError, match="X contains .*missing.* at row 2, column 1"):
            fp.distributed.fit(fp.MEDClassifier(), features, [0] * 4)
    for labels in (frame["a"], da.from_array(_masked(NUMBERS), 2, asarray=False)):
        with pytest.raises(ValueError, match="y contains .*missing.* at row 2"):
            fp.distributed.leave_one_out(fp.KNeighborsClassifier(1), da.from_array(X, 2), labels)


def test_without_pandas():
    code = """
        import sys
        sys.modules["pandas"] = None
        import fastproto as fp
        for rows, labels in ([[0], [None]], None), ([[0], [1]], ["a", float("nan")]):
            try:
                fp.PrototypeIndex(rows, labels)
            except ValueError as error:
                print("missing" in str(error) and "row 1" in str(error))
    """
    assert run_code(code).split() == ["True", "True"]
