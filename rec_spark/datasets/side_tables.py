"""Open the side tables of `data.joins`, and decide which columns they supply."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pyspark.sql import DataFrame

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.data import Join, ReadOptions
from rec_spark.errors import RecSparkError
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.columns import is_internal
from rec_spark.lake.joins import SideTable
from rec_spark.sources.reader import Source, SourceReader

_FEATURE_KINDS = ("id", "ids", "text", "vector", "number")
_READING_KEY = re.compile(rf"\bdata\.({'|'.join(ReadOptions.model_fields)})\b")


def with_keys_of_join(message: str) -> str:
    """Reword advice on how to read a source for a side table, which has reading keys of its own."""
    return _READING_KEY.sub(r"`\1` in its entry of data.joins", message)


@contextmanager
def advising_keys_of_join() -> Iterator[None]:
    try:
        yield
    except RecSparkError as error:
        raise RecSparkError(with_keys_of_join(str(error))) from None


def open_side_source(reader: SourceReader, join: Join, *, time_form: TimeForm | None = None) -> Source:
    """Open the source of a join, with the join's read options in place of the reader's."""
    with advising_keys_of_join():
        source = replace(reader, data=join).open(join.source)
        return source.with_time_settled(join.time, earlier=time_form)


def required_of_side_table(
    table: DataFrame, join: Join | SideTable, required_columns: list[RequiredColumn], *, also: Collection[str] = ()
) -> list[RequiredColumn]:
    """Return the columns to take from a side table: its key and time, the required features, and any of `also`."""
    key_columns = [RequiredColumn(name, "key", "data.joins") for name in join.key]
    if join.time:
        key_columns.append(RequiredColumn(join.time, "time", "`time` in data.joins"))
    supplied = [
        required_column
        for required_column in required_columns
        if required_column.name in table.columns
        and required_column.name not in (*join.key, join.time)
        and (required_column.kind in _FEATURE_KINDS or required_column.name in also)
    ]
    return key_columns + supplied


def borrowed_names(frame: DataFrame, required_columns: list[RequiredColumn]) -> list[str]:
    """Return the columns that every row must have a value in, such as the time or the label, and that the frame lacks.

    Ingest joins them at once, so that a row which has no match is rejected like any other that lacks them.
    """
    essential = [each for each in required_columns if each.kind not in _FEATURE_KINDS or each.key == "label.column"]
    return [name for name in names_of(essential) if name not in frame.columns]


def required_of_source(
    frame: DataFrame, required_columns: list[RequiredColumn], side_tables: Sequence[SideTable]
) -> list[RequiredColumn]:
    """Return the columns that `frame` itself must have: those that no side table supplies, and the keys to join by."""
    for side_table in reversed(side_tables):
        offered_names = names_of(required_of_side_table(side_table.frame, side_table, required_columns))
        if joined_names := side_table.columns_for(offered_names, frame.columns):
            required_columns = [
                required_column for required_column in required_columns if required_column.name not in joined_names
            ]
            required_columns += [
                RequiredColumn(name, "id", "data.joins") for name in side_table.key if not is_internal(name)
            ]
    return required_columns
