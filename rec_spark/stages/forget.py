"""`forget`: erase some ids from a pipeline's tables and from its served models. Every step can be repeated."""

from collections.abc import Callable, Mapping

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.datasets.forgotten import Forgotten, record, rejects_without_forgotten, without_forgotten
from rec_spark.datasets.inference_inputs import VERSION, open_input
from rec_spark.datasets.ingested import IngestedTables, join_key_names
from rec_spark.errors import RecSparkError, listing
from rec_spark.family import CanRevise
from rec_spark.lake import erasing, tables
from rec_spark.lake.columns import as_text, column, is_internal
from rec_spark.lake.ids import canonical, verbatim_columns
from rec_spark.lake.tables import Snapshot
from rec_spark.serving.erasing import Eraser
from rec_spark.sources.parsing import FAULT
from rec_spark.stages.ingest import RAW_OPTIONS
from rec_spark.stages.purge import Purge
from rec_spark.stages.versions import add_version, run_for
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import CARRIED_FOLDER, Context
from rec_spark.workspace.manifests import IngestManifest, new_id
from rec_spark.workspace.model_copies import find_model

MAX_IDS = 1_000_000
Confirm = Callable[[list[str]], bool]


def forget(
    context: Context, family: CanRevise, rows: "str | DataFrame", *, purge: bool, confirm: Confirm | None
) -> None:
    ingested = context.last_manifest(IngestManifest)
    verbatim = frozenset(verbatim_columns(ingested.id_forms) if ingested else ())
    eraser = Eraser(_read_ids(context, rows, ingested, verbatim), verbatim)
    if purge:
        targets = Purge(context, eraser).describe()
        say("\n  ".join(["The purge removes these for good:", *targets]))
        if confirm and not confirm(targets):
            raise RecSparkError(
                "The purge was not confirmed, so nothing has changed. To confirm it in a job, add --yes."
            )

    forgotten = record(context, eraser.ids, verbatim=verbatim)
    say(f"Recorded {listing(f'{len(ids):,} id(s) of {name}' for name, ids in eraser.ids.items())}.")
    replaced = _rewrite_tables(context, ingested, forgotten, purge=purge) if ingested else {}
    for version in sorted(set(context.tracking.aliases().values())):
        _replace_version(context, family, eraser, version, replaced)
    if purge:
        Purge(context, eraser).run()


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
    if FAULT in frame.columns and (faults := frame.select(FAULT).dropna().take(1)):
        raise RecSparkError(f"A row of {source.name} cannot be read, so an id would be missed: {faults[0][0][:300]}.")
    given_id_columns = [name for name in names if name in id_columns]
    ids = {}
    for name in given_id_columns:
        text = as_text(frame, name) if name in verbatim else canonical(as_text(frame, name))
        values = frame.select(text.alias("id")).where(F.col("id") != "").distinct().limit(MAX_IDS + 1).toArrow()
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
    snapshots = list(dict.fromkeys([*copies, *rejects]))
    locations = {snapshot.location for snapshot in snapshots}
    for location in locations if purge else ():
        erasing.start_afresh(spark, context.path(location))

    replaced, removed = {}, {}
    for snapshot in snapshots:
        frame = context.resolved(snapshot).read(spark)
        kept = (rejects_without_forgotten if snapshot in rejects else without_forgotten)(context, frame)
        context.require_lock()
        written = tables.overwrite(kept, context.path(snapshot.location), options=RAW_OPTIONS)
        replaced[snapshot], removed[snapshot] = context.relative(written), frame.count() - written.read(spark).count()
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
    for location in (f"tables/{name}" for name in storage.children(context.path("tables"))):
        if location not in locations and not purge and tables.exists(spark, context.path(location)):
            tables.overwrite(tables.latest(spark, context.path(location)).read(spark).limit(0), context.path(location))
    context.write_manifest(updated(ingested))
    for location in locations if purge else ():
        erasing.erase_before(
            spark, context.path(location), [new.version for new in replaced.values() if new.location == location]
        )
    return replaced


def _replace_version(
    context: Context, family: CanRevise, eraser: Eraser, version: str, replaced: Mapping[Snapshot, Snapshot]
) -> None:
    """If a version has any of the ids, register it again without them, and move its aliases to the new one."""
    tracking = context.tracking
    model = find_model(context, version)
    assert model is not None
    chosen = model.before_refit(context)
    if not any(eraser.is_in(context.path(folder)) for folder in {model.folder, chosen.folder}):
        say(f"Version {version} has none of the ids.")
        return
    bundle = eraser.erased(model.bundle(context), context.path(CARRIED_FOLDER, new_id()))
    before_refit = {}
    if chosen is not model:
        before_refit = context.relative_folders(
            eraser.erased(chosen.bundle(context), context.path(CARRIED_FOLDER, new_id()))
        )
    pins = {role: replaced.get(table, table) for role, table in model.lineage.delta_versions.items()}
    lineage = model.lineage.model_copy(update={"before_refit": before_refit, "delta_versions": pins})
    context.require_lock()
    new_version = add_version(
        context,
        bundle,
        family.interface_of(bundle),
        lineage=lineage,
        settings=model.settings,
        run_id=run_for(context, "forget", model),
        tags={"erased_from": version},
    )
    for alias in [alias for alias, holder in tracking.aliases().items() if holder == version]:
        tracking.client.set_registered_model_alias(tracking.model_name, alias, new_version)
        say(
            f"Version {new_version} is version {version} without the ids, "
            f"and is now models:/{tracking.model_name}@{alias}."
        )
