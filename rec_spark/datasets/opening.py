"""Open a config's sources, and check that they have the columns that it requires."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.data import Join
from rec_spark.datasets.ingested import join_key_names, side_time_names
from rec_spark.datasets.new_files import NewFiles
from rec_spark.datasets.side_tables import (
    advising_keys_of_join,
    borrowed_names,
    open_side_source,
    required_of_side_table,
    required_of_source,
    with_keys_of_join,
)
from rec_spark.errors import RecSparkError
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.frames import to_spark
from rec_spark.lake.ids import survey_ids
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.names import with_implied_columns, with_names_spelled_as
from rec_spark.lake.parquet import stored
from rec_spark.lake.table_history import last_version_on
from rec_spark.sources.identity import (
    KEY_HASH,
    POSITION,
    SOURCE_ORDER,
    RowKey,
    has_line_numbers,
    values_hash,
    with_identity,
    with_identity_from_keys,
)
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.parsing import FAULT, require
from rec_spark.sources.periods import Period, Timeline
from rec_spark.sources.reader import Source, SourceFiles, SourceReader
from rec_spark.sources.rejects import RejectCounts, audit
from rec_spark.sources.wide import wide_to_long
from rec_spark.terminal import say
from rec_spark.workspace.context import Context


@dataclass
class OpenedSource:
    source: Source
    frame: DataFrame
    """All of the source's rows, or only those within `period` if that is set."""
    required_columns: list[RequiredColumn]
    condition: str | None = None
    limit: int | None = None
    period: Period | None = None
    """The time range already applied to `frame`. None for file sources, which are filtered after ingest."""
    borrows: bool = False
    """Whether `frame` has columns of a side table, such as the time."""
    join_key: Sequence[str] = ()
    """The key, if this is a side table."""
    join_time: str | None = None
    _keys: DataFrame | None = None

    @property
    def rows(self) -> DataFrame:
        """The rows that `data.where` and `data.limit` select, untyped and including the unreadable ones."""
        return self._selected.frame

    @property
    def fault(self) -> Column:
        return self._selected.fault

    @property
    def readable(self) -> DataFrame:
        return self._selected.readable().drop(POSITION)

    @cached_property
    def audit(self) -> RejectCounts:
        if self._keys is not None and not self.condition:
            return audit(self._keys, F.col(FAULT), source=self.source.name, origins=self.source.origins)
        # A source with no identity needs a digest, to tell later whether its rows have changed.
        counts = self._selected.reject_counts(
            source=self.source.name, origins=self.source.origins, with_digest=self.source.identity is None
        )
        if self.join_key and counts.example:
            return replace(counts, example=with_keys_of_join(counts.example))
        return counts

    def as_side_table(self) -> SideTable:
        return SideTable(
            self.source.name, self.readable, self.join_key, self._keys_in_any_spelling, time=self.join_time
        )

    @cached_property
    def _keys_in_any_spelling(self) -> list[str]:
        surveys = survey_ids(self.readable, self.join_key)
        return [name for name in self.join_key if name not in surveys or surveys[name].form != "decimal"]

    def scan_keys(self, key: RowKey, *, scratch: str) -> None:
        """Store each row's key, position and fault, if its reader numbers lines.

        From those few bytes a row, `audit` needs no pass of its own, and `identified` no shuffle of whole rows.
        """
        if has_line_numbers(self.frame) and not (key.is_explicit or self.limit):
            key_hash = values_hash(self.frame, key.columns, self.source.value_format)
            keys = self.frame.select(key_hash.alias(KEY_HASH), POSITION, self._parse(self.frame).fault.alias(FAULT))
            self._keys = stored(keys, f"{scratch}/keys")

    def identified(
        self, key: RowKey, *, earlier: DataFrame | None, scratch: str, with_order: bool = False
    ) -> DataFrame:
        """Return the readable rows with their identities.

        Rows are numbered before `data.where` or a fault leaves any out, so that their identities depend on neither.
        """
        value_format = self.source.value_format
        frame = self.rows if self.limit else self.frame
        if with_order:
            frame = frame.withColumn(SOURCE_ORDER, F.monotonically_increasing_id())
        if self._keys is None:
            numbered = with_identity(frame, key, value_format, earlier=earlier)
        else:
            keys = self._keys.drop(FAULT)
            numbered = with_identity_from_keys(frame, key, value_format, keys, earlier=earlier, scratch=scratch)
        parsed = self._parse(numbered).where(self.condition)
        # Only a source with an identity is sure to give the rows that were audited.
        is_all_read = self.source.identity and not (self.audit.rejected or self.audit.has_empty_rows or self.limit)
        return parsed.typed() if is_all_read else parsed.readable()

    @cached_property
    def _selected(self) -> ParsedRows:
        selected = self._parse(self.frame).where(self.condition)
        if self.limit:
            return self._parse(selected.frame.limit(self.limit))
        return selected

    def _parse(self, frame: DataFrame) -> ParsedRows:
        return ParsedRows(frame, self.required_columns, self.source.value_format)


