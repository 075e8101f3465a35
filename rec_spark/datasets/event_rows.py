"""Bring a recommender's sources to one row for each event, with a time by which the events are ordered."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import names_of
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.config.root import DEFAULT_TIME_COLUMN
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import is_internal, try_cast
from rec_spark.lake.frames import INPUT_POSITION
from rec_spark.lake.tables import sql_name
from rec_spark.sources import cell_lists
from rec_spark.sources.cell_lists import BRACKETS, ROW_NUMBER, CellLists, first_cells, label_name, row_name
from rec_spark.sources.reader import Source
from rec_spark.sources.times import TIME_TYPES
from rec_spark.terminal import say

_LIKE_A_TIME = r"^(\d{4}[-/]\d\d?[-/]\d|\d\d?[-/.]\d\d?[-/.]\d\d|1\d{9}(\d{3})*(\.\d+)?$|20\d\d[01]\d[0-3]\d$)"


def as_events(
    sources: Sequence[Source], config: RecommenderConfig, *, joined: Collection[str]
) -> tuple[list[Source], str | None]:
    """Reshape the main source and the held-out ones. Also return the column that has lists of items, if one does."""
    main_lists = _find_lists(sources[0], config, config.data.list_separator)
    separator = main_lists.separators[main_lists.item] if main_lists else ""
    if main_lists:
        is_certain = separator == BRACKETS or config.label.column or main_lists.has_labels or config.data.list_separator
        advice = "" if is_certain else " If a cell is one item, set `data.list_separator: ''`."
        say(f"{main_lists.item} holds lists, so each of their items becomes a row.{advice}")
    lacks_time = config.may_lack_time and DEFAULT_TIME_COLUMN not in (*sources[0].frame.columns, *joined)
    history, reshaped, start = config.features.history, [], 0
    for index, source in enumerate(sources):
        lists = _find_lists(source, config, None if separator == BRACKETS else separator) if index else main_lists
        number = row_name(lists.item) if lists else ""
        lacks_number = number in names_of(config.required_columns()) and number not in source.frame.columns
        if lacks_time and not config.data.order:
            _require_own_order(source, config, has_lists=bool(lists))
        if lacks_number or (lacks_time and not config.data.order):
            source = cell_lists.with_row_numbers(source, name=number if lacks_number else None, start=start)
            start += source.frame.count() if index + 1 < len(sources) else 0
        if lists:
            is_ordered = (
                history and history.by in source.frame.columns and config.implicit_item and not lists.has_labels
            )
            source = cell_lists.exploded(source, lists, ordered_for=history.by if history and is_ordered else None)
        if lacks_time and (order := config.data.order or ROW_NUMBER) in source.frame.columns:
            time = F.timestamp_seconds(try_cast(order, "double"))
            source = replace(source.with_frame(source.frame.withColumn(DEFAULT_TIME_COLUMN, time)), snapshot=None)
        reshaped.append(source)
    return reshaped, main_lists.item if main_lists else None


def as_rows_to_score(source: Source, config: RecommenderConfig, item: str, *, group: str | None) -> Source:
    """Give each item a row, if an input has lists in the column in which the ingested source had them."""
    cells = first_cells(source, _single_valued(source, config))
    separator = config.data.list_separator
    if item not in cells or not (separator := separator or cell_lists.separator_of(cells[item])):
        return source
    if group == row_name(item) and group not in source.frame.columns:
        source = cell_lists.with_row_numbers(source, name=group)
    lists = cell_lists.lists_beside(cells, item, separator, label=config.label.column)
    has_labels = _reads_labels_of(item, source, config) and bool(cell_lists.labels_within(cells[item], separator))
    rows = cell_lists.exploded(source, replace(lists, has_labels=has_labels))
    return rows.with_frame(rows.frame.drop(cell_lists.INDEX, ROW_NUMBER, INPUT_POSITION))


def _find_lists(source: Source, config: RecommenderConfig, separator: str | None) -> CellLists | None:
    """An empty `separator` says that no text is a list, and with None it is detected."""
    names, label, history = _single_valued(source, config), config.label.column, config.features.history
    types = dict(source.frame.dtypes)
    ids = [name for entry in config.features.categorical for name in entry.sources if name in names]
    ids = [name for name in ids if types[name].startswith(("string", "array"))]
    labelled = [name for name in ids if _reads_labels_of(name, source, config)]
    may_have_lists = label in names and (config.group or separator or types[str(label)].startswith("array"))
    items = labelled or [name for name in ids if may_have_lists or name == config.implicit_item]
    cells = first_cells(source, names if items else [])
    for item in (item for item in items if item in cells):
        # Were a cell one item, a sequence model would find no user with two events.
        users = cells.get(history.by) if history and config.model.IS_SEQUENTIAL else None
        is_row_per_user = users is not None and 1 < len(users.unique()) == len(users) < cell_lists.SAMPLED_ROWS
        found = cell_lists.separator_of(cells[item], may_be_words=bool(labelled) or is_row_per_user)
        if separator is not None and types[item] == "string":
            # Under a label any id might be the item, so the separator must occur in it.
            found = separator if not label or pc.any(pc.match_substring(cells[item], separator)).as_py() else None
        if labelled:
            return replace(cell_lists.lists_beside(cells, item, found or " "), has_labels=True)
        if not found:
            continue
        lists = cell_lists.lists_beside(cells, item, found, label=label)
        if not label and config.data.list_separator is None and cell_lists.labels_within(cells[item], found) == {0, 1}:
            raise RecSparkError(
                f"In {source.name}, {item} holds lists of items that each end in a label of 0 or 1, and the config "
                f'takes every row for a positive. Set `data.where: "{sql_name(label_name(item))} = 1"`, or run '
                "`rec-spark init` for a config that ranks the lists."
            )
        if not label or lists.chosen or label in lists.separators:
            return lists
    return None


def _single_valued(source: Source, config: RecommenderConfig) -> list[str]:
    """Return the source's columns that the config needs one value of in each event."""
    required = [each for each in config.required_columns() if each.kind not in ("ids", "vector", "text")]
    types = dict(source.frame.dtypes)
    nested = ("struct", "map", "binary", "array<array", "array<struct", "array<map", "array<binary")
    return [name for name in names_of(required) if name in types and not types[name].startswith(nested)]


