"""`ingest`: copy each source into a typed Delta table, or pin its version if it is a Delta table already."""

from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import names_of
from rec_spark.config.data import SPLITS
from rec_spark.datasets.forgotten import forgotten_in, rejects_without_forgotten, without_forgotten
from rec_spark.datasets.id_forms import settle_id_forms
from rec_spark.datasets.ingested import IngestedTables, is_join, sampled
from rec_spark.datasets.maintenance import inputs_fingerprint, move_pins
from rec_spark.datasets.matching import check_matches
from rec_spark.datasets.new_files import NewFiles
from rec_spark.datasets.opening import OpenedSource, open_sources
from rec_spark.datasets.row_keys import settle_row_key
from rec_spark.datasets.unnamed_time import has_unnamed_time
from rec_spark.errors import RecSparkError
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake import tables
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import column
from rec_spark.lake.tables import quoted
from rec_spark.lake.zones import session_zone
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE, SOURCE_ORDER, RowKey, values_hash
from rec_spark.sources.periods import Period
from rec_spark.sources.rejects import rejected_rows
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestedSource, IngestManifest

_REJECTS = "tables/rejects"
_MICROS_UP_TO_1973 = 10**14
# Statistics are slow to keep, and only those of the time, which is written first, let `data.window` skip files.
RAW_OPTIONS = {"delta.dataSkippingNumIndexedCols": "1"}


def ingest(context: Context, *, force: bool = False) -> IngestManifest:
    last = context.last_manifest(IngestManifest)
    # Rows whose zone is not recorded may have been read in another.
    force = force or (last is not None and last.time_zone is None)
    is_settled = last and not force and last.settings == IngestManifest.settings_fingerprint(context.config)
    if context.written_config.looks_for_time and not is_settled:
        context.config = context.written_config
        if has_unnamed_time(context):
            say("The rows have a timestamp, so the newest are held out. To ignore it, set `split.method: random`.")
            context.config = context.config.with_default_time()
    with context.scratch() as scratch:
        return _ingest(context, force=force, reads_all=force, scratch=scratch)


def _ingest(context: Context, *, force: bool, reads_all: bool, scratch: str) -> IngestManifest:
    config = context.config
    last = context.last_manifest(IngestManifest)
    arrivals = NewFiles(context, None if reads_all else last)
    opened = open_sources(context, new_files=arrivals, refresh=force, time_forms=last.time_forms if last else None)
    inputs = inputs_fingerprint(opened)
    if last and not force:
        move_pins(context, last, opened)
    if unchanged := context.manifest_if_unchanged(IngestManifest, inputs, force=force):
        return unchanged
    # `kept` is the last ingest if its table is kept, with only the new files appended.
    kept = last if arrivals.known else None
    main = opened["train"]
    time_forms = _time_forms(context, opened)
    if kept:
        stored_types = _read(context, kept.sources["train"].table).drop(KEY_HASH, OCCURRENCE, SOURCE_ORDER).dtypes
        has_same_types = set(stored_types) == set(tables.storable(main.readable).dtypes)
        # What the earlier rows took from a side table may have changed since, and all vectors need one length.
        has_vectors = names_of(main.required_columns, kinds=("vector",))
        if main.borrows or has_vectors or not has_same_types or kept.time_forms.get("train") != time_forms.get("train"):
            return _ingest(context, force=force, reads_all=True, scratch=scratch)
    for role, form in time_forms.items():
        time = opened[role].join_time or config.time_column
        say(f"{time} in {opened[role].source.name} is read as {form.description}.")

    to_store = dict(opened)
    if kept and not arrivals.new:
        del to_store["train"]
    settled = last.row_key if last else None
    key = settle_row_key(config, main.frame, main.required_columns, main.source.value_format, settled=settled)
    for role, source in to_store.items():
        if key and role in SPLITS:
            source.scan_keys(key, scratch=f"{scratch}/{role}")
    # Every source is checked before any is written, so that a bad one leaves the good tables as they were.
    rejects = _write_rejects(context, list(to_store.values()), kept, main_name=main.source.name)
    for role, source in to_store.items():
        source.audit.require_at_most(config.data.max_rejected, advice=f" All are in {context.path(_REJECTS)}.")
        if source.audit.rows == source.audit.rejected and not (kept and role == "train"):
            raise _no_rows_error(context, source)
    side_tables = [source.as_side_table() for role, source in opened.items() if is_join(role)]
    for side_table in side_tables:
        side_table.require_unique_keys()

    earlier = {"train": kept.sources["train"]} if kept else {}
    stored = {
        role: _store(context, role, source, earlier.get(role), key, scratch=f"{scratch}/{role}")
        for role, source in to_store.items()
    }
    sources = earlier | stored
    ingested = IngestManifest(
        settings=IngestManifest.settings_fingerprint(config),
        inputs=inputs,
        sources=sources,
        rejects=rejects,
        reading=IngestManifest.read_options_fingerprint(config),
        files=arrivals.known + arrivals.new,
        rows=sources["train"].rows,
        row_key=key,
        time_forms=time_forms,
        time_zone=config.data.time_zone or session_zone(context.spark),
        has_unnamed_time=context.config is not context.written_config,
    )
    if forgotten := forgotten_in(context):
        say("The rows of forgotten ids are left out.")
        ingested = ingested.model_copy(update={"forgotten": kept.forgotten if kept else forgotten.fingerprint})
    if config.time_column:
        ingested = _within_period(context, ingested, main, config.time_column)
    ingested = ingested.model_copy(update={"id_forms": settle_id_forms(IngestedTables(context, ingested))})
    if last and _is_backfill(context, ingested.period, last.production or last):
        say("This is a backfill, so `recommend` and `forecast` go on reading the later rows.")
        ingested = ingested.model_copy(update={"production": last.production or last})
    if side_tables:
        unmatched = _count_unmatched(IngestedTables(context, ingested), None if force else last)
        ingested = ingested.model_copy(update={"unmatched": unmatched})
    return context.write_manifest(ingested)