def source_reader(
    context: Context, *, wanted: Collection[str], numbers: Collection[str], refresh: bool = False
) -> SourceReader:
    """Return a reader with the config's `data` options, which looks for the `wanted` columns and the join keys."""
    config = context.config
    names = [*wanted, *join_key_names(config), *side_time_names(config)]
    return SourceReader(context.spark, config.data, context.cache, names, numbers, refresh=refresh)


def main_source_of(context: Context) -> "str | DataFrame":
    main = context.config.data.source if context.source is None else to_spark(context.spark, context.source)
    if main is None:
        raise RecSparkError("data.source is missing. Name a file or a table there, or pass a DataFrame as `source`.")
    return main


def open_sources(
    context: Context,
    *,
    new_files: NewFiles | None = None,
    refresh: bool = False,
    time_forms: Mapping[str, TimeForm] | None = None,
) -> dict[str, OpenedSource]:
    """Return the config's sources by role: `train`, `validation`, `test`, then `join0` and so on.

    If the main source is files, `new_files` chooses which of them to read. By default all are read. Where a source's
    times fit several forms, its form in `time_forms` decides, or else that of the main source.
    """
    config, data = context.config, context.config.data
    time_forms = time_forms or {}
    main = main_source_of(context)
    wanted = names_of(config.required_columns())
    reader = source_reader(context, wanted=wanted, numbers=config.number_patterns, refresh=refresh)

    main_source = _open_main_source(reader, main, new_files)
    if config.wide_series:
        main_source = wide_to_long(main_source, config.wide_series)
    side_sources = [
        _as_of_day(reader, join, data.as_of, time_forms.get(f"join{index}")) for index, join in enumerate(data.joins)
    ]
    columns = _column_names([main_source, *side_sources])
    borrowed = borrowed_names(main_source.frame, config.required_columns(columns))
    opened_joins = {}
    for index, (source, join) in enumerate(zip(side_sources, data.joins, strict=True)):
        if join.time and (supplied := [name for name in borrowed if name in source.frame.columns]):
            raise RecSparkError(
                f"{source.name} gives the rows their {supplied[0]}, so it has one row for each key. "
                "In its entry of data.joins, write `static: true` in place of `time`."
            )
        with advising_keys_of_join():
            if config.time_column in borrowed and not join.time:
                source = source.with_time_settled(config.time_column, earlier=time_forms.get(f"join{index}"))
        opened_joins[f"join{index}"] = checked_side_source(
            source, join, config.required_columns(columns), also=borrowed
        )

    def checked(source: Source, *, is_main: bool, earlier: TimeForm | None) -> OpenedSource:
        required_columns = config.required_columns(columns, main=is_main)
        frame = with_names_spelled_as(source.frame, names_of(required_columns), source=source.name)
        source = replace(source, frame=frame).with_time_settled(config.time_column, earlier=earlier)
        source, join_keys = _with_borrowed_columns(source, required_columns, opened_joins.values())
        frame = with_implied_columns(source.frame, config.implied_columns)
        side_tables = [opened_join.as_side_table() for opened_join in opened_joins.values()]
        required_columns = required_of_source(frame, required_columns, side_tables) + join_keys
        require(frame, required_columns, source=source.name_for_columns, is_delimited=source.is_delimited)
        period = None
        if is_main and config.time_column and not source.is_files:
            timeline = Timeline(frame, config.time_column, data, source.value_format.time)
            period = timeline.period()
            frame = timeline.within(period)
        return OpenedSource(source, frame, required_columns, data.where, data.limit, period, borrows=bool(join_keys))

    opened = {"train": checked(main_source, is_main=True, earlier=time_forms.get("train"))}
    for role, location in (("validation", data.validation), ("test", data.test)):
        if location is not None:
            source = reader.for_other_source().open(location)
            opened[role] = checked(source, is_main=False, earlier=opened["train"].source.value_format.time)
    return opened | opened_joins | open_proposal_tables(context, time_forms)


