"""`ingest`: copy each source into a typed Delta table, or pin its version if it is a Delta table already."""

import time

from pyspark.sql import functions as F

from rec_spark.config.columns import names_of
from rec_spark.datasets.forgotten import forgotten_in
from rec_spark.datasets.id_forms import settle_id_forms
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.maintenance import inputs_fingerprint, listing_fingerprint, move_pins
from rec_spark.datasets.matching import check_matches
from rec_spark.datasets.new_files import NewFiles
from rec_spark.datasets.opening import OpenedSource, open_sources
from rec_spark.datasets.row_keys import settle_row_key
from rec_spark.datasets.staging import copy_schema
from rec_spark.datasets.storing import no_rows_error, store_sources
from rec_spark.datasets.topic import land_messages
from rec_spark.datasets.unnamed_time import has_unnamed_time
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake import own_tables
from rec_spark.lake.clock import newest_time, tomorrow
from rec_spark.lake.columns import column
from rec_spark.lake.streams import is_topic
from rec_spark.lake.tables import quoted
from rec_spark.lake.zones import session_zone
from rec_spark.sources.cell_lists import ROW_NUMBER
from rec_spark.sources.periods import Period
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

_MICROS_UP_TO_1973 = 10**14


def ingest(context: Context, *, force: bool = False) -> IngestManifest:
    if context.source is None and is_topic(context.config.data.source):
        land_messages(context)
    last = context.last_manifest(IngestManifest)
    # Rows whose zone is not recorded may have been read in another.
    force = force or (last is not None and last.time_zone is None)
    is_settled = last and not force and last.settings == IngestManifest.settings_fingerprint(context.config)
    listing = None if force else listing_fingerprint(context)
    is_listed_alike = last and is_settled and listing and last.listing == listing
    if last and is_listed_alike and context.manifest_if_unchanged(IngestManifest, last.inputs, force=False):
        return last
    if context.written_config.looks_for_time and not is_settled:
        context.config = context.written_config
        if has_unnamed_time(context):
            say("The rows have a timestamp, so the newest are held out. To ignore it, set `split.method: random`.")
            context.config = context.config.with_default_time()
    return _ingest(context, listing, force=force, reads_all=force)


def _ingest(context: Context, listing: str | None, *, force: bool, reads_all: bool) -> IngestManifest:
    config, started = context.config, time.time()
    last = context.last_manifest(IngestManifest)
    arrivals = NewFiles(context, None if reads_all else last)
    opened = open_sources(context, new_files=arrivals, refresh=force, time_forms=last.time_forms if last else None)
    inputs = inputs_fingerprint(opened)
    if last and not force:
        move_pins(context, last, opened)
    if unchanged := context.manifest_if_unchanged(IngestManifest, inputs, force=force):
        return (
            unchanged
            if unchanged.listing == listing
            else context.write_manifest(unchanged.model_copy(update={"listing": listing}))
        )

    # `kept` is the last ingest if its table is kept, with only the new files appended.
    kept = last if arrivals.known else None
    main, time_forms = opened["train"], _time_forms(opened)
    if kept and not _fits_table(context, main, kept, time_forms):
        return _ingest(context, listing, force=force, reads_all=True)
    for role, form in time_forms.items():
        source = opened[role]
        say(f"{source.join_time or config.time_column} in {source.source.name} is read as {form.description}.")

    key = settle_row_key(config, main, settled=last.row_key if last else None)
    to_store = {role: source for role, source in opened.items() if role != "train" or arrivals.new or not kept}
    stored, rejects = store_sources(context, to_store, key, kept=kept, main_name=main.source.name)
    sources = ({"train": kept.sources["train"]} if kept else {}) | stored
    forgotten = forgotten_in(context)
    if forgotten:
        say("The rows of forgotten ids are left out.")
    ingested = IngestManifest(
        settings=IngestManifest.settings_fingerprint(config),
        inputs=inputs,
        sources=sources,
        rejects=rejects,
        reading=IngestManifest.read_options_fingerprint(config),
        files=arrivals.known + arrivals.new,
        listing=listing,
        read_at=started,
        rows=sources["train"].rows,
        row_key=key,
        time_forms=time_forms,
        time_zone=config.data.time_zone or session_zone(context.spark),
        forgotten=None if forgotten is None else kept.forgotten if kept else forgotten.fingerprint,
        has_unnamed_time=context.config is not context.written_config,
        list_column=main.list_column,
    )
    return context.write_manifest(_with_facts_of_tables(context, ingested, main, last, force=force))


