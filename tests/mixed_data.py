"""Tables of every column type, as Python rows for the oracle and in each table library."""

import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

LIBRARIES = ("pandas", "polars", "arrow")
SIZES = ["small", "medium", "large", "huge"]  # An order that is not the alphabet's.
_START = datetime.datetime(2020, 1, 1)

# From a small integer to a cell.
CELLS = {
    "float": lambda at: at * 0.37 - 1,
    "int": lambda at: at * 1000,
    "constant": lambda at: 7.0 + (at > 4),  # Only queries reach 8.
    "boolean": lambda at: at % 2 == 0,
    "text": lambda at: "abcdefgh"[at],
    "category": lambda at: "zyxwvuts"[at],
    "ordered": lambda at: SIZES[at % 4],
    "date": lambda at: _START.date() + datetime.timedelta(days=40 * at),
    "time": lambda at: _START + datetime.timedelta(hours=7 * at),
    "zoned": lambda at: (_START + datetime.timedelta(hours=at)).replace(tzinfo=datetime.UTC),
    "duration": lambda at: datetime.timedelta(seconds=90 * at),
}


def _pandas_column(kind, cells, unit):
    if kind in ("category", "ordered"):
        order = SIZES if kind == "ordered" else [*"stuvwxyz"][:: 1 if unit == "us" else -1]
        return pd.Series(pd.Categorical(cells, order, ordered=kind == "ordered"))
    types = {"int": "Int64", "boolean": "boolean", "text": "string", "date": object}
    types |= {"time": f"M8[{unit}]", "zoned": f"datetime64[{unit}, Asia/Tokyo]"}
    return pd.Series(cells, dtype=(types | {"duration": f"m8[{unit}]"}).get(kind, float))


def _polars_column(kind, cells, unit):
    types = {"int": pl.Int64, "boolean": pl.Boolean, "text": pl.String, "date": pl.Date}
    types |= {"category": pl.Categorical, "ordered": pl.Enum(SIZES), "time": pl.Datetime(unit)}
    types |= {"zoned": pl.Datetime(unit, "UTC"), "duration": pl.Duration(unit)}
    return pl.Series(values=cells, dtype=types.get(kind, pl.Float64))


def _arrow_column(kind, cells, unit):
    if kind == "category":
        return pa.array(cells, pa.string()).dictionary_encode()
    if kind == "ordered":
        ranks = pa.array([cell and SIZES.index(cell) for cell in cells], pa.int8())
        return pa.DictionaryArray.from_arrays(ranks, SIZES, ordered=True)
    types = {"int": pa.int64(), "boolean": pa.bool_(), "text": pa.string(), "date": pa.date32()}
    types |= {"time": pa.timestamp(unit), "zoned": pa.timestamp(unit, "America/New_York")}
    return pa.array(cells, (types | {"duration": pa.duration(unit)}).get(kind, pa.float64()))


class Mixed(NamedTuple):
    kinds: list
    rows: list

    @classmethod
    def drawn(cls, random, kinds, count, gaps=0.2, n_values=5):
        def cell(kind):
            return None if random.random() < gaps else CELLS[kind](int(random.integers(n_values)))

        return cls(kinds, [[cell(kind) for kind in kinds] for _ in range(count)])

    @property
    def orders(self):
        return {at: SIZES for at, kind in enumerate(self.kinds) if kind == "ordered"}

    def held_by(self, library, unit="us"):
        make_column, make_table = {
            "pandas": (_pandas_column, pd.DataFrame),
            "polars": (_polars_column, pl.DataFrame),
            "arrow": (_arrow_column, pa.table),
        }[library]
        columns = zip(self.kinds, np.array(self.rows, object).T.tolist(), strict=True)
        return make_table(
            {
                f"{kind}{at}": make_column(kind, cells, unit)
                for at, (kind, cells) in enumerate(columns)
            }
        )
