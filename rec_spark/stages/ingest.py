"""`ingest`: each source becomes a typed Delta table, or is pinned if it is one."""

from dataclasses import asdict
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import IngestedTables, sampled
from rec_spark.datasets.new_files import NewFiles
from rec_spark.datasets.opening import OpenedSource, as_side_tables, open_sources
from rec_spark.datasets.row_keys import settle_row_key
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import column
from rec_spark.lake.tables import quoted
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE, RowKey, values_hash
from rec_spark.sources.parsing import ValueFormat
from rec_spark.sources.periods import Period, Timeline
from rec_spark.sources.rejects import rejected_rows
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestedSource, IngestManifest, fingerprint, new_id

_REJECTS = "tables/rejects"
# The years 1982 to 2064, as a spreadsheet numbers their days.
_SPREADSHEET_DAYS = range(30_000, 60_000)


def ingest(context: Context, *, force: bool = False) -> IngestManifest:
    config, last = context.config, context.last(IngestManifest)
    arrivals = NewFiles(context, None if force else last)
    opened = open_sources(context, choose=arrivals.choose, refresh=force)
    inputs = fingerprint([own.source.identity or (own.audit, own.rows.dtypes) for own in opened.values()])
    if last and last.inputs == fingerprint(list(map(_format_1_identity, opened.values()))):
        inputs = last.inputs
    if unchanged := context.unchanged(IngestManifest, inputs, force=force):
        return unchanged
    kept = last if arrivals.known else None
    main = opened["train"]
    if kept:
        stored_types = _read(context, kept.sources["train"].table).drop(KEY_HASH, OCCURRENCE).dtypes
        if set(stored_types) != set(main.readable.dtypes):
            return ingest(context, force=True)

    # Every source is judged before any is written, so that a bad one leaves the good tables as they were.
    fresh = {role: own for role, own in opened.items() if role != "train" or arrivals.new or not kept}
    rejects = _write_rejects(context, list(fresh.values()), kept, main=opened["train"].source.name)
    for role, own in fresh.items():
        own.audit.require_at_most(config.data.max_rejected, advice=f" All are in {context.path(_REJECTS)}.")
        if own.audit.rows == own.audit.rejected and not (kept and role == "train"):
            raise _no_rows(context, own)
    side_tables = as_side_tables([own for role, own in opened.items() if role not in SPLITS], config.data.joins)
    for side_table in side_tables:
        side_table.require_unique_keys()

    settled = last.row_key if last else None
    key = settle_row_key(config, main.frame, main.required_columns, main.source.value_format, settled=settled)
    earlier = {"train": kept.sources["train"]} if kept else {}
    sources = earlier | {role: _store(context, role, own, earlier.get(role), key) for role, own in fresh.items()}
    ingested = IngestManifest(
        settings=IngestManifest.settings_of(config),
        inputs=inputs,
        sources=sources,
        rejects=rejects,
        reading=IngestManifest.reading_of(config),
        files=arrivals.known + arrivals.new,
        rows=sources["train"].rows,
        row_key=key,
    )
    if config.time_column:
        ingested = _within_period(context, ingested, opened["train"], config.time_column)
    if last and _is_backfill(context, ingested.period, last.production or last):
        say("This is a backfill, so `recommend` and `forecast` go on reading the later rows.")
        ingested = ingested.model_copy(update={"production": last.production or last})
    if side_tables:
        rows = IngestedTables(context, ingested).rows()
        unmatched = {
            side_table.name: side_table.unmatched(rows)
            for side_table in side_tables
            if set(side_table.key) <= set(rows.columns)
        }
        for name, count in unmatched.items():
            say(f"{count:,} rows have no match in {name}." + " They are kept, with nulls." * bool(count))
        ingested = ingested.model_copy(update={"unmatched": unmatched})
    return context.record(ingested)


def with_row_key(context: Context, ingested: IngestManifest) -> IngestManifest:
    """Give rows that were ingested in format 1 a key, without reading their sources again."""
    config, stored = context.config, IngestedTables(context, ingested)
    if ingested.row_key or not isinstance(config, LabelledConfig):
        return ingested
    value_format = ValueFormat(config.data.decimal, config.data.time_format)
    key = settle_row_key(
        config, stored.table("train"), config.required_columns(stored.columns()), value_format, settled=None
    )
    return context.record(ingested.model_copy(update={"id": new_id(), "row_key": key}))


def _format_1_identity(opened: OpenedSource) -> object:
    if opened.source.identity:
        return opened.source.identity
    audit = asdict(opened.audit)
    audit["digest"] = audit.pop("format_1_digest")
    return audit, opened.rows.dtypes