def _time_forms(context: Context, opened: dict[str, OpenedSource]) -> dict[str, TimeForm]:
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
        if set(side_table.key) <= set(rows.columns)
    }


def _read(context: Context, table: tables.Snapshot) -> DataFrame:
    return context.resolved(table).read(context.spark)


def _no_rows_error(context: Context, opened: OpenedSource) -> RecSparkError:
    keys = [f"data.{key}" for key in ("where", "window", "as_of") if getattr(context.config.data, key)]
    scope = f" within {' and '.join(keys)}" if keys else ""
    return RecSparkError(f"{opened.source.name} has no readable rows{scope}.")


def _write_rejects(
    context: Context, sources: list[OpenedSource], kept: IngestManifest | None, *, main_name: str
) -> tables.Snapshot | None:
    frames = [
        rejected_rows(opened.rows, opened.fault, source=opened.source.name)
        for opened in sources
        if opened.audit.rejected
    ]
    if kept and kept.rejects:
        frames.append(_read(context, kept.rejects).where(F.col("source") == main_name))
    if not frames and not tables.is_delta(context.path(_REJECTS)):
        return None
    empty = context.spark.createDataFrame([], "source string, reason string, row string")
    rejects = reduce(lambda left, right: left.unionByName(right), frames, empty)
    return context.relative(
        tables.overwrite(rejects_without_forgotten(context, rejects), context.table_to_write("rejects"))
    )


def _store(
    context: Context,
    role: str,
    opened: OpenedSource,
    earlier: IngestedSource | None,
    key: RowKey | None,
    *,
    scratch: str,
) -> IngestedSource:
    """Write a source's rows to its table, after those of `earlier` if there are any, or pin a Delta source."""
    audit = opened.audit
    table = opened.source.snapshot
    data = context.config.data
    if role not in SPLITS:
        key = None
    has_unique_keys = False
    # A limit may select different rows on each read, so with a limit even a Delta source is copied.
    if table is None or data.limit:
        earlier_rows = _read(context, earlier.table) if earlier else None
        rows = opened.readable
        if key:
            with_order = context.config.keeps_source_order
            rows = opened.identified(key, earlier=earlier_rows, scratch=scratch, with_order=with_order)
        if role in SPLITS:
            rows = sampled(rows, context.config, opened.required_columns, key)
        rows = without_forgotten(context, rows)
        path = context.table_to_write("raw" if role == "train" else f"raw_{role}")
        time_first = sorted(rows.columns, key=lambda name: name != context.config.time_column)
        rows = rows.select(*map(column, time_first))
        table = tables.append(rows, path) if earlier else tables.overwrite(rows, path, options=RAW_OPTIONS)
    elif key and not key.is_explicit:
        frame = opened.frame if key.has_time else opened.source.frame
        keys = frame.select(values_hash(frame, key.columns, opened.source.value_format).alias(KEY_HASH))
        has_unique_keys = keys.groupBy(KEY_HASH).count().where(F.col("count") > 1).isEmpty()

    row_count = audit.rows - audit.rejected
    noun = "new rows" if earlier else "rows"
    sample_note = f" A share of {data.sample:g} is used." if data.sample and role in SPLITS else ""
    say(
        f"Read {row_count:,} {noun} of {audit.source}. "
        f"The table is {table.location}, at version {table.version}.{sample_note}"
    )
    if audit.rejected:
        warn(f"{audit.rejected:,} more cannot be read, and are in {context.path(_REJECTS)}. In one, {audit.example}.")
    return IngestedSource(
        table=context.relative(table),
        rows=row_count + (earlier.rows if earlier else 0),
        rejected=audit.rejected + (earlier.rejected if earlier else 0),
        has_unique_keys=has_unique_keys,
    )


def _within_period(context: Context, ingested: IngestManifest, main: OpenedSource, time: str) -> IngestManifest:
    """Return the manifest with its period, the number of rows within that period, and the time of the newest."""
    period = main.period
    if period is None:
        stored = IngestedTables(context, ingested)
        period = stored.timeline(stored.table("train")).period()
    ingested = ingested.model_copy(update={"period": period})
    rows = IngestedTables(context, ingested).rows()
    micros = F.unix_micros(column(time))
    # Times in the future are ignored, unless there are no others.
    latest = F.coalesce(F.max(F.when(micros < tomorrow(), micros)), F.max(micros))
    row_count, oldest, newest = rows.agg(F.count("*"), F.min(micros), latest).collect()[0]
    if not row_count:
        raise _no_rows_error(context, main)
    form = main.source.value_format.time
    if form.unit and not form.is_unit_declared and oldest >= 0 and newest < _MICROS_UP_TO_1973:
        warn(
            f"{time} has small numbers, so they are taken for seconds from some start. That keeps their order. If they "
            "mean something else, set data.time_unit or data.time_format."
        )
    if period != Period():
        say(f"{row_count:,} rows lie within the period.")
    return ingested.model_copy(update={"rows": row_count, "newest": newest})
