"""Read the ingested tables as a config asks for them: typed, filtered, sampled and joined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import NUMBER_KINDS, ORDER_BITS, Condition, RequiredColumn, names_of
from rec_spark.config.data import SPLITS, Join
from rec_spark.config.root import PROPOSALS_ROLE, Config
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.side_tables import required_of_side_table
from rec_spark.lake import delta_log, own_tables
from rec_spark.lake.columns import as_text, column, is_internal, rows_where, with_columns
from rec_spark.lake.data_files import DataFile, read_file
from rec_spark.lake.delta_log import TableFiles
from rec_spark.lake.ids import with_ids_respelled
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.names import with_implied_columns, with_names_spelled_as
from rec_spark.lake.splits import EVENT_ORDER, LIST_HASH, ROW_HASH, ROW_ID, uniform_draw
from rec_spark.lake.tasks import ArrowRows, Read
from rec_spark.sources import identity
from rec_spark.sources.identity import KEY_HASH, VARIANT, RowKey
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.periods import Period, Timeline
from rec_spark.sources.values import ValueFormat, typed_as
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

HELD_OUT_SPLITS = ("validation", "test")


def sampled(rows: DataFrame, config: Config, required_columns: list[RequiredColumn], key: RowKey | None) -> DataFrame:
    """Keep the share of the rows, or of their lists, that `data.sample` asks for."""
    if not config.data.sample:
        return rows
    unit_hash = _list_hash(rows, config.group, key) if config.group else _row_id(rows, required_columns, key)
    return rows_where(rows, uniform_draw(unit_hash, "sample") < config.data.sample)


@dataclass(frozen=True)
class IngestedTables:
    """The tables that an ingest manifest pins, read with the context's config."""

    context: Context
    ingested: IngestManifest
    side_tables: Sequence[SideTable] | None = None
    """Side tables to join in place of the ingested ones."""

    def columns(self) -> list[str]:
        """Return the names of the columns of the main source and the side tables."""
        roles = [role for role in self.ingested.sources if role == "train" or is_join(role)]
        names = [name for role in roles for name in self.table(role).columns if not is_internal(name)]
        return list(dict.fromkeys(names))

    def rows(self, role: str = "train", *, also: Sequence[RequiredColumn] = ()) -> DataFrame:
        """Return a source's rows within the period, with their hashes and the required columns of the side tables.

        `also` are columns that another model reads. They are typed if they can be, and never cause a row's rejection.
        """
        config = self.context.config
        value_format = self.value_format(role)
        required_columns = config.required_columns(self.columns(), main=role == "train")
        frame = self._identified(role, value_format)
        frame = with_names_spelled_as(frame, names_of([*also, *required_columns]), source=role)

        source_columns = _present_in(frame, required_columns)
        source = self.ingested.sources[role]
        if source.is_copy:
            # Ingest applied `data.where` and `data.sample` when it wrote the copy.
            frame = _typed_copy(frame, source_columns, value_format)
        else:
            parsed = ParsedRows(frame, source_columns, value_format, is_checked=source.is_all_readable)
            frame = sampled(parsed.where(config.data.where).readable(), config, source_columns, self.ingested.row_key)
        # A row is hashed before the joins, so that it keeps its split when a side table changes.
        frame = _in_event_order(self._with_hashes(frame, source_columns), config.data.order)
        frame = with_side_tables(frame, self.typed_side_tables(required_columns), names_of([*required_columns, *also]))
        frame = with_ids_respelled(frame, self.ingested.id_forms)
        typed_names = names_of(required_columns)
        extra_columns = [extra for extra in _present_in(frame, also) if extra.name not in typed_names]
        frame = with_columns(frame, ParsedRows(frame, extra_columns, value_format, is_checked=True).values)
        conditions = {each.name: each for each in (*config.conditions, *also) if isinstance(each, Condition)}
        for name, condition in conditions.items():
            frame = frame.withColumn(name, F.coalesce(F.expr(condition.sql), F.lit(False)))
        return frame

    def every_row(self, *, also: Sequence[RequiredColumn] = ()) -> DataFrame:
        """Return the rows of the main source and of any held-out sources, in the columns that they share."""
        return union([self.rows(role, also=also) for role in SPLITS if role in self.ingested.sources])

    def table(self, role: str, *, with_position: bool = False, period: Period | None = None) -> DataFrame:
        """Return a source's table with the config's spelling of its columns. Files outside `period` may be left out."""
        source = self.ingested.sources[role]
        snapshot = self.context.resolved(source.table)
        if source.is_copy:
            frame = own_tables.read(self.context.spark, snapshot, keep=partial(_may_be_within, period or Period()))
        else:
            frame = snapshot.read(self.context.spark)
        if with_position:
            frame = identity.with_delta_position(frame)
        config = self.context.config
        wanted = [*names_of(config.required_columns()), *join_key_names(config), *side_time_names(config)]
        frame = with_names_spelled_as(frame, wanted, source=snapshot.location)
        if not self.ingested.sources[role].is_copy:
            frame = without_forgotten(self.context, frame)
        return with_implied_columns(frame, config.implied_columns) if role in SPLITS else frame

    def files(self, role: str) -> TableFiles | None:
        """Return the files of a source's copy, if tasks can read them."""
        source = self.ingested.sources[role]
        snapshot = self.context.resolved(source.table)
        return delta_log.table_files(snapshot.location, snapshot.version) if source.is_copy else None

    def pieces(self, role: str, names: Sequence[str]) -> list[tuple[Read, int]] | None:
        """Return the pieces with some columns of a copy's rows within the period, or None if Spark must read them."""
        table, time = self.files(role), self.context.config.time_column
        period = self.ingested.period if role == "train" and time else Period()
        if table is None or not set(names) <= set(table.schema.names):
            return None
        files = [file for file in table.files if _may_be_within(period, file)]
        if period == Period():
            return [(partial(read_file, file.path, names), file.size) for file in files]
        return [(partial(_read_within, file.path, names, str(time), period), file.size) for file in files]

    def in_tasks(self, role: str, names: Sequence[str]) -> ArrowRows:
        """Return some columns of a source's rows within the period, as they are stored."""
        if (pieces := self.pieces(role, names)) is not None:
            return ArrowRows.of_pieces(self.context.spark, pieces)
        return ArrowRows.of_frame(self._within_period(role, self.table(role)), {name: name for name in names})

    def value_format(self, role: str = "train") -> ValueFormat:
        return ValueFormat.declared_in(self.context.config.data, time=self.ingested.time_forms.get(role))

    def timeline(self, frame: DataFrame) -> Timeline:
        """Return the timeline of rows of the main source's table."""
        config = self.context.config
        return Timeline(frame, str(config.time_column), config.data, self.value_format().time)

    def side_columns(self, key: Sequence[str]) -> list[str]:
        """Return the columns that come only from static side tables with exactly this key."""
        joins = self.context.config.data.joins
        roles = [f"join{index}" for index, join in enumerate(joins) if list(join.key) == list(key) and not join.time]
        others = [role for role in self.ingested.sources if role not in roles and (role in SPLITS or is_join(role))]
        elsewhere = {name for role in others for name in self.table(role).columns}
        return [name for role in roles for name in self.table(role).columns if name not in elsewhere]

    def proposal_tables(self) -> dict[str, SideTable]:
        """Return the user's own tables of candidates, by their sources' names."""
        return {
            role.removeprefix(PROPOSALS_ROLE): self._side_table(role, options, optional)
            for role, (options, optional) in self.context.config.proposal_tables.items()
            if role in self.ingested.sources
        }

    def _within_period(self, role: str, table: DataFrame) -> DataFrame:
        has_period = role == "train" and self.context.config.time_column
        return self.timeline(table).within(self.ingested.period) if has_period else table

    def _identified(self, role: str, value_format: ValueFormat) -> DataFrame:
        """Return a source's rows within the period, adding their identities if ingest did not store them."""
        key, source = self.ingested.row_key, self.ingested.sources[role]
        table = self.table(role, period=self.ingested.period if role == "train" else None)
        if key is None or (source.is_copy and KEY_HASH in table.columns):
            return self._within_period(role, table)
        if key.is_explicit or source.has_unique_keys:
            # The rows need no occurrence numbers, which saves a shuffle.
            return identity.with_key(self._within_period(role, table), key, value_format)
        table = self.table(role, with_position=True)
        if key.has_time:
            # Rows with equal keys have equal times, so filtering first does not change their numbers.
            return identity.with_pinned_identity(self._within_period(role, table), key, value_format)
        return self._within_period(role, identity.with_pinned_identity(table, key, value_format))

    def _with_hashes(self, frame: DataFrame, required_columns: list[RequiredColumn]) -> DataFrame:
        """Add `ROW_ID`, `ROW_HASH` and, if the rows form lists, `LIST_HASH`."""
        key = self.ingested.row_key
        group = self.context.config.group
        hashes = {ROW_ID: _row_id(frame, required_columns, key)}
        if group and group in frame.columns:
            hashes[LIST_HASH] = _list_hash(frame, group, key)
        hashed = frame.withColumns(hashes)
        if EVENT_ORDER in frame.columns:
            return hashed.withColumn(ROW_HASH, F.col(EVENT_ORDER))
        if VARIANT in frame.columns:
            varied_hash = F.when(F.col(VARIANT) > 0, F.xxhash64(ROW_ID, VARIANT)).otherwise(F.col(ROW_ID))
            return hashed.withColumn(ROW_HASH, varied_hash).drop(VARIANT)
        if key is None or not key.is_explicit:
            return hashed.withColumn(ROW_HASH, F.col(ROW_ID))
        content_hash = identity.content_hash(frame.select(*map(column, names_of(required_columns))), numbers=())
        return hashed.withColumn(ROW_HASH, F.xxhash64(F.col(ROW_ID), content_hash))

    def typed_side_tables(self, required_columns: list[RequiredColumn]) -> Sequence[SideTable]:
        if self.side_tables is not None:
            return self.side_tables
        joins = self.context.config.data.joins
        return [self._side_table(f"join{index}", join, required_columns) for index, join in enumerate(joins)]

    def _side_table(self, role: str, join: Join, required_columns: list[RequiredColumn]) -> SideTable:
        table = self.table(role)
        value_format = ValueFormat.declared_in(join, time=self.ingested.time_forms.get(role))
        source, supplied = self.ingested.sources[role], required_of_side_table(table, join, required_columns)
        if source.is_copy:
            table = _typed_copy(table, supplied, value_format)
        else:
            table = ParsedRows(table, supplied, value_format, is_checked=source.is_all_readable).readable()
        side_table = SideTable(
            storage.without_secrets(join.source),
            table,
            join.key,
            self.ingested.any_spelling(join.key),
            time=join.time,
            event_time=self.context.config.time_column,
        )
        return side_table.without_repeats() if source.has_repeats else side_table


