"""Rows that are given to a trained model: read, typed, and joined to the side tables as they are now."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn, names_of
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.opening import as_side_tables, opened_side_table, required_of_source
from rec_spark.lake.columns import column, rows_where
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.sources.formulas import unescaped
from rec_spark.sources.parsing import FAULT, parsed, require
from rec_spark.sources.reader import Source, SourceReader
from rec_spark.sources.rejects import audit
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context

VERSION = "model_version"


@dataclass(frozen=True)
class InferenceInput:
    frame: DataFrame
    source_columns: list[str]
    """The source's, as they came."""
    values: dict[str, Column]
    """Each needed column, typed."""
    unreadable: Column

    def typed(self) -> DataFrame:
        """The needed columns of the rows that can be read."""
        readable = rows_where(self.frame, ~self.unreadable)
        return readable.select(*(value.alias(name) for name, value in self.values.items()))


def open_input(
    context: Context, rows: "str | DataFrame", required_columns: list[RequiredColumn], *, optional: tuple[str, ...] = ()
) -> Source:
    data = context.config.data
    wanted = [*names_of(required_columns), *optional, *(name for join in data.joins for name in join.key)]
    numbers = context.config.number_patterns + names_of(required_columns, kinds=NUMBER_KINDS)
    reading = data.model_copy(update={"version": None})
    reader = SourceReader(context.spark, reading, context.cache, wanted, numbers, trust_names=True, refresh=True)
    source = reader.open(rows)
    if source.format == "csv" and _is_our_output(context, str(rows), source.frame.columns):
        return replace(source, frame=unescaped(source.frame))
    return source


def inference_input(
    context: Context,
    source: Source,
    required_columns: list[RequiredColumn],
    *,
    known: Callable[[], SideTable] | None = None,
) -> InferenceInput:
    """A column that the source has is used as it is. Others come from the side tables, or else from `known`."""
    frame, data = source.frame, context.config.data
    side_tables = (
        current_side_tables(context, required_columns) if set(names_of(required_columns)) - set(frame.columns) else []
    )
    own = required_of_source(frame, required_columns, side_tables)
    if known and set(names_of(own)) - set(frame.columns):
        own = required_of_source(frame, required_columns, side_tables := [*side_tables, known()])
    require(frame, own, source=source.name)
    values, fault = parsed(frame, own, source.value_format)
    types = dict(frame.dtypes)
    if FAULT in types or any(types[name] == "string" for name in values):
        found = audit(frame, fault, source=source.name)
        found.require_at_most(data.max_rejected)
        if found.rejected:
            warn(
                f"{found.rejected:,} rows of {source.name} cannot be read, and get no result. In one, {found.example}."
            )
    for side_table in (
        side_table for side_table in side_tables if side_table.columns_for(names_of(required_columns), frame.columns)
    ):
        side_table.require_unique_keys()
        if set(side_table.key) <= set(frame.columns) and (unmatched := side_table.unmatched(frame)):
            say(f"{unmatched:,} rows have no match in {side_table.name}. They are kept, with nulls.")
    inputs = {name: values.get(name, column(name)) for name in names_of(required_columns)}
    kept = [name for name in frame.columns if name != FAULT]
    return InferenceInput(with_side_tables(frame, side_tables, list(inputs)), kept, inputs, fault.isNotNull())


def production_rows(context: Context, required_columns: list[RequiredColumn]) -> DataFrame:
    """All the ingested rows that inference reads, joined to the side tables as they are now."""
    stored = IngestedTables(context, context.ingested_for_inference())
    if set(names_of(required_columns)) <= set(stored.table("train").columns):
        return stored.every_row(also=required_columns)
    side_tables = current_side_tables(context, [*context.config.required_columns(stored.columns()), *required_columns])
    for side_table in side_tables:
        side_table.require_unique_keys()
    return replace(stored, side_tables=side_tables).every_row(also=required_columns)


def with_version(frame: DataFrame, version: str, *, name: str = VERSION) -> DataFrame:
    return frame.select(*map(column, frame.columns), F.lit(version).alias(name))


def _is_our_output(context: Context, path: str, columns: list[str]) -> bool:
    """Every output has a model's version. A source's text is left as training read it, whoever wrote it."""
    data = context.config.data
    sources = [data.source, data.validation, data.test, *(join.source for join in data.joins)]
    is_source = storage.absolute(path) in map(storage.absolute, filter(None, sources))
    return not is_source and any(name == VERSION or name.endswith(f"_{VERSION}") for name in columns)


def current_side_tables(context: Context, required_columns: list[RequiredColumn]) -> list[SideTable]:
    """The side tables as they are now, which may be newer than the ingested ones."""
    data = context.config.data
    wanted = [*names_of(required_columns), *(name for join in data.joins for name in join.key)]
    reader = SourceReader(context.spark, data, context.cache, wanted, names_of(required_columns, kinds=NUMBER_KINDS))
    opened = [
        opened_side_table(replace(reader, data=join).open(join.source), join, required_columns) for join in data.joins
    ]
    for own in opened:
        own.audit.require_at_most(data.max_rejected)
        if own.audit.rejected:
            warn(f"{own.audit.rejected:,} rows of {own.source.name} cannot be read. In one, {own.audit.example}.")
    return as_side_tables(opened, data.joins)