def _reads_labels_of(item: str, source: Source, config: RecommenderConfig) -> bool:
    name = label_name(item)
    return name not in source.frame.columns and (name in config.label_columns or name in (config.data.where or ""))


def _require_own_order(source: Source, config: RecommenderConfig, *, has_lists: bool) -> None:
    """Refuse a source with no `timestamp` if its rows have no order, or if another column is their time."""
    if source.snapshot and not has_lists:
        raise RecSparkError(
            f"{source.name} has no {DEFAULT_TIME_COLUMN}, and a table's rows have no order. Name the column of the "
            "time in data.time, or one that numbers the events in data.order."
        )
    used = names_of(config.required_columns())
    others = [each for each in source.frame.schema if each.name not in used and not is_internal(each.name)]
    times = [
        each.name for each in others if isinstance(getattr(each.dataType, "elementType", each.dataType), TIME_TYPES)
    ]
    plain = [each.name for each in others if isinstance(each.dataType, T.StringType | T.NumericType)]
    for name, cells in first_cells(source, plain).items():
        if pc.all(pc.match_substring_regex(cells.cast(pa.string()), _LIKE_A_TIME)).as_py():
            times.append(name)
    if times:
        raise RecSparkError(
            f"{source.name} has no {DEFAULT_TIME_COLUMN}, but {times[0]} holds times. Set `data.time: {times[0]}`. If "
            "those are not the events' times, drop the column, and the events keep the order of the rows."
        )
    say(f"{source.name} has no time, so each row counts as a second later than the one before it.")