def _is_backfill(context: Context, period: Period, production: IngestManifest) -> bool:
    """Whether the period ends before the newest of the rows that inference reads."""
    time, data = context.config.time_column, context.config.data
    if data.as_of is None or time is None:
        return False
    if production.newest is not None:
        return production.newest >= period.end
    table = IngestedTables(context, production).table("train")
    later = Period(start=period.end, end=tomorrow())
    return time in table.columns and not Timeline(table, time, data).within(later).dropna(subset=quoted(time)).isEmpty()


def _read(context: Context, table: tables.Snapshot) -> DataFrame:
    return context.resolved(table).read(context.spark)


def _no_rows(context: Context, opened: OpenedSource) -> RecSparkError:
    keys = [f"data.{key}" for key in ("where", "window", "as_of") if getattr(context.config.data, key)]
    return RecSparkError(f"{opened.source.name} has no readable rows{' within ' * bool(keys)}{' and '.join(keys)}.")


def _write_rejects(
    context: Context, fresh: list[OpenedSource], kept: IngestManifest | None, *, main: str
) -> tables.Snapshot | None:
    frames = [rejected_rows(own.rows, own.fault, source=own.source.name) for own in fresh if own.audit.rejected]
    if kept and kept.rejects:
        frames.append(_read(context, kept.rejects).where(F.col("source") == main))
    if not frames and not tables.is_delta(context.path(_REJECTS)):
        return None
    none = context.spark.createDataFrame([], "source string, reason string, row string")
    rejects = reduce(lambda left, right: left.unionByName(right), frames, none)
    return context.relative(tables.overwrite(rejects, context.table_to_write("rejects")))


def _store(
    context: Context, role: str, opened: OpenedSource, earlier: IngestedSource | None, key: RowKey | None
) -> IngestedSource:
    found, table, data = opened.audit, opened.source.snapshot, context.config.data
    key, has_unique_keys = key if role in SPLITS else None, False
    # Which rows a limit takes may differ from one reading to the next, so they are copied.
    if table is None or data.limit:
        earlier_rows = _read(context, earlier.table) if earlier else None
        rows = opened.identified(key, earlier=earlier_rows) if key else opened.readable
        rows = sampled(rows, context.config, opened.required_columns, key) if role in SPLITS else rows
        path = context.table_to_write("raw" if role == "train" else f"raw_{role}")
        # Delta keeps statistics for only the first columns, and a window needs the time's to pass over files.
        rows = rows.select(*map(column, sorted(rows.columns, key=lambda name: name != context.config.time_column)))
        table = tables.append(rows, path) if earlier else tables.overwrite(rows, path)
    elif key and not key.is_explicit:
        frame = opened.frame if key.has_time else opened.source.frame
        keys = frame.select(values_hash(frame, key.columns, opened.source.value_format).alias(KEY_HASH))
        has_unique_keys = keys.groupBy(KEY_HASH).count().where(F.col("count") > 1).isEmpty()
    count = found.rows - found.rejected
    share = f" A share of {data.sample:g} is used." if data.sample and role in SPLITS else ""
    say(
        f"Read {count:,} {'new ' * bool(earlier)}rows of {found.source}. "
        f"The table is {table.location}, at version {table.version}.{share}"
    )
    if found.rejected:
        warn(f"{found.rejected:,} more cannot be read, and are in {context.path(_REJECTS)}. In one, {found.example}.")
    before = (earlier.rows, earlier.rejected) if earlier else (0, 0)
    return IngestedSource(
        table=context.relative(table),
        rows=before[0] + count,
        rejected=before[1] + found.rejected,
        has_unique_keys=has_unique_keys,
    )


def _within_period(context: Context, ingested: IngestManifest, main: OpenedSource, time: str) -> IngestManifest:
    period = (
        main.period or Timeline(_read(context, ingested.sources["train"].table), time, context.config.data).period()
    )
    ingested = ingested.model_copy(update={"period": period})
    rows = IngestedTables(context, ingested).rows()
    micros = F.unix_micros(column(time))
    latest = F.coalesce(F.max(F.when(micros < tomorrow(), micros)), F.max(micros))
    count, oldest, newest = rows.agg(F.count("*"), F.min(micros), latest).collect()[0]
    if not count:
        raise _no_rows(context, main)
    if period != Period():
        if oldest // 10**6 in _SPREADSHEET_DAYS and newest // 10**6 in _SPREADSHEET_DAYS:
            raise RecSparkError(
                f"{time} has numbers such as {newest // 10**6}, which may be a spreadsheet's days and not seconds "
                "since 1970. data.window and data.as_of need to know, so save the column as dates."
            )
        say(f"{count:,} rows lie within the period.")
    return ingested.model_copy(update={"rows": count, "newest": newest})
