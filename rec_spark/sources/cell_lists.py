"""Find the lists of items that a source has in its cells, and give each item a row of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import ORDER_BITS
from rec_spark.features.lists import is_list, is_text, parsed_lists
from rec_spark.lake.columns import column
from rec_spark.lake.splits import EVENT_ORDER
from rec_spark.sources.parsing import FAULT, POSITION
from rec_spark.sources.reader import Source

SAMPLED_ROWS = 5_000
ROW_NUMBER, INDEX = "_rec_spark_row_number", "_rec_spark_index"
BRACKETS = "["
"""Stands for the separator of an array, or of a list that Python, JSON or NumPy wrote."""

_SEPARATORS = ("|", ";", ",", " ")
_ITEM_AND_LABEL = r"^(.+?)[-:=](-?\d+(?:\.\d+)?)$"
_VALUES, _BLOCK = "_rec_spark_values", "_rec_spark_block"

Cells = Mapping[str, pa.Array]


@dataclass(frozen=True)
class CellLists:
    item: str
    separators: dict[str, str]
    """By column: the items, and the lists that have a value for each item."""
    has_labels: bool = False
    """Whether each item ends in its label, as `N33-0` does."""
    chosen: tuple[str, str] | None = None
    """The column that names the items whose label is 1, and its separator."""


def label_name(item: str) -> str:
    return f"{item}_label"


def row_name(item: str) -> str:
    return f"{item}_row"


def first_cells(source: Source, names: Sequence[str]) -> Cells:
    batches = source.in_tasks(names).head(SAMPLED_ROWS) if names else []
    return {name: pa.concat_arrays([batch[name] for batch in batches]) for name in names} if batches else {}


def separator_of(cells: pa.Array, *, may_be_words: bool = False) -> str | None:
    """Return what separates the elements, if the cells are lists. Ids have digits, which a title's words lack."""
    if is_list(cells.type):
        return BRACKETS
    cells = cells.drop_null()
    if not (is_text(cells) and len(cells)):
        return None
    if pc.all(pc.match_substring_regex(cells, r"(?s)^\s*\[.*\]\s*$")).as_py():
        return BRACKETS
    for separator in _SEPARATORS:
        if pc.mean(pc.match_substring(cells, separator)).as_py() < 0.2:
            continue
        lists = _split(cells, separator)
        lengths = set(pc.list_value_length(lists).to_pylist())
        are_ids = pc.all(pc.match_substring_regex(lists.flatten(), r"^\s*\S*\d\S*\s*$")).as_py()
        # Up to three parts in every cell may be one id, such as a shop and a product.
        if may_be_words or (are_ids and (len(lengths) > 1 or max(lengths) > 3)):
            return separator
    return None


def labels_within(cells: pa.Array, separator: str) -> set[float]:
    """Return the labels that the items end in. If any item has none, the set is empty."""
    matches = [re.match(_ITEM_AND_LABEL, item) for items in _lists(cells, separator) for item in items]
    return {float(match[2]) for match in matches if match} if all(matches) else set()


def lists_beside(cells: Cells, item: str, separator: str, *, label: str | None = None) -> CellLists:
    """Find the other columns that have a value for each item, and whether `label` names some of the items instead."""
    items = _lists(cells[item], separator)
    separators, chosen = {item: separator}, None
    for name, values in cells.items():
        if name == item:
            continue
        if name == label:
            own = separator_of(values, may_be_words=True) or " "
            named = list(zip(_lists(values, own), items, strict=True))
            are_labels = {each for some, _ in named for each in some} <= {"0", "1"}
            if not are_labels and all(set(some) <= set(shown) for some, shown in named):
                chosen = (name, own)
                continue
        if separator_of(values) == BRACKETS:
            separators[name] = BRACKETS
        elif is_text(values) and (own_separator := _parallel_separator(values, items, separator)):
            separators[name] = own_separator
    return CellLists(item, separators, chosen=chosen)


