"""`forget`: erase some ids from a pipeline's tables and from its served models. Every step can be repeated."""

from collections.abc import Callable, Mapping

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.forgotten import Forgotten, record, rejects_without_forgotten, without_forgotten
from rec_spark.datasets.inference_inputs import VERSION, open_input
from rec_spark.datasets.ingested import IngestedTables, join_key_names
from rec_spark.datasets.stream_rejects import STREAM_REJECTS
from rec_spark.datasets.topic import erase_landed
from rec_spark.errors import RecSparkError, listing
from rec_spark.family import CanStream, family_of
from rec_spark.lake import delta_log, own_tables, tables
from rec_spark.lake.columns import as_text, column, is_internal
from rec_spark.lake.ids import canonical, verbatim_columns
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.lake.streams import is_topic
from rec_spark.lake.tables import Snapshot
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.rejects import audit
from rec_spark.stages.erased_models import erased_version
from rec_spark.stages.erasure.artifacts import delete_reports
from rec_spark.stages.erasure.mentions import find_mentions
from rec_spark.stages.erasure.purge import Purge
from rec_spark.stages.erasure.tracing import trace
from rec_spark.stages.promote import move_alias
from rec_spark.terminal import say, warn
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, new_id

MAX_IDS = 1_000_000
Confirm = Callable[[list[str]], bool]


def forget(context: Context, rows: "str | DataFrame", *, purge: bool, confirm: Confirm | None) -> None:
    config = context.config
    ingested = context.last_manifest(IngestManifest)
    verbatim = frozenset(verbatim_columns(ingested.id_forms) if ingested else ())
    ids = _read_ids(context, rows, ingested, verbatim)
    lists = config.features.multi_hot if isinstance(config, RecommenderConfig) else ()
    separators = {entry.name: entry.separator for entry in lists}
    mentions = {}
    if ingested:
        mentions = find_mentions(IngestedTables(context, ingested), ids, separators=separators, verbatim=verbatim)
    # A row that only mentions an id is someone else's, and stays. A side table's row cannot do without its key.
    removed = _merged(ids, {name: mentions.pop(name) for name in set(join_key_names(config)) & mentions.keys()})
    traces = trace(context, _merged(removed, mentions), removed=removed, verbatim=verbatim)
    if purge:
        targets = Purge(context, [traces]).describe()
        say("\n  ".join(["The purge removes these for good:", *targets]))
        if confirm and not confirm(targets):
            raise RecSparkError(
                "The purge was not confirmed, so nothing has changed. To confirm it in a job, add --yes."
            )

    forgotten = record(context, removed, mentions, traces, separators=separators, verbatim=verbatim)
    say(f"Recorded {listing(f'{len(values):,} id(s) of {name}' for name, values in ids.items())}.")
    left = delete_reports(context)
    replaced = _rewrite_tables(context, ingested, forgotten, purge=purge) if ingested else {}
    _replace_versions(context, replaced)
    if isinstance(family := family_of(context), CanStream):
        family.erase_live_state()
    if is_topic(config.data.source):
        erase_landed(context)
    if purge:
        left += Purge(context).run()
    else:
        say("\n  ".join(["These may hold the ids until you run this command with --purge:", *_remains(context)]))
    if left:
        raise RecSparkError(
            "The ids are no longer served or trained on, but MLflow still has the following, which may hold them: "
            f"{listing(dict.fromkeys(left))}. Delete them there, and run `forget` again."
        )


