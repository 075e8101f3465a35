"""Lists of ids in the shapes that they come in: nested, or written out as text."""

import ast
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError

VECTOR_ADVICE = "An array of floats belongs in features.vector."

_ELEMENT = re.compile(r"""\s*(?:u?('(?:[^'\\]|\\.)*')|("(?:[^"\\]|\\.)*")|([^,\[\]]+))""")
_NUMBERS = re.compile(r"[-+\d.e\s]+")
_DECIMAL = re.compile(r"[-+]?\d*\.\d*[1-9]\d*(e[-+]?\d+)?")
_NULLS = ("", "None", "null", "nan", "NaN")


def is_list(value_type: pa.DataType) -> bool:
    return pa.types.is_list(value_type) or pa.types.is_large_list(value_type) or pa.types.is_fixed_size_list(value_type)


def flattened(lists: pa.Array) -> pa.Array:
    """Return one list for each row, however deeply the row's lists are nested."""
    while is_list(lists.type.value_type):
        inner = lists.flatten()
        lists = pa.LargeListArray.from_arrays(_offsets(inner)[_offsets(lists)], inner.flatten())
    return lists


def refuse_decimals(ids: pa.Array, column: str) -> None:
    if pa.types.is_floating(ids.type):
        numbers = ids.to_numpy(zero_copy_only=False)
        if (decimals := numbers[np.abs(numbers - np.floor(numbers)) > 0]).size:
            raise _decimal_error(decimals[0], column)


def parsed_lists(text: pa.StringArray, column: str, separator: str) -> pa.Array:
    """Split each text at the separator or, if Python, NumPy, JSON or Spark wrote a list there, into its elements.

    Decimals are refused, unless `column` is empty.
    """
    if not pc.any(pc.starts_with(text, "[")).as_py():
        return pc.split_pattern(text, separator)
    coded = text.dictionary_encode()
    lists = [_elements(value, column, separator) for value in coded.dictionary.to_pylist()]
    return pa.array(lists, pa.list_(pa.string())).take(coded.indices)


def _elements(text: str, column: str, separator: str) -> list[str]:
    if not (text.startswith("[") and text.endswith("]")):
        return text.split(separator)
    elements = []
    for single_quoted, double_quoted, unquoted in _ELEMENT.findall(text):
        if quoted := single_quoted or double_quoted:
            elements.append(_unescaped(quoted))
        elif separator.strip() and separator in unquoted:
            # The brackets belong to the ids, as in `[a]|[b]`.
            return text.split(separator)
        elif _NUMBERS.fullmatch(unquoted):
            if column and (decimal := next(filter(_DECIMAL.fullmatch, unquoted.split()), None)):
                raise _decimal_error(decimal, column)
            elements += unquoted.split()
        elif unquoted.strip() not in _NULLS:
            elements.append(unquoted)
    return elements


def _unescaped(quoted: str) -> str:
    if "\\" not in quoted:
        return quoted[1:-1]
    try:
        return json.loads(quoted) if quoted.startswith('"') else ast.literal_eval(quoted)
    except (ValueError, SyntaxError):
        return quoted[1:-1]


def _offsets(lists: pa.Array) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())])


def _decimal_error(number: object, column: str) -> RecSparkError:
    return RecSparkError(f"{column} holds numbers such as {number}, but features.multi_hot is for ids. {VECTOR_ADVICE}")


def flat_values(lists: pa.Array, value_type: pa.DataType) -> tuple[np.ndarray, pa.Array]:
    """Return the row of each value of a column of lists, and the values. The column may be all null."""
    if not is_list(lists.type):
        return np.empty(0, np.int64), pa.array([], value_type)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return np.repeat(np.arange(len(lists)), lengths), lists.flatten().cast(value_type)


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def lists_of(rows: np.ndarray, values: pa.Array, row_count: int) -> pa.Array:
    """Return a list for each row. This is the inverse of `flat_values`."""
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(row_count + 1)).astype(np.int32), values)
