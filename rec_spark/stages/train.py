"""`train`: write each model's job, launch its ranks, and track what they report."""

from collections.abc import Callable

from rec_spark import storage
from rec_spark.bundle.code import CODE, pack_code, source_files
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.root import Variant
from rec_spark.lake import tables
from rec_spark.lake.encoding import CATALOGUE, SPLIT
from rec_spark.metrics import sign_of
from rec_spark.readers.parquet import choose_reader, row_groups
from rec_spark.readers.plan import RowGroup
from rec_spark.records import Document
from rec_spark.stages.context import Context
from rec_spark.stages.launch import launch
from rec_spark.stages.manifests import Fit, Ingested, Lineage, Prepared, Trained, fingerprint, new_id
from rec_spark.stages.placement import Placement, place
from rec_spark.terminal import say
from rec_spark.training.events import Events, Measurement
from rec_spark.training.job import JOB, OUTCOME, STOP, Job, Outcome, complete_checkpoints

ATTEMPTS = "attempts"
# Told of each measurement, it says whether the run should stop.
Watcher = Callable[[Measurement], bool]


class Attempt(Document):
    """A run that was started, and may not have finished. Its file is named for all that decides what it learns."""

    run: str
    mlflow_run: str
    placement: str
    """A fingerprint of the keys that a resumed run may change."""


def train(context: Context, *, force: bool = False) -> Trained:
    config, prepared = context.config, context.result_of(Prepared)
    inputs = fingerprint(prepared.id, [_code(variant) for variant in config.variants().values()])
    if last := context.unchanged(Trained, inputs, force=force):
        return last
    ingested = context.result_of(Ingested)
    fits = fit_all(context, force=force)
    best = next(iter(fits.values()))
    read = {role: source.table for role, source in ingested.sources.items()} | {"encoded": prepared.table}
    trained = Trained(
        settings=Trained.settings_of(config),
        inputs=inputs,
        fits=fits,
        features=prepared.features,
        code=storage.join(best.run, CODE) if storage.exists(context.path(best.run, CODE)) else None,
        items=None,
        example=prepared.example,
        lineage=Lineage(
            prepared=prepared.id,
            delta_versions=read,
            started_from=prepared.parent.version if prepared.parent else None,
            newest=ingested.newest,
        ),
    )
    items = storage.join(best.run, f"items-{new_id()}")
    if context.family.write_items(prepared, context.bundle(trained), context.path(items)):
        trained = trained.model_copy(update={"items": items})
    return context.record(trained)


def fit_all(
    context: Context, *, force: bool = False, parent_run: str | None = None, watcher: Watcher | None = None
) -> dict[str, Fit]:
    """Each of the config's models, trained, with the best on validation first."""
    prepared = context.result_of(Prepared, inputs=context.result_of(Ingested).id)
    if prepared.parent:
        folders = {name: context.path(prepared.parent.folder, name) for name in ("features", "weights")}
        context.family.check_parent(Bundle.of(folders), context.result_of(Ingested))
    fits, monitor = {}, context.config.monitor
    for name, variant in context.config.variants().items():
        choose_reader(variant.train.reader)
        placement = place(context.spark, variant.train)
        attempt = _attempt(context, prepared, variant, placement, force=force, parent_run=parent_run)
        outcome = Outcome.read_if_present(context.path(attempt.run, OUTCOME))
        if outcome is None or not outcome.weights.endswith(variant.train.export):
            outcome = _run(context, attempt, job_for(context, prepared, variant, placement), placement, watcher)
        fits[name] = Fit(run=attempt.run, mlflow_run=attempt.mlflow_run, outcome=outcome)
    return dict(sorted(fits.items(), key=lambda own: -sign_of(monitor) * own[1].outcome.metrics.get(monitor, 0)))