def open_proposal_tables(context: Context, time_forms: Mapping[str, TimeForm]) -> dict[str, OpenedSource]:
    """Return the user's own tables of candidates, by role."""
    opened = {}
    for role, (options, optional) in context.config.proposal_tables.items():
        wanted = [*options.key, *names_of(optional)]
        reader = source_reader(context, wanted=wanted, numbers=names_of(optional, kinds=("number",)))
        source = open_side_source(reader, options, time_form=time_forms.get(role, time_forms.get("train")))
        required_columns = [
            replace(each, key="candidates.from") for each in required_of_side_table(source.frame, options, optional)
        ]
        require(source.frame, required_columns, source=source.name_for_columns, is_delimited=source.is_delimited)
        opened[role] = OpenedSource(source, source.frame, required_columns, join_time=options.time)
    return opened


def checked_side_source(
    source: Source, join: Join, required_columns: list[RequiredColumn], *, also: Collection[str] = ()
) -> OpenedSource:
    """Check that a join's source has the key, and that the columns it supplies have usable types."""
    required_columns = required_of_side_table(source.frame, join, required_columns, also=also)
    with advising_keys_of_join():
        require(source.frame, required_columns, source=source.name_for_columns, is_delimited=source.is_delimited)
    return OpenedSource(source, source.frame, required_columns, join_key=join.key, join_time=join.time)


def _as_of_day(reader: SourceReader, join: Join, day: date | None, time_form: TimeForm | None) -> Source:
    """Open a side table. With `day`, a Delta table is read at its last version of that day, if it had one by then."""
    source = open_side_source(reader, join, time_form=time_form)
    if day is None or source.snapshot is None or join.version is not None:
        return source
    version = last_version_on(reader.spark, source.snapshot, day)
    if version in (None, source.snapshot.version):
        return source
    say(f"{source.name} is read as it was on {day}, at version {version}.")
    return open_side_source(reader, join.model_copy(update={"version": version}), time_form=time_form)


def _with_borrowed_columns(
    source: Source, required_columns: list[RequiredColumn], opened_joins: Iterable[OpenedSource]
) -> tuple[Source, list[RequiredColumn]]:
    """Join the time, the label and their like from the side tables. Return the source, and the keys that it took."""
    names = borrowed_names(source.frame, required_columns)
    side_tables = [opened_join.as_side_table() for opened_join in opened_joins]
    suppliers = [side_table for side_table in side_tables if side_table.columns_for(names, source.frame.columns)]
    if not suppliers:
        return source, []
    frame = with_side_tables(source.frame, side_tables, names)
    keys = [RequiredColumn(name, "id", "data.joins") for side_table in suppliers for name in side_table.key]
    require(frame, keys, source=source.name)
    # These are no longer the rows of a table that could be pinned.
    return replace(source, frame=frame, snapshot=None), keys


def _open_main_source(reader: SourceReader, main: "str | DataFrame", new_files: NewFiles | None) -> Source:
    located = reader.locate(main)
    if not isinstance(located, SourceFiles):
        return located
    files = new_files.choose(located.path, located.files) if new_files else located.files
    return reader.read(located, files)


def _column_names(sources: list[Source]) -> list[str]:
    names = [name for source in sources for name in source.frame.columns if name != POSITION]
    return list(dict.fromkeys(names))
