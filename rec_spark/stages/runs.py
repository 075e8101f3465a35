"""Training runs: writing each model's job, launching its ranks, and tracking what they report."""

from collections.abc import Callable, Mapping

from rec_spark import storage
from rec_spark.bundle.code import CODE, pack_code, source_files
from rec_spark.bundle.manifest import MANIFEST, Weights
from rec_spark.config.root import Variant
from rec_spark.family import family_of
from rec_spark.lake.encoded_table import CATALOGUE, QUERIES, VALIDATION_ITEMS, partition_row_groups
from rec_spark.readers.parquet import choose_reader
from rec_spark.stages.attempts import Attempt, attempt_for
from rec_spark.stages.launch import launch
from rec_spark.stages.placement import Placement, place_ranks
from rec_spark.terminal import say
from rec_spark.training.events import Events, Measurement
from rec_spark.training.job import JOB, OUTCOME, STOP, Job, Outcome, complete_checkpoints
from rec_spark.training.user_callbacks import CALLBACK_CODE, callback_files
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    FinishedRun,
    IngestManifest,
    Lineage,
    PrepareManifest,
    TrainedModel,
    new_id,
)

# A watcher is called with each measurement, and returns True if the run should stop.
Watcher = Callable[[Measurement], bool]


def fit_all(
    context: Context, *, force: bool = False, parent_run: str | None = None, watcher: Watcher | None = None
) -> dict[str, FinishedRun]:
    """Train each of the config's models, and return their runs with the best on validation first."""
    prepared = context.result_of(PrepareManifest)
    if prepared.parent:
        family_of(context).check_parent(context.parent_bundle(prepared.parent), context.result_of(IngestManifest))
    variants = family_of(context).variants(prepared)
    _print_data_defaults(context.config.variants(), variants)
    fits = {
        name: fit_one(context, prepared, variant, force=force, parent_run=parent_run, watcher=watcher)
        for name, variant in variants.items()
    }
    monitor = context.config.monitor
    merits = {name: monitor.merit(fit.outcome.metrics.get(monitor.name, 0)) for name, fit in fits.items()}
    return {name: fits[name] for name in sorted(fits, key=lambda name: -merits[name])}


def fit_one(
    context: Context,
    prepared: PrepareManifest,
    variant: Variant,
    *,
    force: bool,
    parent_run: str | None,
    watcher: Watcher | None = None,
    stop_at_share: float | None = None,
) -> FinishedRun:
    """Train one model, resume its run, or find that run finished."""
    choose_reader(variant.train.reader)
    placement = place_ranks(context.spark, variant.train, context.launcher)
    attempt = attempt_for(
        context, prepared, variant, placement, force=force, parent_run=parent_run, stop_at_share=stop_at_share
    )
    outcome = Outcome.read_if_present(context.path(attempt.run, OUTCOME))
    if outcome is None or not outcome.weights.endswith(variant.train.export):
        variant = _for_ranks(context, variant, attempt, placement.processes)
        job = job_for(context, prepared, variant, placement).model_copy(update={"stop_at_share": stop_at_share})
        outcome = _run_job(context, attempt, job, placement, watcher)
    return FinishedRun(run=attempt.run, mlflow_run=attempt.mlflow_run, outcome=outcome)


def _for_ranks(context: Context, variant: Variant, attempt: Attempt, ranks: int) -> Variant:
    """The attempt is found by the defaults of one rank, so that any number can resume it.

    It keeps the batch size and the epochs of its first launch, since its position in the data is counted in those.
    """
    launched = Job.read_if_present(context.path(attempt.run, JOB))
    train = launched.train if launched else family_of(context).train_for_ranks(variant.train, ranks)
    keys = {"batch_size", "epochs"}
    on_one_rank = variant.train.with_default_epochs().model_dump(include=keys)
    changed = {key: value for key, value in train.with_default_epochs() if key in keys and value != on_one_rank[key]}
    if changed:
        say(f"For its ranks, this run has {' and '.join(f'train.{key} {value}' for key, value in changed.items())}.")
    return variant._replace(train=variant.train.model_copy(update=changed))