def is_join(role: str) -> bool:
    return role.startswith("join")


def join_key_names(config: Config) -> list[str]:
    return [name for join in config.data.joins for name in join.key]


def side_time_names(config: Config) -> list[str]:
    tables = [*config.data.joins, *(options for options, _ in config.proposal_tables.values())]
    return [table.time for table in tables if table.time]


def union(frames: list[DataFrame]) -> DataFrame:
    """Return the union of the frames, in the columns that all of them have.

    A column whose type differs between frames becomes text. Spark's own coercion would read the id `007` as a number.
    """
    names = [name for name in frames[0].columns if all(name in frame.columns for frame in frames)]
    mixed_types = {name for name in names if len({frame.schema[name].dataType.simpleString() for frame in frames}) > 1}
    aligned = [
        frame.select(*((as_text(frame, name) if name in mixed_types else column(name)).alias(name) for name in names))
        for frame in frames
    ]
    return reduce(lambda left, right: left.unionByName(right), aligned)


def _in_event_order(rows: DataFrame, order: str | None) -> DataFrame:
    """Put `data.order` in the high bits of `ROW_HASH`, which is what sorts the rows of one instant."""
    if order is None:
        return rows
    high = F.shiftleft(column(order).cast("long"), 63 - ORDER_BITS)
    row_hash = high + F.col(ROW_HASH).bitwiseAND(2 ** (63 - ORDER_BITS) - 1)
    # In a list, those low bits are the event's position.
    return rows.withColumns({ROW_HASH: row_hash, EVENT_ORDER: row_hash if EVENT_ORDER in rows.columns else high})


