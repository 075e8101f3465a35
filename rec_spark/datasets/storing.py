"""Check every source of an ingest, and only then make each a table: a copy of its rows, or a pinned version."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.config.root import Config
from rec_spark.datasets.forgotten import forgotten_in, rejects_without_forgotten, without_forgotten
from rec_spark.datasets.ingested import is_join, sampled
from rec_spark.datasets.opening import OpenedSource
from rec_spark.datasets.staging import StagedCopy
from rec_spark.errors import RecSparkError
from rec_spark.lake import own_tables, tables
from rec_spark.lake.delta_log import TableFiles
from rec_spark.lake.tables import Snapshot
from rec_spark.sources.identity import KEY_HASH, RowKey, values_hash
from rec_spark.sources.rejects import RejectCounts, rejected_rows
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestedSource, IngestManifest

_REJECTS = "tables/rejects"


def store_sources(
    context: Context,
    opened: Mapping[str, OpenedSource],
    key: RowKey | None,
    *,
    kept: IngestManifest | None,
    main_name: str,
) -> tuple[dict[str, IngestedSource], Snapshot | None]:
    """Return the sources by role, and the table of rejects. With `kept`, the main source's rows are appended to it."""
    config = context.config
    with ExitStack() as stack:
        copies = {
            role: _staged(context, role, source, key, kept if role == "train" else None, stack)
            for role, source in opened.items()
            # A limit may select different rows on each read, so with a limit even a Delta source is copied.
            if source.source.snapshot is None or config.data.limit
        }
        audits = {role: (copies.get(role) or source).audit for role, source in opened.items()}
        rejected = [
            copies[role].rejected
            if role in copies
            else rejected_rows(source.rows, source.fault, source=source.source.name)
            for role, source in opened.items()
            if audits[role].rejected
        ]
        if kept and kept.rejects:
            rejected.append(context.read(kept.rejects).where(F.col("source") == main_name))
        rejects = _write_rejects(context, rejected)
        for role, counts in audits.items():
            counts.require_at_most(config.data.max_rejected, advice=f" All are in {context.path(_REJECTS)}.")
            if counts.rows == counts.rejected and not (kept and role == "train"):
                raise no_rows_error(config, counts.source)
        has_repeats = {}
        for role in filter(is_join, opened):
            side_table = opened[role].as_side_table(copies[role].readable if role in copies else None)
            has_repeats[role] = side_table.with_unique_keys() is not side_table
        files = {role: copy.kept_files(_selection(context, role, copy.opened, key)) for role, copy in copies.items()}

        sources = {}
        for role, source in opened.items():
            earlier = kept.sources["train"] if kept and role == "train" else None
            if role not in copies:
                sources[role] = _pinned(source, key if role in SPLITS else None)
            else:
                table = _commit(context, role, TableFiles(copies[role].schema, files[role]), earlier)
                sources[role] = _with_earlier(context.relative(table), audits[role], earlier)
            sources[role] = sources[role].model_copy(update={"has_repeats": has_repeats.get(role, False)})
            _announce(
                context, role, context.resolved(sources[role].table), audits[role], is_appended=earlier is not None
            )
    return sources, rejects


def no_rows_error(config: Config, source: str) -> RecSparkError:
    keys = [f"data.{key}" for key in ("where", "window", "as_of") if getattr(config.data, key)]
    return RecSparkError(f"{source} has no readable rows{' within ' + ' and '.join(keys) if keys else ''}.")


def _location(context: Context, role: str) -> str:
    return context.table_to_write("raw" if role == "train" else f"raw_{role}")


def _staged(
    context: Context, role: str, opened: OpenedSource, key: RowKey | None, kept: IngestManifest | None, stack: ExitStack
) -> StagedCopy:
    config = context.config
    earlier = own_tables.appendable(context.resolved(kept.sources["train"].table)) if kept else None
    return StagedCopy.write(
        opened,
        stack.enter_context(own_tables.new_files(_location(context, role))),
        key if role in SPLITS else None,
        time=config.time_column,
        with_order=config.keeps_source_order,
        earlier=earlier.files if earlier else (),
    )


def _selection(
    context: Context, role: str, opened: OpenedSource, key: RowKey | None
) -> Callable[[DataFrame], DataFrame] | None:
    """Return what leaves out the rows of forgotten ids and those beyond the sample, if there can be any."""
    is_sampled = context.config.data.sample and role in SPLITS
    if not is_sampled and forgotten_in(context) is None:
        return None
    return lambda rows: without_forgotten(
        context, sampled(rows, context.config, opened.required_columns, key) if is_sampled else rows
    )


def _commit(context: Context, role: str, table: TableFiles, earlier: IngestedSource | None) -> Snapshot:
    location = _location(context, role)
    if earlier:
        return own_tables.append(context.resolved(earlier.table), table.files)
    return own_tables.commit(context.spark, location, table)


def _with_earlier(table: Snapshot, counts: RejectCounts, earlier: IngestedSource | None) -> IngestedSource:
    rows, rejected = (earlier.rows, earlier.rejected) if earlier else (0, 0)
    return IngestedSource(table=table, rows=rows + counts.rows - counts.rejected, rejected=rejected + counts.rejected)


def _pinned(opened: OpenedSource, key: RowKey | None) -> IngestedSource:
    assert opened.source.snapshot is not None
    has_unique_keys = False
    if key and not key.is_explicit:
        frame = opened.frame if key.has_time else opened.source.frame
        keys = frame.select(values_hash(frame, key.columns, opened.source.value_format).alias(KEY_HASH))
        has_unique_keys = keys.groupBy(KEY_HASH).count().where(F.col("count") > 1).isEmpty()
    counts = opened.audit
    facts = {"has_unique_keys": has_unique_keys, "is_all_readable": not (counts.rejected or counts.has_empty_rows)}
    return _with_earlier(opened.source.snapshot, counts, None).model_copy(update=facts)


def _write_rejects(context: Context, frames: list[DataFrame]) -> Snapshot | None:
    if not frames and not tables.is_delta(context.path(_REJECTS)):
        return None
    empty = context.spark.createDataFrame([], "source string, reason string, row string")
    rejects = rejects_without_forgotten(context, reduce(lambda left, right: left.unionByName(right), frames, empty))
    return context.relative(own_tables.overwrite(rejects, context.table_to_write("rejects")))


def _announce(context: Context, role: str, table: Snapshot, counts: RejectCounts, *, is_appended: bool) -> None:
    sample = context.config.data.sample
    sample_note = f" A share of {sample:g} is used." if sample and role in SPLITS else ""
    say(
        f"Read {counts.rows - counts.rejected:,} {'new rows' if is_appended else 'rows'} of {counts.source}. "
        f"The table is {table.location}, at version {table.version}.{sample_note}"
    )
    if counts.rejected:
        warn(f"{counts.rejected:,} more cannot be read, and are in {context.path(_REJECTS)}. In one, {counts.example}.")