def trained_model(
    context: Context,
    prepared: PrepareManifest,
    fits: dict[str, FinishedRun],
    validation_metrics: Mapping[str, float],
) -> TrainedModel:
    """Complete finished runs into a model: record their lineage, and store the vectors of any catalogue."""
    ingested = context.result_of(IngestManifest)
    best = next(iter(fits.values()))
    snapshots = {role: source.table for role, source in ingested.sources.items()} | {"encoded": prepared.table}
    model = TrainedModel(
        fits=fits,
        features=prepared.features,
        code=code_of(context, best),
        items=None,
        retrievers=prepared.retrievers,
        lineage=Lineage(
            prepared=prepared.id,
            delta_versions=snapshots,
            started_from=prepared.parent.version if prepared.parent else None,
            newest=ingested.newest,
            period=ingested.period,
            row_key=ingested.row_key,
            forgotten=ingested.forgotten,
            split=prepared.split,
            time_forms={role: form for role, form in ingested.time_forms.items() if not ingested.sources[role].is_copy},
        ),
    )
    items_folder = storage.join(best.run, f"items-{new_id()}")
    if family_of(context).write_items(prepared, context.bundle(model), context.path(items_folder), validation_metrics):
        return model.model_copy(update={"items": items_folder})
    return model


def code_of(context: Context, fit: FinishedRun) -> str | None:
    """Return the folder with the source of a user's own network, if the run has one."""
    return storage.join(fit.run, CODE) if storage.exists(context.path(fit.run, CODE)) else None


def _print_data_defaults(configured: dict[str, Variant], resolved: dict[str, Variant]) -> None:
    for name, (model, train) in resolved.items():
        fixed = configured[name]
        chosen = [f"train.{key} {value}" for key, value in train if value != getattr(fixed.train, key)]
        chosen += [f"model.{key} {value}" for key, value in model.items() if value != fixed.model.get(key)]
        if chosen:
            say(f"These defaults follow from the data: {', '.join(chosen)}.")


def job_for(context: Context, prepared: PrepareManifest, variant: Variant, placement: Placement) -> Job:
    row_groups = partition_row_groups(context.resolved(prepared.table))
    trend, parent = prepared.trend, context.parent_bundle(prepared.parent).weights if prepared.parent else None
    accelerator = "gpu" if placement.on_gpu else "cpu"
    family, says_when_to_stop = family_of(context), {"patience", "min_steps"} & context.config.train.model_fields_set
    return Job(
        learner=family.learner,
        plateau_steps=0 if says_when_to_stop else family.PLATEAU_STEPS,
        features=context.path(prepared.features),
        label=prepared.label,
        model=variant.model,
        train=variant.train.with_default_epochs().model_copy(update={"accelerator": accelerator}),
        monitor=context.config.monitor_of(variant.train).name,
        training_rows=row_groups.get("train", ()),
        validation_rows=row_groups.get("validation", ()),
        catalogue_rows=row_groups.get(CATALOGUE, ()),
        query_rows=row_groups.get(QUERIES, ()) if prepared.has_validation_queries else (),
        candidate_rows=row_groups.get(VALIDATION_ITEMS, ()) if prepared.has_validation_queries else (),
        time_bandwidth=trend.bandwidth if trend and trend.is_used else None,
        warm_start=parent if parent and Weights.read(storage.join(parent, MANIFEST)).has_network else None,
    )


def _run_job(context: Context, attempt: Attempt, job: Job, placement: Placement, watcher: Watcher | None) -> Outcome:
    run = context.path(attempt.run)
    tracking = context.tracking
    if network_sources := source_files(job.model["type"]):
        job = job.model_copy(update={"code": storage.join(run, CODE)})
        pack_code(network_sources, storage.join(run, CODE))
        say(f"These files are stored with the model: {', '.join(network_sources)}.")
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
