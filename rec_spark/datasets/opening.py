"""Open a config's sources, and check that they have the columns that it requires."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from pyspark.sql import Column, DataFrame

from rec_spark import storage
from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.data import Join
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.event_rows import as_events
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
from rec_spark.datasets.topic import landed_folder
from rec_spark.errors import RecSparkError
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.columns import with_columns
from rec_spark.lake.frames import to_spark
from rec_spark.lake.ids import survey_ids, text_columns
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.own_tables import plainly_typed
from rec_spark.lake.streams import is_topic
from rec_spark.lake.table_history import last_version_on
from rec_spark.lake.tasks import ArrowRows
from rec_spark.sources.identity import KeyColumn, spelled_by_spark
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.parsing import FAULT, POSITION, require
from rec_spark.sources.periods import Period, Timeline
from rec_spark.sources.reader import Source, SourceFiles, SourceReader
from rec_spark.sources.rejects import RejectCounts, digest_of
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
    list_column: str | None = None
    """The column whose lists of items have become rows."""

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
        return self.advised(self._selected.reject_counts(source=self.source.name, origins=self.source.origins))

    def advised(self, counts: RejectCounts) -> RejectCounts:
        """Make the advice on a fault name this source's own keys."""
        return (
            replace(counts, example=with_keys_of_join(counts.example)) if self.join_key and counts.example else counts
        )

    @cached_property
    def identity(self) -> object:
        """A value that changes when the rows do. The rows of a source that has none of its own are hashed."""
        return self.source.identity or (digest_of(self.rows), self.rows.dtypes)

    def in_tasks(self, names: Sequence[str], key_columns: Sequence[KeyColumn] = ()) -> ArrowRows:
        """Return some columns with what `hash_rows` needs. `data.where` is applied only if a limit depends on it."""
        frame = self.rows if self.limit else self.frame
        spelled = spelled_by_spark(frame, key_columns)
        if frame is self.source.frame and self.source.rows and not spelled:
            return self.source.in_tasks(names)
        frame = plainly_typed(with_columns(frame, spelled))
        return ArrowRows.of_frame(frame, {name: name for name in (*names, *spelled)})

    def as_side_table(self, readable: DataFrame | None = None) -> SideTable:
        """`readable` stands for the source's readable rows, if there is a copy of them."""
        rows = self.readable if readable is None else readable
        names = text_columns(rows, self.join_key)
        in_tasks = (
            self.source.in_tasks(names)
            if self.source.rows
            else ArrowRows.of_frame(rows, dict(zip(names, names, strict=True)))
        )
        surveys = survey_ids(in_tasks, names)
        any_spelling = [name for name in self.join_key if name not in surveys or surveys[name].form != "decimal"]
        return SideTable(self.source.name, rows, self.join_key, any_spelling, time=self.join_time)

    @property
    def columns_offered(self) -> SideTable:
        """The side table, good only for saying which columns it supplies. That reads no row."""
        return SideTable(self.source.name, self.frame.drop(POSITION, FAULT), self.join_key, time=self.join_time)

    @cached_property
    def _selected(self) -> ParsedRows:
        selected = self._parse(self.frame).where(self.condition)
        if self.limit:
            return self._parse(selected.frame.limit(self.limit))
        return selected

    def _parse(self, frame: DataFrame) -> ParsedRows:
        in_tasks = self.source.rows if frame is self.source.frame else None
        return ParsedRows(frame, self.required_columns, self.source.value_format, in_tasks=in_tasks)


def source_reader(
    context: Context, *, wanted: Collection[str], numbers: Collection[str], refresh: bool = False
) -> SourceReader:
    """Return a reader with the config's `data` options, which looks for the `wanted` columns and the join keys."""
    config = context.config
    names = [*wanted, *join_key_names(config), *side_time_names(config)]
    return SourceReader(lambda: context.spark, config.data, context.cache, names, numbers, refresh=refresh)


def main_source_of(context: Context) -> "str | DataFrame":
    main = context.config.data.source if context.source is None else to_spark(context.spark, context.source)
    if main is None:
        raise RecSparkError("data.source is missing. Name a file or a table there, or pass a DataFrame as `source`.")
    if is_topic(main) and not storage.children(landed_folder(context)):
        raise RecSparkError(f"{storage.without_secrets(str(main))} has had no readable message yet.")
    return landed_folder(context) if is_topic(main) else main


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
    locations = {
        role: name for role, name in (("validation", data.validation), ("test", data.test)) if name is not None
    }
    held_out, list_column = [reader.for_other_source().open(name) for name in locations.values()], None
    if isinstance(config, RecommenderConfig):
        (main_source, *held_out), list_column = as_events(
            [main_source, *held_out], config, joined=_column_names(side_sources)
        )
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
        source = source.with_names(names_of(required_columns)).with_time_settled(config.time_column, earlier=earlier)
        source, join_keys = _with_borrowed_columns(source, required_columns, opened_joins.values())
        source = source.with_names((), config.implied_columns)
        frame, side_tables = source.frame, [opened_join.columns_offered for opened_join in opened_joins.values()]
        required_columns = required_of_source(frame, required_columns, side_tables) + join_keys
        require(frame, required_columns, source=source.name_for_columns, is_delimited=source.is_delimited)
        period = None
        if is_main and config.time_column and not source.is_files:
            timeline = Timeline(frame, config.time_column, data, source.value_format.time)
            period = timeline.period()
            frame = timeline.within(period)
        return OpenedSource(source, frame, required_columns, data.where, data.limit, period, borrows=bool(join_keys))

    opened = {
        "train": replace(checked(main_source, is_main=True, earlier=time_forms.get("train")), list_column=list_column)
    }
    for role, source in zip(locations, held_out, strict=True):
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
    source: Source, required_columns: list[RequiredColumn], opened_joins: Collection[OpenedSource]
) -> tuple[Source, list[RequiredColumn]]:
    """Join the time, the label and their like from the side tables. Return the source, and the keys that it took."""
    names = borrowed_names(source.frame, required_columns)
    suppliers = [
        each.columns_offered for each in opened_joins if each.columns_offered.columns_for(names, source.frame.columns)
    ]
    if not suppliers:
        return source, []
    side_tables = [opened_join.as_side_table().with_unique_keys() for opened_join in opened_joins]
    frame = with_side_tables(source.frame, side_tables, names)
    keys = [RequiredColumn(name, "id", "data.joins") for side_table in suppliers for name in side_table.key]
    require(frame, keys, source=source.name)
    # These are no longer the rows of a table that could be pinned.
    return replace(source.with_frame(frame), snapshot=None), keys


def _open_main_source(reader: SourceReader, main: "str | DataFrame", new_files: NewFiles | None) -> Source:
    located = reader.locate(main)
    if not isinstance(located, SourceFiles):
        return located
    files = new_files.choose(located.path, located.files) if new_files else located.files
    return reader.read(located, files)


def _column_names(sources: list[Source]) -> list[str]:
    names = [name for source in sources for name in source.frame.columns if name != POSITION]
    return list(dict.fromkeys(names))