def job_for(context: Context, prepared: Prepared, variant: Variant, placement: Placement) -> Job:
    def groups(part: str) -> tuple[RowGroup, ...]:
        return tuple(row_groups(tables.partition_files(context.spark, context.resolved(prepared.table), SPLIT, part)))

    return Job(
        learner=context.family.learner,
        features=context.path(prepared.features),
        label=prepared.label,
        model=variant.model,
        train=variant.train.bounded().model_copy(update={"accelerator": "gpu" if placement.on_gpu else "cpu"}),
        monitor=context.config.monitor,
        training_rows=groups("train"),
        validation_rows=groups("validation"),
        catalogue_rows=groups(CATALOGUE) if prepared.catalogue else (),
        warm_start=context.path(prepared.parent.folder, "weights") if prepared.parent else None,
    )


def _code(variant: Variant) -> dict[str, str]:
    return {name: path.read_text(encoding="utf-8") for name, path in source_files(variant.model["type"]).items()}


def _run(context: Context, attempt: Attempt, job: Job, placement: Placement, watcher: Watcher | None) -> Outcome:
    run, tracking = context.path(attempt.run), context.tracking
    if source_files(job.model["type"]):
        job = job.model_copy(update={"code": storage.join(run, CODE)})
        pack_code(job.model["type"], storage.join(run, CODE))
    job.write(storage.join(run, JOB))

    def record(events: Events) -> None:
        tracking.log_measurements(attempt.mlflow_run, events.measurements)
        for name, text in events.texts.items():
            tracking.client.log_text(attempt.mlflow_run, text, name)
        if watcher and sum(map(watcher, events.measurements)):
            storage.open_file(storage.join(run, STOP), "wb").close()

    resumed = complete_checkpoints(run)
    say(f"Starting {placement}" + (f", from the checkpoint of step {resumed[-1]:,}." if resumed else "."))
    with tracking.running(attempt.mlflow_run):
        outcome = launch(run, placement, record=record, verbose=context.verbose)
    say(f"Exported step {outcome.best_step:,} of {outcome.steps:,} to {storage.join(run, outcome.weights)}.")
    return outcome


def _attempt(
    context: Context, prepared: Prepared, variant: Variant, placement: Placement, *, force: bool, parent_run: str | None
) -> Attempt:
    """The run to continue, or a new one. One that has finished stands only if it ran as this one would."""
    config, settings = context.config, variant.train
    learning = settings.model_dump(exclude=settings.PLACEMENT | {"export"})
    learns = fingerprint(
        prepared.id, _code(variant), variant.model, learning, context.tracking.uri, config.mlflow.experiment
    )
    path, placed = (
        context.path(ATTEMPTS, f"{learns}.json"),
        fingerprint(settings.model_dump(include=settings.PLACEMENT)),
    )
    attempt = None if force else Attempt.read_if_present(path)
    there = storage.children(context.path(attempt.run)) if attempt else []
    if attempt and STOP not in there and (attempt.placement == placed or OUTCOME not in there):
        attempt = attempt.model_copy(update={"placement": placed})
        attempt.write(path)
        return attempt

    parameters = config.shareable(exclude={"mlflow", "tune", "models"}) | {"model": variant.model}
    parameters["data"] |= {
        "delta_version": prepared.table.version,
        "delta_table": context.path(prepared.table.location),
        **{f"{role}_delta_version": own.table.version for role, own in context.result_of(Ingested).sources.items()},
        **{f"{part}_rows": count for part, count in prepared.rows.items()},
        "label_threshold": prepared.label.threshold,
    }
    parameters["train"] = settings.model_dump() | {"processes": placement.processes, "on_driver": placement.on_driver}
    run = context.tracking.start_run(parameters, name=variant.model.get("name"), parent=parent_run)
    drift = {f"drift/{name}/{key}": own for name, shares in prepared.drift.items() for key, own in shares.items()}
    context.tracking.log_values(run, drift)
    attempt = Attempt(run=f"runs/{new_id()}", mlflow_run=run, placement=placed)
    attempt.write(path)
    return attempt