def _merged(first: Mapping[str, pa.Array], second: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    names = dict.fromkeys([*first, *second])
    return {name: pa.concat_arrays([ids[name] for ids in (first, second) if name in ids]).unique() for name in names}


def _read_ids(
    context: Context, rows: "str | DataFrame", ingested: IngestManifest | None, verbatim: frozenset[str]
) -> dict[str, pa.Array]:
    """Return the distinct ids of each column, as canonical text."""
    config = context.config
    required_columns = config.required_columns(IngestedTables(context, ingested).columns() if ingested else None)
    id_columns = list(dict.fromkeys([*names_of(required_columns, kinds=("id", "key")), *join_key_names(config)]))
    source = open_input(context, rows, [RequiredColumn(name, "id", "forget") for name in id_columns])
    frame = source.frame
    names = [name for name in frame.columns if not is_internal(name) and name != VERSION]
    # An empty column, such as a separator at the end of each line makes, hides no id.
    others = [name for name in names if name not in id_columns]
    if unknown := [name for name in others if not frame.where(column(name).isNotNull()).isEmpty()]:
        raise RecSparkError(
            f"{source.name} has {listing(unknown)}, but each column must hold ids to forget, "
            f"and the ids are {listing(id_columns)}."
        )
    if FAULT in frame.columns:
        counts = audit(frame, F.col(FAULT), source=source.name, origins=source.origins)
        if counts.rejected:
            raise RecSparkError(f"A row of {source.name} cannot be read, so an id would be missed: {counts.example}.")
    given_id_columns = [name for name in names if name in id_columns]
    ids = {}
    for name in given_id_columns:
        text = as_text(frame, name) if name in verbatim else canonical(as_text(frame, name))
        values = to_arrow_table(frame.select(text.alias("id")).where(F.col("id") != "").distinct().limit(MAX_IDS + 1))
        if values.num_rows > MAX_IDS:
            raise RecSparkError(f"{source.name} has more than the limit of {MAX_IDS:,} ids. Forget them in parts.")
        if values.num_rows:
            ids[name] = values["id"].combine_chunks().cast(pa.string())
    if not ids:
        raise RecSparkError(f"{source.name} has no id to forget.")
    return ids


def _rewrite_tables(
    context: Context, ingested: IngestManifest, forgotten: Forgotten, *, purge: bool
) -> dict[Snapshot, Snapshot]:
    """Write our tables again without the ids' rows, pin the new versions, and return them by the old ones."""
    if ingested.forgotten == forgotten.fingerprint and not purge:
        return {}
    spark = context.spark
    manifests = [each for each in (ingested.production, ingested) if each]
    copies = [source.table for each in manifests for source in each.sources.values() if source.is_copy]
    rejects = [each.rejects for each in manifests if each.rejects]
    if not purge and (versions := delta_log.versions(context.path(STREAM_REJECTS))):
        rejects.append(Snapshot(location=STREAM_REJECTS, version=versions[-1]))
    snapshots = list(dict.fromkeys([*copies, *rejects]))
    locations = {snapshot.location for snapshot in snapshots}
    # The pinned versions stay readable until the log before these is erased.
    emptied = [own_tables.empty(spark, context.path(location)) for location in locations if purge]
    replaced, removed = {}, {}
    for snapshot in snapshots:
        frame = context.read(snapshot)
        kept = (rejects_without_forgotten if snapshot in rejects else without_forgotten)(context, frame)
        context.require_lock()
        written = own_tables.overwrite(kept, context.path(snapshot.location), time=context.config.time_column)
        replaced[snapshot], removed[snapshot] = (
            context.relative(written),
            frame.count() - own_tables.read(spark, written).count(),
        )
        say(f"Removed {removed[snapshot]:,} rows from {snapshot.location}.")
    if pinned := [source.table.location for source in ingested.sources.values() if not source.is_copy]:
        warn(
            f"The ids' rows are no longer read from {listing(pinned)}. "
            "Those tables are yours, so remove the rows there too."
        )

    def updated(manifest: IngestManifest) -> IngestManifest:
        sources = {
            role: source.model_copy(
                update={
                    "table": replaced.get(source.table, source.table),
                    "rows": source.rows - removed.get(source.table, 0),
                }
            )
            for role, source in manifest.sources.items()
        }
        changes = {
            # With a new id, every later stage runs again.
            "id": new_id(),
            "sources": sources,
            "rejects": replaced[manifest.rejects] if manifest.rejects else None,
            "forgotten": forgotten.fingerprint,
            "production": updated(manifest.production) if manifest.production else None,
        }
        return manifest.model_copy(update=changes)

    # The other tables are made from these. The rows of an encoded one no longer say whose they are.
    for location in layout.own_entries(context.folder, layout.TABLES):
        if location not in locations and not purge and tables.exists(spark, context.path(location)):
            own_tables.empty(spark, context.path(location))
    context.write_manifest(updated(ingested))
    for snapshot in emptied:
        own_tables.erase_before(spark, snapshot)
    return replaced


def _replace_versions(context: Context, replaced: Mapping[Snapshot, Snapshot]) -> None:
    """Register each version that has an alias and any of the ids again without them, and move its aliases."""
    aliases = context.tracking.aliases()
    for version in sorted(set(aliases.values())):
        new_version = erased_version(context, version, replaced)
        if new_version == version:
            say(f"Version {version} has none of the ids.")
            continue
        say(f"Version {new_version} is version {version} without the ids.")
        for alias in [alias for alias, holder in aliases.items() if holder == version]:
            move_alias(context, alias, new_version, found_at=version)


def _remains(context: Context) -> list[str]:
    tracking = context.tracking
    aliased = tracking.aliases().values()
    versions = [str(each.version) for each in tracking.versions() if str(each.version) not in aliased]
    folders = (layout.RUNS, layout.FEATURES, layout.CARRIED, layout.SERVED, layout.SCRATCH)
    return [
        *([f"the version(s) {listing(versions)} of {tracking.model_name}"] if versions else []),
        f"the earlier versions of the Delta tables in {storage.without_secrets(context.path(layout.TABLES))}",
        *(storage.without_secrets(context.path(name)) for name in folders if layout.own_entries(context.folder, name)),
        "any downloaded or unpacked copy of a source",
    ]
