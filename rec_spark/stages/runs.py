"""`train`: write each model's job, launch its ranks, and track what they report."""

from collections.abc import Callable

from rec_spark import storage
from rec_spark.bundle.code import CODE, pack_code, source_files
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.root import Config, LabelledConfig, Variant
from rec_spark.family import family_of
from rec_spark.lake import tables
from rec_spark.lake.encoded_table import CATALOGUE, PARTITION
from rec_spark.readers.parquet import choose_reader, row_groups
from rec_spark.readers.plan import RowGroup
from rec_spark.stages.attempts import Attempt, attempt_for, user_code
from rec_spark.stages.launch import launch
from rec_spark.stages.placement import Placement, place_ranks
from rec_spark.terminal import say, warn
from rec_spark.training.events import Events, Measurement
from rec_spark.training.job import JOB, OUTCOME, STOP, Job, Outcome, complete_checkpoints
from rec_spark.training.user_callbacks import CALLBACK_CODE, callback_class, callback_files
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    FinishedRun,
    IngestManifest,
    Lineage,
    PrepareManifest,
    TrainManifest,
    fingerprint,
    new_id,
)

# A watcher is called with each measurement, and returns True if the run should stop.
Watcher = Callable[[Measurement], bool]


def train(context: Context, *, force: bool = False) -> TrainManifest:
    config = context.config
    prepared = context.result_of(PrepareManifest)
    inputs = fingerprint(prepared.id, [user_code(variant) for variant in config.variants().values()])
    last = context.last_manifest(TrainManifest)
    is_tracked = last is not None and context.tracking.has_run(last.best.mlflow_run)
    if unchanged := context.manifest_if_unchanged(TrainManifest, inputs, force=force or not is_tracked):
        return unchanged
    ingested = context.result_of(IngestManifest)
    if isinstance(config, LabelledConfig) and ingested.row_key is None:
        warn(
            "These rows were split in format 1, which kept identical rows together. "
            "Run `prepare --force` to split them again."
        )
    fits = fit_all(context, force=force)
    best = next(iter(fits.values()))
    snapshots = {role: source.table for role, source in ingested.sources.items()} | {"encoded": prepared.table}
    trained = TrainManifest(
        settings=TrainManifest.settings_fingerprint(config),
        inputs=inputs,
        fits=fits,
        features=prepared.features,
        code=storage.join(best.run, CODE) if storage.exists(context.path(best.run, CODE)) else None,
        items=None,
        lineage=Lineage(
            prepared=prepared.id,
            delta_versions=snapshots,
            started_from=prepared.parent.version if prepared.parent else None,
            newest=ingested.newest,
            period=ingested.period,
            row_key=ingested.row_key,
            split=prepared.split,
        ),
    )
    items_folder = storage.join(best.run, f"items-{new_id()}")
    if family_of(context).write_items(prepared, context.bundle(trained), context.path(items_folder)):
        trained = trained.model_copy(update={"items": items_folder})
    return context.write_manifest(trained)


def check_callbacks(config: Config) -> None:
    """Refuse a callback that cannot be imported or does not take its arguments, before any rank is launched."""
    for variant in config.variants().values():
        for callback in variant.train.callbacks:
            callback_class(callback)


def fit_all(
    context: Context, *, force: bool = False, parent_run: str | None = None, watcher: Watcher | None = None
) -> dict[str, FinishedRun]:
    """Train each of the config's models, and return their runs with the best on validation first."""
    prepared = context.result_of(PrepareManifest)
    if prepared.parent:
        folders = {name: context.path(prepared.parent.folder, name) for name in ("features", "weights")}
        family_of(context).check_parent(Bundle.of(folders), context.result_of(IngestManifest))
    fits = {}
    for name, variant in context.config.variants().items():
        choose_reader(variant.train.reader)
        placement = place_ranks(context.spark, variant.train)
        attempt = attempt_for(context, prepared, variant, placement, force=force, parent_run=parent_run)
        outcome = Outcome.read_if_present(context.path(attempt.run, OUTCOME))
        if outcome is None or not outcome.weights.endswith(variant.train.export):
            job = job_for(context, prepared, variant, placement)
            outcome = _run_job(context, attempt, job, placement, watcher)
        fits[name] = FinishedRun(run=attempt.run, mlflow_run=attempt.mlflow_run, outcome=outcome)
    monitor = context.config.monitor
    merits = {name: monitor.merit(fit.outcome.metrics.get(monitor.name, 0)) for name, fit in fits.items()}
    return {name: fits[name] for name in sorted(fits, key=lambda name: -merits[name])}


def job_for(context: Context, prepared: PrepareManifest, variant: Variant, placement: Placement) -> Job:
    def row_groups_of(partition: str) -> tuple[RowGroup, ...]:
        files = tables.partition_files(context.spark, context.resolved(prepared.table), PARTITION, partition)
        return tuple(row_groups(files))

    accelerator = "gpu" if placement.on_gpu else "cpu"
    return Job(
        learner=family_of(context).learner,
        features=context.path(prepared.features),
        label=prepared.label,
        model=variant.model,
        train=variant.train.with_default_epochs().model_copy(update={"accelerator": accelerator}),
        monitor=context.config.monitor.name,
        training_rows=row_groups_of("train"),
        validation_rows=row_groups_of("validation"),
        catalogue_rows=row_groups_of(CATALOGUE) if prepared.catalogue else (),
        warm_start=context.path(prepared.parent.folder, "weights") if prepared.parent else None,
    )


def _run_job(context: Context, attempt: Attempt, job: Job, placement: Placement, watcher: Watcher | None) -> Outcome:
    run = context.path(attempt.run)
    tracking = context.tracking
    if network_sources := source_files(job.model["type"]):
        job = job.model_copy(update={"code": storage.join(run, CODE)})
        pack_code(network_sources, storage.join(run, CODE))
    if callback_sources := callback_files(job.train.callbacks):
        job = job.model_copy(update={"callback_code": storage.join(run, CALLBACK_CODE)})
        pack_code(callback_sources, storage.join(run, CALLBACK_CODE))
    context.require_lock()
    job.write(storage.join(run, JOB))

    def record(events: Events) -> None:
        context.require_lock()
        tracking.log_measurements(attempt.mlflow_run, events.measurements)
        for name, text in events.texts.items():
            tracking.client.log_text(attempt.mlflow_run, text, name)
        if watcher:
            # The watcher must see every measurement, including those after it first asks to stop.
            stop_requests = [watcher(measurement) for measurement in events.measurements]
            if any(stop_requests):
                storage.open_file(storage.join(run, STOP), "wb").close()

    if checkpoint_steps := complete_checkpoints(run):
        say(f"Starting {placement}, from the checkpoint of step {checkpoint_steps[-1]:,}.")
    else:
        say(f"Starting {placement}.")
    with tracking.running(attempt.mlflow_run):
        outcome = launch(run, placement, record=record, verbose=context.verbose)
    say(f"Exported step {outcome.best_step:,} of {outcome.steps:,} to {storage.join(run, outcome.weights)}.")
    return outcome
