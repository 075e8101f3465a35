"""A config's sources, opened and checked against the columns that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import Column, DataFrame

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.data import Join
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import meeting_condition, readable, required_of_side_table, wanted_names
from rec_spark.errors import RecSparkError
from rec_spark.lake.frames import to_spark
from rec_spark.lake.joins import SideTable
from rec_spark.sources.files import File
from rec_spark.sources.identity import POSITION, RowKey, with_identity
from rec_spark.sources.parsing import parsed, require, with_names_spelled_as
from rec_spark.sources.periods import Period, Timeline
from rec_spark.sources.reader import Source, SourceReader
from rec_spark.sources.rejects import RejectCounts, audit
from rec_spark.sources.wide import wide_to_long
from rec_spark.workspace.context import Context


@dataclass
class OpenedSource:
    source: Source
    frame: DataFrame
    """All of the source's rows, or of a table those within `period`."""
    required_columns: list[RequiredColumn]
    condition: str | None = None
    limit: int | None = None
    period: Period | None = None
    """The time range already applied to `frame`. None for file sources, which are filtered after ingest."""

    @cached_property
    def rows(self) -> DataFrame:
        """The rows that `data.where` and `data.limit` select, as they came."""
        rows = meeting_condition(self.frame, self.condition, self.required_columns, self.source.value_format)
        return rows.limit(self.limit) if self.limit else rows

    @property
    def fault(self) -> Column:
        return parsed(self.rows, self.required_columns, self.source.value_format)[1]

    @property
    def readable(self) -> DataFrame:
        return readable(self.rows, self.required_columns, self.source.value_format).drop(POSITION)

    def identified(self, key: RowKey, *, earlier: DataFrame | None) -> DataFrame:
        """The readable rows with their identities. Numbered before any are left out, they do not depend on that."""
        value_format = self.source.value_format
        rows = with_identity(self.rows if self.limit else self.frame, key, value_format, earlier=earlier)
        return readable(
            meeting_condition(rows, self.condition, self.required_columns, value_format),
            self.required_columns,
            value_format,
        )

    @cached_property
    def audit(self) -> RejectCounts:
        return audit(self.rows, self.fault, source=self.source.name, with_digest=self.source.identity is None)


def open_sources(
    context: Context, *, choose: Callable[[str, list[File]], list[File]] | None = None, refresh: bool = False
) -> dict[str, OpenedSource]:
    """By role: `train`, `validation`, `test`, then `join0` and so on. `choose` picks among the main source's files."""
    config, data = context.config, context.config.data
    main = data.source if context.source is None else to_spark(context.spark, context.source)
    if main is None:
        raise RecSparkError("data.source is missing. Name a file or a table there, or pass a DataFrame as `source`.")
    reader = SourceReader(
        context.spark, data, context.cache, wanted_names(config), config.number_patterns, refresh=refresh
    )
    row_reader = replace(reader, with_position=isinstance(config, LabelledConfig))
    first = replace(row_reader, choose=choose).open(main)
    if config.wide_series:
        first = wide_to_long(first, config.wide_series)
    tables = [replace(reader, data=join).open(join.source) for join in data.joins]
    columns = list(
        dict.fromkeys(name for source in (first, *tables) for name in source.frame.columns if name != POSITION)
    )
    side_tables = [
        opened_side_table(table, join, config.required_columns(columns))
        for table, join in zip(tables, data.joins, strict=True)
    ]

    opened = {}
    others = replace(row_reader, data=data.model_copy(update={"version": None}), trust_names=True)
    for role, given in {"train": main, "validation": data.validation, "test": data.test}.items():
        if given is None:
            continue
        source = first if role == "train" else others.open(given)
        required_columns = config.required_columns(columns, main=role == "train")
        frame = with_names_spelled_as(source.frame, names_of(required_columns), source=source.name)
        required_columns = required_of_source(frame, required_columns, as_side_tables(side_tables, data.joins))
        require(frame, required_columns, source=source.name)
        period = None
        if role == "train" and config.time_column and not isinstance(source.identity, list):
            timeline = Timeline(frame, config.time_column, data)
            frame = timeline.within(period := timeline.period())
        opened[role] = OpenedSource(source, frame, required_columns, data.where, data.limit, period)
    return opened | {f"join{number}": side_table for number, side_table in enumerate(side_tables)}


def opened_side_table(source: Source, join: Join, required_columns: list[RequiredColumn]) -> OpenedSource:
    required_columns = required_of_side_table(source.frame, join.key, required_columns)
    require(source.frame, required_columns, source=source.name)
    return OpenedSource(source, source.frame, required_columns)


def as_side_tables(opened: list[OpenedSource], joins: tuple[Join, ...]) -> list[SideTable]:
    return [SideTable(own.source.name, own.readable, join.key) for own, join in zip(opened, joins, strict=True)]


def required_of_source(
    frame: DataFrame, required_columns: list[RequiredColumn], side_tables: list[SideTable]
) -> list[RequiredColumn]:
    """What `frame` itself must have: all that no side table gives, and the keys to those that give anything."""
    for side_table in reversed(side_tables):
        given = names_of(required_of_side_table(side_table.frame, side_table.key, required_columns))
        if joined := side_table.columns_for(given, frame.columns):
            required_columns = [required for required in required_columns if required.name not in joined]
            required_columns += [RequiredColumn(name, "id", "data.joins") for name in side_table.key]
    return required_columns
