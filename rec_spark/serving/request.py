"""From what MLflow hands a model to Arrow columns."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from rec_spark.errors import RecSparkError, listing
from rec_spark.features.keys import id_text

MAX_ROWS = 5_000_000
_SEQUENCES = (list, tuple, np.ndarray, pd.Series)


def request_columns(request: pd.DataFrame, names: Sequence[str], *, lists: Collection[str] = ()) -> dict[str, pa.Array]:
    """The named columns of a request. Those in `lists` may have several values in a row."""
    if missing := [name for name in names if name not in request.columns]:
        raise RecSparkError(f"The request has no {listing(missing)}. The model needs {listing(names)}.")
    if not request.columns.is_unique:
        repeated = set(request.columns[request.columns.duplicated()])
        if ambiguous := [name for name in names if name in repeated]:
            raise RecSparkError(f"The request has more than one column named {listing(ambiguous)}. Give each once.")
    values: dict[str, Any] = {name: request[name].array for name in names}
    if len(request) == 1:
        cells = {name: column[0] for name, column in values.items()}
        if _holds_columns(cells, lists):
            values = {name: cell if isinstance(cell, _SEQUENCES) else [cell] for name, cell in cells.items()}
    rows = len(values[names[0]])
    for name, column in values.items():
        if len(column) != rows:
            raise RecSparkError(f"{name} has {len(column)} value(s), but {names[0]} has {rows}. Give one for each row.")
    if rows > MAX_ROWS:
        raise RecSparkError(f"The request has {rows:,} rows, and the limit is {MAX_ROWS:,}. Use `rec-spark score`.")
    return {name: _to_arrow(column, name) for name, column in values.items()}


def _holds_columns(cells: dict[str, Any], lists: Collection[str]) -> bool:
    """MLflow turns a dict of lists into one row of lists. A list where one value belongs gives that away."""
    if single := [cell for name, cell in cells.items() if name not in lists]:
        return any(isinstance(cell, _SEQUENCES) for cell in single)
    return any(isinstance(cell, _SEQUENCES) and any(isinstance(x, _SEQUENCES) for x in cell) for cell in cells.values())


def _to_arrow(values: Any, name: str) -> pa.Array:
    if isinstance(values, pd.arrays.NumpyExtensionArray):
        values = values.to_numpy()
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Mixed types, or an integer beyond 64 bits. As text, each value still means the same id or number.
        if any(isinstance(value, _SEQUENCES) for value in values):
            return pa.array([_texts(row, name) for row in values], pa.list_(pa.string()))
        return pa.array([_text(value, name) for value in values], pa.string())
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _texts(row: Any, name: str) -> list[str | None] | None:
    if isinstance(row, _SEQUENCES):
        return [_text(value, name) for value in row]
    if pd.isna(row):
        return None
    raise RecSparkError(f"{name} mixes lists with single values such as {row!r}.")


def _text(value: Any, name: str) -> str | None:
    if type(value) in (str, int):
        return str(value)
    try:
        return id_text(pa.array([value], from_pandas=True), name)[0].as_py()
    except pa.ArrowException:
        raise RecSparkError(f"{name} holds a {type(value).__name__}, which is neither text nor a number.") from None
