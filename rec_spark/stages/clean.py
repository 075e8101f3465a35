"""`clean`: free what earlier runs have left, but nothing that an alias, the last run or a running job needs."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.stages.attempts import stored_attempts
from rec_spark.stages.prepare import SPLITS_FOLDER
from rec_spark.terminal import say
from rec_spark.training.job import JOB, OUTCOME, Job
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, TrainManifest
from rec_spark.workspace.model_copies import model_with_alias

# Inference takes no lock, so what it has used this recently may still be in use.
_IN_USE = timedelta(days=1)


def clean(context: Context, *, keep: int) -> None:
    if keep < 1:
        raise RecSparkError(f"--keep must be at least 1, and is {keep}.")
    ingested, prepared, trained = (
        context.last(IngestManifest),
        context.last(PrepareManifest),
        context.last(TrainManifest),
    )
    served = [own for alias in context.tracking.aliases() if (own := model_with_alias(context, alias))]
    tracking = context.tracking
    tracked = {tracking.client.get_model_version(tracking.model_name, own.version).run_id for own in served}

    attempts = stored_attempts(context)
    runs = [f"runs/{name}" for name in storage.children(context.path("runs"))]
    started = {run: storage.modified(context.path(run, JOB)) for run in runs if storage.exists(context.path(run, JOB))}
    newest = sorted(started, key=lambda run: started[run])
    finished = [run for run in newest if storage.exists(context.path(run, OUTCOME))]
    # The very latest is kept even if it has not finished, so that it can resume.
    needed = {*finished[-keep:], *newest[-1:], *(own.run for own in attempts.values() if own.mlflow_run in tracked)}
    needed |= {fit.run for fit in trained.fits.values()} if trained else set()
    for path, attempt in attempts.items():
        if attempt.run not in needed:
            context.require_lock()
            storage.remove(path)
    freed = _remove_others(context, "runs", needed)

    jobs = [Job.read(context.path(run, JOB)) for run in needed if run in started]
    features = {f"features/{job.features.rpartition('/')[2]}" for job in jobs}
    freed += _remove_others(context, "features", features | {own.features for own in (prepared, trained) if own})
    splits = [model.lineage.split for model in served] + ([prepared.split] if prepared else [])
    freed += _remove_others(context, SPLITS_FOLDER, {folder for split in splits for folder in split.moved_to_training})
    copies = {own.folder for own in served} | ({prepared.parent.folder} if prepared and prepared.parent else set())
    freed += _remove_others(context, "served", copies | _recent(context, "served"))
    freed += _remove_others(context, "scratch", _recent(context, "scratch"))

    pinned = [table for own in served for table in own.lineage.delta_versions.values()]
    for in_use in filter(None, [ingested, ingested and ingested.production]):
        pinned += filter(None, [in_use.rejects, *(source.table for source in in_use.sources.values())])
    if prepared:
        pinned += filter(None, [prepared.table, prepared.catalogue, prepared.production_catalogue])
    for name in storage.children(context.path("tables")):
        if tables.is_delta(context.path("tables", name)):
            versions = [table.version for table in pinned if table.location == f"tables/{name}"]
            tables.vacuum(context.spark, context.table_to_write(name), keep=keep, needed=versions)
    say(f"Removed {freed} old folder(s), and the files of old table versions.")


def _recent(context: Context, folder: str) -> set[str]:
    since = datetime.now(UTC) - _IN_USE
    paths = [f"{folder}/{name}" for name in storage.children(context.path(folder))]
    return {path for path in paths if storage.modified(context.path(path)) > since}


def _remove_others(context: Context, folder: str, needed: Collection[str]) -> int:
    others = [path for name in storage.children(context.path(folder)) if (path := f"{folder}/{name}") not in needed]
    for path in others:
        context.require_lock()
        storage.remove(context.path(path))
    return len(others)
