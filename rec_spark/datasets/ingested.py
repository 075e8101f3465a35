"""The ingested rows that a config asks for: its columns, typed, selected and joined."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config import Config
from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn, names_of
from rec_spark.config.data import SPLITS
from rec_spark.lake.columns import as_text, column, rows_where
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.splits import LIST_HASH, ROW_HASH, ROW_ID, uniform_draw
from rec_spark.sources import identity
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE, RowKey
from rec_spark.sources.parsing import FAULT, ValueFormat, parsed, with_names_spelled_as
from rec_spark.sources.periods import Timeline
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

_RAW, _WHY, _UNPARSED = "_rec_spark_raw", "_rec_spark_why", "_rec_spark_unparsed"


def required_within(frame: DataFrame, required_columns: Sequence[RequiredColumn]) -> list[RequiredColumn]:
    return [required for required in required_columns if required.name in frame.columns]


def readable(frame: DataFrame, required_columns: list[RequiredColumn], value_format: ValueFormat) -> DataFrame:
    """The rows with no fault, typed."""
    values, fault = parsed(frame, required_columns, value_format)
    typed = [values.get(name, column(name)).alias(name) for name in frame.columns if name != FAULT]
    return rows_where(frame, fault.isNull()).select(*typed)


def meeting_condition(
    frame: DataFrame, condition: str | None, required_columns: list[RequiredColumn], value_format: ValueFormat
) -> DataFrame:
    """Keep the rows that `data.where` selects, with their values as they came."""
    if not condition:
        return frame
    values, fault = parsed(frame, required_columns, value_format)
    typed = [values.get(name, column(name)).alias(name) for name in frame.columns if name != FAULT]
    # The condition is on typed values. An unreadable row that it cannot judge is kept, to be rejected in the open.
    unparsed = column(FAULT).isNotNull() if FAULT in frame.columns else F.lit(False)
    judged = frame.select(*typed, F.struct("*").alias(_RAW), fault.alias(_WHY), unparsed.alias(_UNPARSED))
    meets = F.coalesce(F.expr(condition), F.col(_WHY).isNotNull())
    return rows_where(judged, F.when(F.col(_UNPARSED), True).otherwise(meets)).select(f"{_RAW}.*")


def sampled(rows: DataFrame, config: Config, required_columns: list[RequiredColumn], key: RowKey | None) -> DataFrame:
    """Keep the share of the rows, or of their lists, that `data.sample` asks for."""
    if not config.data.sample:
        return rows
    unit = _list_hash(rows, config.group, key) if config.group else _row_id(rows, required_columns, key)
    return rows_where(rows, uniform_draw(unit, "sample") < config.data.sample)


@dataclass(frozen=True)
class IngestedTables:
    """The ingested tables."""

    context: Context
    ingested: IngestManifest
    side_tables: Sequence[SideTable] | None = None
    """Side tables to join in place of the ingested ones."""

    def columns(self) -> list[str]:
        """Of the main source and the side tables."""
        roles = [role for role in self.ingested.sources if role not in SPLITS[1:]]
        names = [name for role in roles for name in self.table(role).columns if name not in (KEY_HASH, OCCURRENCE)]
        return list(dict.fromkeys(names))

    def rows(self, role: str = "train", *, also: Sequence[RequiredColumn] = ()) -> DataFrame:
        """A source's rows within the period, with their hashes and the side tables' columns that are needed.

        `also` are columns that another model reads. They are typed if they can be, and reject no row.
        """
        config, key = self.context.config, self.ingested.row_key
        value_format = ValueFormat(config.data.decimal, config.data.time_format)
        required_columns = config.required_columns(self.columns(), main=role == "train")
        frame = with_names_spelled_as(
            self._identified(role, value_format), names_of([*also, *required_columns]), source=role
        )
        required_of_source = required_within(frame, required_columns)
        if self.ingested.sources[role].is_copy:
            frame = readable(frame, required_of_source, value_format)
        else:
            frame = readable(
                meeting_condition(frame, config.data.where, required_of_source, value_format),
                required_of_source,
                value_format,
            )
            frame = sampled(frame, config, required_of_source, key)
        # Hashed before the joins, a row keeps its split when a side table changes.
        frame = self._with_hashes(frame, required_of_source)
        frame = with_side_tables(frame, self._sides(required_columns), names_of([*required_columns, *also]))
        extra_columns = [
            required for required in required_within(frame, also) if required.name not in names_of(required_columns)
        ]
        return frame.withColumns(parsed(frame, extra_columns, value_format)[0]) if extra_columns else frame

    def every_row(self, *, also: Sequence[RequiredColumn] = ()) -> DataFrame:
        """Of the main source and of any held-out ones, in the columns that they share."""
        return union([self.rows(role, also=also) for role in SPLITS if role in self.ingested.sources])

    def table(self, role: str, *, with_position: bool = False) -> DataFrame:
        """A source's table as it is stored, with the config's spelling of its columns."""
        snapshot = self.context.resolved(self.ingested.sources[role].table)
        frame = snapshot.read(self.context.spark)
        frame = identity.with_delta_position(frame) if with_position else frame
        return with_names_spelled_as(frame, wanted_names(self.context.config), source=snapshot.location)

    def side_columns(self, key: Sequence[str]) -> list[str]:
        """The columns that only side tables with exactly this key give."""
        joins = self.context.config.data.joins
        roles = [f"join{number}" for number, join in enumerate(joins) if list(join.key) == list(key)]
        others = {name for role in self.ingested.sources if role not in roles for name in self.table(role).columns}
        return [name for role in roles for name in self.table(role).columns if name not in others]

    def _identified(self, role: str, value_format: ValueFormat) -> DataFrame:
        """A source's rows within the period. A table that ingest did not write gets its rows' identities here."""
        config, key, source = self.context.config, self.ingested.row_key, self.ingested.sources[role]

        def within_period(frame: DataFrame) -> DataFrame:
            if role != "train" or not config.time_column:
                return frame
            return Timeline(frame, config.time_column, config.data).within(self.ingested.period)

        table = self.table(role)
        if key is None or (source.is_copy and KEY_HASH in table.columns):
            return within_period(table)
        if key.is_explicit or source.has_unique_keys:
            # No two rows need telling apart, which spares a shuffle.
            return identity.with_identity(
                within_period(table), key.model_copy(update={"is_explicit": True}), value_format
            )
        table = self.table(role, with_position=True)
        if key.has_time:
            return identity.with_identity(within_period(table), key, value_format)
        return within_period(identity.with_identity(table, key, value_format))

    def _with_hashes(self, frame: DataFrame, required_columns: list[RequiredColumn]) -> DataFrame:
        key, group = self.ingested.row_key, self.context.config.group
        hashes = {ROW_ID: _row_id(frame, required_columns, key)}
        if group and group in frame.columns:
            hashes[LIST_HASH] = _list_hash(frame, group, key)
        hashed = frame.withColumns(hashes)
        if key is None or not key.is_explicit:
            return hashed.withColumn(ROW_HASH, F.col(ROW_ID))
        contents = identity.content_hash(frame.select(*map(column, names_of(required_columns))), numbers=())
        return hashed.withColumn(ROW_HASH, F.xxhash64(F.col(ROW_ID), contents))

    def _sides(self, required_columns: list[RequiredColumn]) -> Sequence[SideTable]:
        if self.side_tables is not None:
            return self.side_tables
        side_tables = []
        for number, join in enumerate(self.context.config.data.joins):
            table = self.table(f"join{number}")
            typed = readable(
                table,
                required_of_side_table(table, join.key, required_columns),
                ValueFormat(join.decimal, join.time_format),
            )
            side_tables.append(SideTable(join.source, typed, join.key))
        return side_tables


def wanted_names(config: Config) -> list[str]:
    return [*names_of(config.required_columns()), *(name for join in config.data.joins for name in join.key)]


def required_of_side_table(
    table: DataFrame, key: Collection[str], required_columns: list[RequiredColumn]
) -> list[RequiredColumn]:
    """A side table gives features. A label or a time that it lacked for some key would be missed in silence."""
    features = [
        required
        for required in required_within(table, required_columns)
        if required.kind in ("id", "ids", "text", "number")
    ]
    return [
        *(RequiredColumn(name, "key", "data.joins") for name in key),
        *(required for required in features if required.name not in key),
    ]


def union(frames: list[DataFrame]) -> DataFrame:
    """Of the columns that all have, as text where their types differ. Spark would read the id `007` as a number."""
    names = [name for name in frames[0].columns if all(name in frame.columns for frame in frames)]
    differs = {name for name in names if len({frame.schema[name].dataType.simpleString() for frame in frames}) > 1}
    alike = [
        frame.select(*((as_text(frame, name) if name in differs else column(name)).alias(name) for name in names))
        for frame in frames
    ]
    return reduce(lambda left, right: left.unionByName(right), alike)


def _row_id(rows: DataFrame, required_columns: list[RequiredColumn], key: RowKey | None) -> Column:
    return (
        identity.row_id()
        if key
        else identity.content_hash(rows, numbers=names_of(required_columns, kinds=NUMBER_KINDS))
    )


def _list_hash(rows: DataFrame, group: str, key: RowKey | None) -> Column:
    return F.xxhash64(identity.canonical_id(rows, group) if key else column(group).cast("string"))