def _row_id(rows: DataFrame, required_columns: list[RequiredColumn], key: RowKey | None) -> Column:
    if key:
        return identity.row_id()
    return identity.content_hash(rows, numbers=names_of(required_columns, kinds=NUMBER_KINDS))


def _present_in(frame: DataFrame, required_columns: Sequence[RequiredColumn]) -> list[RequiredColumn]:
    return [required_column for required_column in required_columns if required_column.name in frame.columns]


def _list_hash(rows: DataFrame, group: str, key: RowKey | None) -> Column:
    return F.xxhash64(identity.canonical_id(rows, group) if key else column(group).cast("string"))


def _typed_copy(frame: DataFrame, required_columns: Sequence[RequiredColumn], value_format: ValueFormat) -> DataFrame:
    """Ingest has typed a copy's columns, but for any that only another config or another model requires."""
    untyped = [each for each in required_columns if typed_as(each) not in (None, frame.schema[each.name].dataType)]
    return ParsedRows(frame, untyped, value_format).readable() if untyped else frame


def _may_be_within(period: Period, file: DataFile) -> bool:
    return file.oldest is None or file.newest is None or (file.newest >= period.start and file.oldest < period.end)


def _read_within(path: str, names: Sequence[str], time: str, period: Period) -> Iterator[pa.RecordBatch]:
    for batch in read_file(path, list(dict.fromkeys([*names, time]))):
        micros = batch[time].cast(pa.int64()).to_numpy()
        yield batch.select(list(names)).filter((micros >= period.start) & (micros < period.end))