def exploded(source: Source, lists: CellLists, *, ordered_for: str | None = None) -> Source:
    """Return a row for each item. If the items are the events of the user `ordered_for`, they keep their order.

    An empty list gives one row with no item, and a faulty row stays one row, so that it is rejected once.
    """
    frame, item = source.frame, lists.item
    # A list of records goes with its fields, so that `data.where` can read the others.
    records = {name.partition(".")[0] for name in lists.separators} & set(frame.columns)
    records = {name for name in records if isinstance(frame.schema[name].dataType, T.ArrayType)}
    separators = lists.separators | dict.fromkeys(sorted(records), BRACKETS)
    frame = frame.withColumns({name: _as_array(frame, name, each) for name, each in separators.items()})

    faults, size = [column(FAULT) if FAULT in frame.columns else F.lit(None).cast("string")], F.array_size(column(item))
    for name in separators:
        reason = F.lit(f"{name} does not have one value for each of {item}")
        faults.append(F.when(column(name).isNotNull() & (F.array_size(column(name)) != size), reason))
    frame = frame.withColumn(FAULT, F.coalesce(*faults))
    arrays = [F.coalesce(column(name), F.array()).alias(f"list{index}") for index, name in enumerate(separators)]
    zipped = F.arrays_zip(*arrays)
    rows = frame.select(
        *(column(name) for name in frame.columns if name not in separators),
        *([F.xxhash64(column(item), column(ordered_for)).alias(EVENT_ORDER)] if ordered_for else []),
        F.posexplode_outer(F.when(column(FAULT).isNull(), zipped).otherwise(F.slice(zipped, 1, 1))).alias(
            INDEX, _VALUES
        ),
    )
    values = {name: F.col(_VALUES).getField(f"list{index}") for index, name in enumerate(separators)}
    if lists.has_labels:
        bare, label = (F.nullif(F.regexp_extract(values[item], _ITEM_AND_LABEL, part), F.lit("")) for part in (1, 2))
        values |= {item: F.coalesce(bare, values[item]), label_name(item): label.cast("double")}
    if lists.chosen:
        chosen = _as_array(rows, *lists.chosen).cast("array<string>")
        values[lists.chosen[0]] = F.coalesce(F.array_contains(chosen, values[item].cast("string")), F.lit(False)).cast(
            "int"
        )
    if ordered_for:
        # The hash keeps two lists of one user and time from interleaving.
        start = F.col(EVENT_ORDER).bitwiseAND(2**62 - 2 ** (63 - ORDER_BITS))
        values[EVENT_ORDER] = start + F.coalesce(F.col(INDEX), F.lit(0))
    rows = rows.withColumns(values)
    # The index stays, so that a table of such rows is never appended to by one of whole cells.
    names = dict.fromkeys([*frame.columns, *values, INDEX])
    return replace(source.with_frame(rows.select(*map(column, names))), snapshot=None)


def with_row_numbers(source: Source, *, name: str | None, start: int = 0) -> Source:
    """Add `ROW_NUMBER`, which counts through the source's files in their order, and any copy of it called `name`."""
    frame = source.frame
    frame = frame.withColumn(_BLOCK, F.col(POSITION) if POSITION in frame.columns else F.lit(0))
    earlier_rows = F.sum("count").over(Window.orderBy(_BLOCK)) - F.col("count")
    starts = frame.groupBy(_BLOCK).count().select(_BLOCK, (earlier_rows + start).alias(ROW_NUMBER))
    # One task reads a block from start to end, so an increasing id orders the rows within it.
    rows = frame.withColumn(INDEX, F.monotonically_increasing_id()).join(F.broadcast(starts), _BLOCK, "inner")
    number = F.col(ROW_NUMBER) + F.row_number().over(Window.partitionBy(_BLOCK).orderBy(INDEX))
    rows = rows.withColumns(dict.fromkeys([ROW_NUMBER, name or ROW_NUMBER], number)).drop(_BLOCK, INDEX)
    return replace(source.with_frame(rows), snapshot=None)


def _parallel_separator(cells: pa.Array, items: list[list[str]], likeliest: str) -> str | None:
    for separator in (likeliest, *_SEPARATORS):
        pairs = zip(_lists(cells, separator), items, strict=True)
        agrees = [len(own) == len(shown) for own, shown in pairs if own and len(shown) > 1]
        if sum(agrees) > 0.9 * len(agrees):
            return separator
    return None


def _split(cells: pa.Array, separator: str) -> pa.Array:
    if is_list(cells.type):
        return cells.cast(pa.list_(pa.string()))
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    if separator == " ":
        text = pc.replace_substring_regex(text, r"\s+", " ")
    return parsed_lists(pc.replace_substring_regex(text, f"{re.escape(separator)}$", ""), "", separator)


def _lists(cells: pa.Array, separator: str) -> list[list[str]]:
    return [[(each or "").strip() for each in values or ()] for values in _split(cells, separator).to_pylist()]


def _as_array(frame: DataFrame, name: str, separator: str) -> Column:
    if isinstance(frame.schema[name].dataType, T.ArrayType):
        return column(name)

    def split(texts: pd.Series) -> pd.Series:
        return _split(pa.array(texts, pa.string(), from_pandas=True), separator).to_pandas()

    lists = F.pandas_udf(split, T.ArrayType(T.StringType()))(column(name).cast("string"))  # type: ignore[call-overload]
    return F.transform(lists, lambda each: F.nullif(F.trim(each), F.lit("")))
