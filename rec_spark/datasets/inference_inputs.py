"""Read and type the rows to run a trained model on, and join them to the current side tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn, names_of
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.matching import check_matches, require_same_keys
from rec_spark.datasets.opening import checked_side_source, source_reader
from rec_spark.datasets.side_tables import open_side_source, required_of_source
from rec_spark.lake.columns import column, normalized_name, rows_where
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.names import own_columns, with_implied_columns
from rec_spark.lake.streams import is_topic
from rec_spark.lake.table_history import is_readable
from rec_spark.lake.tables import latest
from rec_spark.sources.formulas import unescaped
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.parsing import FAULT, POSITION, require
from rec_spark.sources.periods import Period
from rec_spark.sources.reader import Source
from rec_spark.terminal import warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

VERSION = "model_version"
EVENT_TIME = "_rec_spark_event_time"
"""The microsecond as of which a row is scored."""
NOW = 2**56
"""The `EVENT_TIME` of a row that has no time. It is later than any event."""


@dataclass(frozen=True)
class InferenceInput:
    frame: DataFrame
    source_columns: list[str]
    """The columns that the source itself has, before any join."""
    values: dict[str, Column | str]
    """The typed value of each required column, or just its name if it needs no typing."""
    unreadable: Column

    def typed(self) -> DataFrame:
        """Return the required columns of the readable rows."""
        values = {name: column(value) if isinstance(value, str) else value for name, value in self.values.items()}
        readable = rows_where(self.frame, ~self.unreadable)
        return readable.select(*(value.alias(name) for name, value in values.items()))


def open_input(
    context: Context, rows: "str | DataFrame", required_columns: list[RequiredColumn], *, optional: tuple[str, ...] = ()
) -> Source:
    """Open a source for inference. A CSV file that rec_spark wrote has its formula escaping undone."""
    wanted = [*names_of(required_columns), *optional]
    numbers = context.config.number_patterns + names_of(required_columns, kinds=NUMBER_KINDS)
    source = source_reader(context, wanted=wanted, numbers=numbers, refresh=True).for_other_source().open(rows)
    if source.format == "csv" and _is_our_output(context, str(rows), source.frame.columns):
        source = source.with_frame(unescaped(source.frame))
    ingested = context.last_manifest(IngestManifest)
    for name in names_of(required_columns, kinds=("time",)):
        source = source.with_time_settled(name, earlier=ingested.time_forms.get("train") if ingested else None)
    return source


def with_event_time(context: Context, source: Source) -> Source:
    """Add `EVENT_TIME` if the source has the config's time column, so that its rows see only what came before them."""
    time = normalized_name(context.config.time_column or "")
    name = next((name for name in source.frame.columns if time and normalized_name(name) == time), None)
    if name is None:
        return source
    ingested = context.last_manifest(IngestManifest)
    value_format = source.with_time_settled(
        name, earlier=ingested.time_forms.get("train") if ingested else None
    ).value_format
    required_columns = [RequiredColumn(name, "time", "data.time")]
    require(source.frame, required_columns, source=source.name)
    parsed = ParsedRows(source.frame, required_columns, value_format)
    added = {EVENT_TIME: F.coalesce(F.unix_micros(parsed.values.get(name, column(name))), F.lit(NOW))}
    if dict(source.frame.dtypes)[name] == "string":
        # A row whose time cannot be read is rejected, since it would be scored from events that are later than it.
        other_fault = F.col(FAULT) if FAULT in source.frame.columns else F.lit(None)
        added[FAULT] = F.when(F.trim(column(name)) != "", parsed.fault).otherwise(other_fault)
    return source.with_frame(source.frame.withColumns(added))


def earliest_event_time(rows: DataFrame) -> int | None:
    earliest = rows.agg(F.min(EVENT_TIME)).collect()[0][0] if EVENT_TIME in rows.columns else None
    return None if earliest == NOW else earliest


def inference_input(
    context: Context,
    source: Source,
    required_columns: list[RequiredColumn],
    *,
    known: Callable[[], Sequence[SideTable]] | None = None,
) -> InferenceInput:
    """Type a source's rows, and add the required columns that it lacks.

    Those come from the side tables, or else from the tables that `known` returns.
    """
    frame = with_implied_columns(source.frame, context.config.implied_columns)
    required_names = names_of(required_columns)
    side_tables = []
    if not set(required_names) <= set(frame.columns):
        if context.config.time_column in required_names and any(join.time for join in context.config.data.joins):
            frame = with_event_time(context, source.with_frame(frame)).frame
        side_tables = [
            replace(table, event_time=EVENT_TIME) for table in side_table_histories(context, required_columns)
        ]
    required_here = required_of_source(frame, required_columns, side_tables)
    if known and not set(names_of(required_here)) <= set(frame.columns):
        side_tables += known()
        required_here = required_of_source(frame, required_columns, side_tables)
    require(frame, required_here, source=source.name_for_columns, is_delimited=source.is_delimited)

    rows = ParsedRows(
        frame, required_here, source.value_format, in_tasks=source.rows if frame is source.frame else None
    )
    if not _has_faults(rows, source, max_rejected=context.config.data.max_rejected):
        rows = replace(rows, is_checked=True)
    frame = frame.drop(POSITION)
    for side_table in side_tables:
        if side_table.columns_for(required_names, frame.columns) and not side_table.is_computed:
            _check_join(context, frame, side_table)
    return InferenceInput(
        frame=with_side_tables(frame, side_tables, required_names),
        source_columns=[name for name in own_columns(frame) if name not in (FAULT, EVENT_TIME)],
        values={name: rows.values.get(name, name) for name in required_names},
        unreadable=rows.fault.isNotNull(),
    )


