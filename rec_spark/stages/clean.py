"""`clean`: delete what earlier runs have left, except what an alias, the last run or a running job needs."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import own_tables, tables
from rec_spark.stages.attempts import Attempt
from rec_spark.state.writing import LiveWriter
from rec_spark.terminal import say
from rec_spark.training.job import JOB, OUTCOME, Job
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.locking import in_turn
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, RefitManifest, TrainManifest
from rec_spark.workspace.model_copies import RegisteredModel, model_with_alias

# Inference takes no lock, so what it has used this recently may still be in use.
_GRACE_PERIOD = timedelta(days=1)
# An entry goes before those that it names, in case the command is killed.
_CLEANED = (
    layout.RETRIEVERS,
    layout.ATTEMPTS,
    layout.RUNS,
    layout.FEATURES,
    layout.SPLITS,
    layout.SERVED,
    layout.SCRATCH,
    layout.CARRIED,
)


@dataclass(frozen=True)
class StartedRun:
    folder: str
    features: str
    is_finished: bool


@dataclass(frozen=True)
class Inventory:
    """What a pipeline's manifests and its registry say. Paths are relative to the pipeline's folder."""

    ingested: IngestManifest | None = None
    prepared: PrepareManifest | None = None
    refitted: RefitManifest | None = None
    trained: TrainManifest | None = None
    aliased_models: Sequence[RegisteredModel] = ()
    attempts: Mapping[str, Attempt] = field(default_factory=dict)
    runs: Sequence[StartedRun] = ()
    """The oldest comes first."""


def clean(context: Context, *, keep: int) -> None:
    if keep < 1:
        raise RecSparkError(f"--keep must be at least 1, and is {keep}.")
    inventory = _take_inventory(context)
    entries = [path for name in _CLEANED for path in layout.own_entries(context.folder, name)]
    needed = needed_paths(inventory, keep=keep) | {path for path in entries if _is_in_use(context, path)}
    unneeded = [path for path in entries if path not in needed]
    for path in unneeded:
        context.require_lock()
        storage.remove(context.path(path))

    if storage.exists(live := context.path(layout.LIVE)):
        with in_turn(live):
            LiveWriter(live).remove_unused()
    snapshots = needed_snapshots(inventory)
    for location in layout.own_entries(context.folder, layout.TABLES):
        versions = [snapshot.version for snapshot in snapshots if snapshot.location == location]
        context.require_lock()
        own_tables.vacuum(context.spark, context.path(location), keep=keep, needed=versions)
    say(f"Removed {len(unneeded)} old files and folders, and the files of old table versions.")


def needed_paths(inventory: Inventory, *, keep: int) -> set[str]:
    """Return the entries that the last `keep` runs, the last results and the models with aliases need."""
    prepared, refitted, trained = inventory.prepared, inventory.refitted, inventory.trained
    finished_runs = [run for run in inventory.runs if run.is_finished]
    # The very latest run is kept even if it has not finished, so that it can resume.
    needed = {run.folder for run in (*finished_runs[-keep:], *inventory.runs[-1:])}
    for model in inventory.aliased_models:
        needed |= {model.folder, *model.lineage.split.moved_to_training}
        needed |= {attempt.run for attempt in inventory.attempts.values() if attempt.mlflow_run == model.mlflow_run}
        # A warm start and the gate use the model as it was before its refit.
        needed |= set(map(_entry_of, model.lineage.before_refit.values()))
    for result in (prepared, refitted, trained, trained.to_register if trained else None):
        if result:
            needed |= {result.features, *(_entry_of(retriever.weights) for retriever in result.retrievers)}
    if trained:
        needed |= {fit.run for each in (trained, trained.to_register) for fit in each.fits.values()}
        needed |= {_entry_of(each.selection) for each in (trained, trained.to_register) if each.selection}
    if prepared:
        needed |= {*prepared.split.moved_to_training, *([prepared.parent.folder] if prepared.parent else [])}
    needed |= {path for path, attempt in inventory.attempts.items() if attempt.run in needed}
    return needed | {run.features for run in inventory.runs if run.folder in needed}


def needed_snapshots(inventory: Inventory) -> list[tables.Snapshot]:
    ingested, prepared = inventory.ingested, inventory.prepared
    snapshots: list[tables.Snapshot | None] = []
    for model in inventory.aliased_models:
        snapshots += model.lineage.delta_versions.values()
    for manifest in (ingested, ingested.production if ingested else None):
        if manifest:
            snapshots += [manifest.rejects, *(source.table for source in manifest.sources.values())]
    if prepared:
        snapshots += [prepared.table, prepared.catalogue]
    return [snapshot for snapshot in snapshots if snapshot]


def _take_inventory(context: Context) -> Inventory:
    started = [run for run in layout.own_entries(context.folder, layout.RUNS) if storage.exists(context.path(run, JOB))]
    runs = [
        StartedRun(
            folder=run,
            features=f"{layout.FEATURES}/{posixpath.basename(Job.read(context.path(run, JOB)).features)}",
            is_finished=storage.exists(context.path(run, OUTCOME)),
        )
        for run in sorted(started, key=lambda run: storage.modified(context.path(run, JOB)))
    ]
    attempts = [path for path in layout.own_entries(context.folder, layout.ATTEMPTS) if path.endswith(".json")]
    return Inventory(
        ingested=context.last_manifest(IngestManifest),
        prepared=context.last_manifest(PrepareManifest),
        refitted=context.last_manifest(RefitManifest),
        trained=context.last_manifest(TrainManifest),
        aliased_models=[model for alias in context.tracking.aliases() if (model := model_with_alias(context, alias))],
        attempts={path: Attempt.read(context.path(path)) for path in attempts},
        runs=runs,
    )


def _is_in_use(context: Context, path: str) -> bool:
    """Whether a job that is running may be reading an entry, or an interrupted one may resume from it."""
    folder = posixpath.dirname(path)
    # A retriever that has finished is not kept, since its manifests would name runs that are about to go.
    may_resume = folder == layout.RETRIEVERS and not storage.exists(context.path(path, "train.json"))
    is_shared = folder in (layout.SERVED, layout.SCRATCH, layout.CARRIED)
    grace_start = datetime.now(timezone.utc) - _GRACE_PERIOD
    return (may_resume or is_shared) and storage.modified(context.path(path)) > grace_start


def _entry_of(path: str) -> str:
    """Return the entry that holds a path, such as `runs/ID` for a run's weights."""
    return "/".join(path.split("/")[:2])