def _fits_table(context: Context, main: OpenedSource, kept: IngestManifest, time_forms: dict[str, TimeForm]) -> bool:
    """Whether new rows can be appended to the last ingest's table."""
    schema = copy_schema(main, kept.row_key, with_order=context.config.keeps_source_order)
    table = own_tables.appendable(context.resolved(kept.sources["train"].table))
    has_same_columns = table is not None and set(table.schema) == set(schema)
    # What the earlier rows took from a side table may have changed since, and all vectors need one length.
    has_vectors = names_of(main.required_columns, kinds=("vector",))
    depends_on_all_rows = main.borrows or has_vectors or ROW_NUMBER in main.frame.columns
    return has_same_columns and not depends_on_all_rows and kept.time_forms.get("train") == time_forms.get("train")


def _with_facts_of_tables(
    context: Context, ingested: IngestManifest, main: OpenedSource, last: IngestManifest | None, *, force: bool
) -> IngestManifest:
    """Add the period, the ids' forms, the rows that inference goes on reading, and the rows with no match."""
    if time_column := context.config.time_column:
        ingested = _within_period(context, ingested, main, time_column)
    ingested = ingested.model_copy(update={"id_forms": settle_id_forms(IngestedTables(context, ingested))})
    if last and _is_backfill(context, ingested.period, last.production or last):
        say("This is a backfill, so `recommend` and `forecast` go on reading the later rows.")
        ingested = ingested.model_copy(update={"production": last.production or last})
    if context.config.data.joins:
        unmatched = _count_unmatched(IngestedTables(context, ingested), None if force else last)
        ingested = ingested.model_copy(update={"unmatched": unmatched})
    return ingested


def _time_forms(opened: dict[str, OpenedSource]) -> dict[str, TimeForm]:
    """Return the form of each source whose times are numbers, or text in any form that needs a choice."""
    forms = {}
    for role, source in opened.items():
        form = source.source.value_format.time
        has_time = names_of(source.required_columns, kinds=("time",))
        if has_time and (form.pattern or form.unit or form.compact or form.first):
            forms[role] = form
    return forms


def _is_backfill(context: Context, period: Period, production: IngestManifest) -> bool:
    """Return True if the period ends before the newest of the rows that inference reads."""
    time = context.config.time_column
    data = context.config.data
    if data.as_of is None or time is None:
        return False
    if production.newest is not None:
        return production.newest >= period.end
    stored = IngestedTables(context, production)
    table = stored.table("train")
    if time not in table.columns:
        return False
    later_rows = stored.timeline(table).within(Period(start=period.end, end=tomorrow()))
    return not later_rows.dropna(subset=quoted(time)).isEmpty()


def _count_unmatched(stored: IngestedTables, earlier: IngestManifest | None) -> dict[str, int]:
    """Count the rows with no match in each side table whose key is among their columns."""
    rows = stored.rows()
    return {
        side_table.name: check_matches(side_table, rows, earlier, is_training=True)
        for side_table in stored.typed_side_tables([])
        if set(side_table.key) <= set(rows.columns) and stored.context.config.joins_to_rows(side_table.key)
    }


def _within_period(context: Context, ingested: IngestManifest, main: OpenedSource, time: str) -> IngestManifest:
    """Return the manifest with its period, the number of rows within that period, and the time of the newest."""
    stored = IngestedTables(context, ingested)
    table = stored.files("train")
    times = [each for file in table.files for each in (file.oldest, file.newest) if each is not None] if table else []
    # The log has the times of a copy's files, but not which of the times in the future are mistakes.
    newest = max(times) if times and max(times) < tomorrow() else None
    period = main.period or stored.timeline(stored.table("train")).period(newest)
    ingested = ingested.model_copy(update={"period": period})
    if table and newest is not None and period == Period():
        row_count, oldest = sum(file.rows for file in table.files), min(times)
    else:
        micros = F.unix_micros(column(time))
        totals = IngestedTables(context, ingested).rows().agg(F.count("*"), F.min(micros), newest_time(micros))
        row_count, oldest, newest = totals.collect()[0]
    if not row_count or newest is None:
        raise no_rows_error(context.config, main.source.name)
    form = main.source.value_format.time
    if form.unit and not form.is_unit_declared and oldest >= 0 and newest < _MICROS_UP_TO_1973:
        warn(
            f"{time} has small numbers, so they are taken for seconds from some start. That keeps their order. If they "
            "mean something else, set data.time_unit or data.time_format."
        )
    if period != Period():
        say(f"{row_count:,} rows lie within the period.")
    return ingested.model_copy(update={"rows": row_count, "newest": newest})