def tables_for_inference(context: Context) -> IngestedTables:
    """Return the ingested tables. A Delta source whose pinned version is gone is read at its latest version."""
    ingested = context.ingested_for_inference()
    sources = dict(ingested.sources)
    for role, source in ingested.sources.items():
        if source.is_copy:
            continue
        if not is_readable(context.spark, source.table):
            location, in_catalog = source.table.location, source.table.in_catalog
            table = latest(context.spark, location, in_catalog=in_catalog)
            warn(f"Version {source.table.version} of {location} is gone, so version {table.version} is read.")
            sources[role] = source.model_copy(
                update={"table": table, "has_unique_keys": False, "is_all_readable": False, "has_repeats": True}
            )
    return IngestedTables(context, ingested.model_copy(update={"sources": sources}))


def production_rows(context: Context, required_columns: list[RequiredColumn], *, newest: bool = False) -> DataFrame:
    """Return all the ingested rows that inference reads, joined to the side tables as their sources are now.

    Where a side table keeps its history, each row takes the values from before it, or with `newest` the newest.
    """
    ingested = tables_for_inference(context)
    if set(names_of(required_columns)) <= set(ingested.table("train").columns):
        return ingested.every_row(also=required_columns)
    required_by_config = context.config.required_columns(ingested.columns())
    side_tables = side_table_histories(context, [*required_by_config, *required_columns])
    if newest:
        side_tables = [side_table.newest() for side_table in side_tables]
    return replace(ingested, side_tables=side_tables).every_row(also=required_columns)


def known_by_id(context: Context, frame: DataFrame, name: str) -> SideTable:
    """Return what the ingested rows tell of each id in a column, as a side table."""
    return SideTable("the ingested rows", frame, [name], context.ingested_for_inference().any_spelling([name]))


def with_version(frame: DataFrame, version: str, *, name: str = VERSION) -> DataFrame:
    return frame.select(*map(column, frame.columns), F.lit(version).alias(name))


def current_side_tables(context: Context, required_columns: list[RequiredColumn]) -> list[SideTable]:
    """Return the side tables as their sources are now, with the newest row of each key."""
    return [table.newest() for table in side_table_histories(context, required_columns)]


def side_table_histories(context: Context, required_columns: list[RequiredColumn]) -> list[SideTable]:
    """Read the side tables from their sources, which may be newer than the ingested copies."""
    data = context.config.data
    ingested = context.last_manifest(IngestManifest)
    time_forms = ingested.time_forms if ingested else {}
    numbers = names_of(required_columns, kinds=NUMBER_KINDS)
    reader = source_reader(context, wanted=names_of(required_columns), numbers=numbers)
    opened_joins = [
        checked_side_source(
            open_side_source(reader, join, time_form=time_forms.get(f"join{index}")), join, required_columns
        )
        for index, join in enumerate(data.joins)
    ]
    for opened_join in opened_joins:
        counts = opened_join.audit
        counts.require_at_most(data.max_rejected)
        if counts.rejected:
            warn(f"{counts.rejected:,} rows of {counts.source} cannot be read. In one, {counts.example}.")
    side_tables = [opened_join.as_side_table() for opened_join in opened_joins]
    for index, table in enumerate(side_tables):
        require_same_keys(context, table, f"join{index}")
    return [
        replace(
            table, frame=without_forgotten(context, table.frame), event_time=context.config.time_column
        ).with_unique_keys()
        for table in side_tables
    ]


def _has_faults(rows: ParsedRows, source: Source, *, max_rejected: float) -> bool:
    """Refuse unreadable rows, or warn of them if the config allows so many."""
    if not rows.can_have_faults:
        return False
    counts = rows.reject_counts(source=source.name, origins=source.origins)
    counts.require_at_most(max_rejected)
    if counts.rejected:
        warn(f"{counts.rejected:,} rows of {source.name} cannot be read, and get no result. In one, {counts.example}.")
    # A frame may give other rows the next time that it is read.
    return bool(counts.rejected or counts.has_empty_rows) or source.identity is None


def _check_join(context: Context, frame: DataFrame, side_table: SideTable) -> None:
    if set(side_table.key) <= set(frame.columns) and context.config.joins_to_rows(side_table.key):
        check_matches(side_table, frame, context.last_manifest(IngestManifest))


def _is_our_output(context: Context, path: str, columns: list[str]) -> bool:
    """Whether rec_spark wrote this file, which its column for the model's version shows.

    One of the config's sources never counts, whoever wrote it, because its text must stay as training read it.
    """
    data = context.config.data
    sources = [data.source, data.validation, data.test, *(join.source for join in data.joins)]
    is_source = storage.absolute(path) in [
        storage.absolute(source) for source in sources if source and not is_topic(source)
    ]
    return not is_source and any(name == VERSION or name.endswith(f"_{VERSION}") for name in columns)


def rows_of_any_time(
    context: Context, required_columns: Sequence[RequiredColumn] = (), *, since: int | None = None
) -> DataFrame:
    """Return the ingested rows, also those after `data.as_of`. They start `since` a microsecond, or with the period."""
    tables = tables_for_inference(context)
    period = Period(start=tables.ingested.period.start if since is None else since)
    return replace(tables, ingested=tables.ingested.model_copy(update={"period": period})).every_row(
        also=required_columns
    )
