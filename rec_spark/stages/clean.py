"""`clean`: delete what earlier runs have left, except what an alias, the last run or a running job needs."""

import posixpath
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.stages.attempts import Attempt, stored_attempts
from rec_spark.stages.prepare import SPLITS_FOLDER
from rec_spark.terminal import say
from rec_spark.training.job import JOB, OUTCOME, Job
from rec_spark.workspace.context import CARRIED_FOLDER, RETRIEVERS_FOLDER, Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, RefitManifest, TrainManifest
from rec_spark.workspace.model_copies import RegisteredModel, model_with_alias

# Inference takes no lock, so what it has used this recently may still be in use.
_GRACE_PERIOD = timedelta(days=1)


def clean(context: Context, *, keep: int) -> None:
    if keep < 1:
        raise RecSparkError(f"--keep must be at least 1, and is {keep}.")
    ingested = context.last_manifest(IngestManifest)
    prepared = context.last_manifest(PrepareManifest)
    trained = context.last_manifest(TrainManifest)
    aliased_models = [model for alias in context.tracking.aliases() if (model := model_with_alias(context, alias))]

    attempts = stored_attempts(context)
    started_runs = _started_runs(context)
    needed_runs = _latest_runs(context, started_runs, keep) | _runs_of_models(context, aliased_models, attempts)
    # A warm start and the gate use the model as it was before its refit.
    chosen_folders = [folder for model in aliased_models for folder in model.lineage.before_refit.values()]
    needed_runs |= {posixpath.dirname(folder) for folder in chosen_folders if folder.startswith("runs/")}
    if trained:
        needed_runs |= {fit.run for model in (trained, trained.to_register) for fit in model.fits.values()}
    refitted = context.last_manifest(RefitManifest)
    retrievers = [
        bundle for each in (prepared, refitted, trained and trained.to_register) if each for bundle in each.retrievers
    ]
    needed_runs |= {posixpath.dirname(bundle.weights) for bundle in retrievers}
    # A retriever that has not finished may resume. The others' manifests would name runs that are about to go.
    unfinished = [f"{RETRIEVERS_FOLDER}/{key}" for key in storage.children(context.path(RETRIEVERS_FOLDER))]
    _remove_all_except(
        context,
        RETRIEVERS_FOLDER,
        {folder for folder in unfinished if not storage.exists(context.path(folder, "train.json"))}
        & _recently_used(context, RETRIEVERS_FOLDER),
    )
    for path, attempt in attempts.items():
        if attempt.run not in needed_runs:
            context.require_lock()
            storage.remove(path)
    removed_count = _remove_all_except(context, "runs", needed_runs)

    jobs = [Job.read(context.path(run, JOB)) for run in needed_runs if run in started_runs]
    needed_features = {f"features/{posixpath.basename(job.features)}" for job in jobs}
    needed_features |= {manifest.features for manifest in (prepared, trained, refitted) if manifest}
    removed_count += _remove_all_except(context, "features", needed_features)

    needed_splits = {folder for model in aliased_models for folder in model.lineage.split.moved_to_training}
    if prepared:
        needed_splits.update(prepared.split.moved_to_training)
    removed_count += _remove_all_except(context, SPLITS_FOLDER, needed_splits)

    needed_copies = {model.folder for model in aliased_models} | _recently_used(context, "served")
    if prepared and prepared.parent:
        needed_copies.add(prepared.parent.folder)
    removed_count += _remove_all_except(context, "served", needed_copies)
    for folder in ("scratch", CARRIED_FOLDER):
        removed_count += _remove_all_except(
            context, folder, _recently_used(context, folder) | {posixpath.dirname(each) for each in chosen_folders}
        )

    _vacuum_tables(context, _needed_snapshots(aliased_models, ingested, prepared), keep)
    say(f"Removed {removed_count} old folder(s), and the files of old table versions.")


def _started_runs(context: Context) -> list[str]:
    """Return the runs that have a job file, oldest first."""
    runs = [f"runs/{name}" for name in storage.children(context.path("runs"))]
    started_runs = [run for run in runs if storage.exists(context.path(run, JOB))]
    return sorted(started_runs, key=lambda run: storage.modified(context.path(run, JOB)))


def _latest_runs(context: Context, started_runs: list[str], keep: int) -> set[str]:
    finished_runs = [run for run in started_runs if storage.exists(context.path(run, OUTCOME))]
    # The very latest run is kept even if it has not finished, so that it can resume.
    return {*finished_runs[-keep:], *started_runs[-1:]}


def _runs_of_models(context: Context, models: list[RegisteredModel], attempts: dict[str, Attempt]) -> set[str]:
    tracking = context.tracking
    mlflow_runs = {tracking.client.get_model_version(tracking.model_name, model.version).run_id for model in models}
    return {attempt.run for attempt in attempts.values() if attempt.mlflow_run in mlflow_runs}


def _needed_snapshots(
    models: list[RegisteredModel], ingested: IngestManifest | None, prepared: PrepareManifest | None
) -> list[tables.Snapshot]:
    snapshots: list[tables.Snapshot | None] = []
    for model in models:
        snapshots += model.lineage.delta_versions.values()
    if ingested:
        for manifest in (ingested, ingested.production):
            if manifest:
                snapshots += [manifest.rejects, *(source.table for source in manifest.sources.values())]
    if prepared:
        snapshots += [prepared.table, prepared.catalogue]
    return [snapshot for snapshot in snapshots if snapshot]


def _vacuum_tables(context: Context, needed: list[tables.Snapshot], keep: int) -> None:
    for name in storage.children(context.path("tables")):
        if tables.is_delta(context.path("tables", name)):
            versions = [snapshot.version for snapshot in needed if snapshot.location == f"tables/{name}"]
            tables.vacuum(context.spark, context.table_to_write(name), keep=keep, needed=versions)


def _recently_used(context: Context, folder: str) -> set[str]:
    since = datetime.now(UTC) - _GRACE_PERIOD
    paths = [f"{folder}/{name}" for name in storage.children(context.path(folder))]
    return {path for path in paths if storage.modified(context.path(path)) > since}


def _remove_all_except(context: Context, folder: str, needed: Collection[str]) -> int:
    """Remove the entries of a folder that are not needed, and return how many were removed."""
    paths = [f"{folder}/{name}" for name in storage.children(context.path(folder))]
    unneeded = [path for path in paths if path not in needed]
    for path in unneeded:
        context.require_lock()
        storage.remove(context.path(path))
    return len(unneeded)
