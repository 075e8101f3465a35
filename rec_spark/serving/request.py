"""Convert a request, which is a pandas frame or lists by name, into Arrow columns."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from rec_spark.errors import RecSparkError, listing
from rec_spark.features.keys import id_text

Request: TypeAlias = pd.DataFrame | dict[str, list[Any]]
MAX_ROWS = 5_000_000
_SEQUENCES = (list, tuple, np.ndarray, pd.Series)


def request_columns(request: Request, names: Sequence[str], *, lists: Collection[str] = ()) -> dict[str, pa.Array]:
    """Return the named columns of a request. Those in `lists` may have several values in a row."""
    if missing := [name for name in names if name not in request]:
        raise RecSparkError(f"The request has no {listing(missing)}. The model needs {listing(names)}.")
    if not isinstance(request, dict) and not request.columns.is_unique:
        repeated = set(request.columns[request.columns.duplicated()])
        if ambiguous := [name for name in names if name in repeated]:
            raise RecSparkError(f"The request has more than one column named {listing(ambiguous)}. Give each once.")
    values = {name: request[name] if isinstance(request, dict) else request[name].array for name in names}
    if len(values[names[0]]) == 1:
        cells = {name: column[0] for name, column in values.items()}
        if _holds_columns(cells, lists):
            values = {name: cell if isinstance(cell, _SEQUENCES) else [cell] for name, cell in cells.items()}
    row_count = len(values[names[0]])
    for name, column in values.items():
        if len(column) != row_count:
            raise RecSparkError(
                f"{name} has {len(column)} value(s), but {names[0]} has {row_count}. Give one for each row."
            )
    if row_count > MAX_ROWS:
        raise RecSparkError(
            f"The request has {row_count:,} rows, and the limit is {MAX_ROWS:,}. Use `rec-spark score`."
        )
    return {name: _to_arrow(column, name) for name, column in values.items()}


def _holds_columns(cells: dict[str, Any], lists: Collection[str]) -> bool:
    """Return whether a single row's cells are really whole columns.

    MLflow turns a dict of lists into one row of lists. That shows as a list where a single value belongs.
    """
    scalar_cells = [cell for name, cell in cells.items() if name not in lists]
    if scalar_cells:
        return _has_sequence(scalar_cells)
    return any(isinstance(cell, _SEQUENCES) and _has_sequence(cell) for cell in cells.values())


def _has_sequence(values: Iterable[Any]) -> bool:
    return any(isinstance(value, _SEQUENCES) for value in values)


def _to_arrow(values: Any, name: str) -> pa.Array:
    if isinstance(values, pd.arrays.NumpyExtensionArray):
        values = values.to_numpy()
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # The types are mixed, or an integer exceeds 64 bits. As text, each value still means the same id or number.
        if _has_sequence(values):
            return pa.array([_list_as_text(row, name) for row in values], pa.list_(pa.string()))
        return pa.array([_value_as_text(value, name) for value in values], pa.string())
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _list_as_text(row: Any, name: str) -> list[str | None] | None:
    if isinstance(row, _SEQUENCES):
        return [_value_as_text(value, name) for value in row]
    if pd.isna(row):
        return None
    raise RecSparkError(f"{name} mixes lists with single values such as {row!r}.")


def _value_as_text(value: Any, name: str) -> str | None:
    if type(value) in (str, int):
        return str(value)
    try:
        return id_text(pa.array([value], from_pandas=True), name)[0].as_py()
    except pa.ArrowException:
        raise RecSparkError(f"{name} holds a {type(value).__name__}, which is neither text nor a number.") from None
