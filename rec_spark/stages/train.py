"""`train`: write the job, launch the ranks, and track what they report."""

from rec_spark import storage
from rec_spark.bundle.code import CODE, pack_code, source_files
from rec_spark.lake import tables
from rec_spark.lake.encoding import SPLIT
from rec_spark.readers.parquet import choose_reader, row_groups
from rec_spark.readers.plan import RowGroup
from rec_spark.records import Document
from rec_spark.stages.context import Context
from rec_spark.stages.launch import launch
from rec_spark.stages.manifests import Ingested, Prepared, Trained, fingerprint, new_id
from rec_spark.stages.placement import Placement, place
from rec_spark.terminal import say
from rec_spark.training.events import Events
from rec_spark.training.job import JOB, Job, complete_checkpoints

_ATTEMPT = "attempt.json"


class _Attempt(Document):
    """The run that was started last, which may not have finished."""

    learns: str
    """A fingerprint of all that decides what the run learns."""
    run: str
    mlflow_run: str


def train(context: Context, *, force: bool = False) -> Trained:
    config, prepared = context.config, context.result_of(Prepared)
    code = {name: path.read_text(encoding="utf-8") for name, path in source_files(config.model.type).items()}
    inputs = fingerprint(prepared.id, code)
    if last := context.unchanged(Trained, inputs, force=force):
        return last
    choose_reader(config.train.reader)
    placement = place(context.spark, config.train)
    attempt = _attempt(context, prepared, inputs, placement, force=force)
    run, tracking = context.path(attempt.run), context.tracking
    pack_code(config.model.type, storage.join(run, CODE))
    job_for(context, prepared, placement, code=storage.join(run, CODE) if code else None).write(storage.join(run, JOB))

    def record(events: Events) -> None:
        tracking.log_measurements(attempt.mlflow_run, events.measurements)
        for name, text in events.texts.items():
            tracking.client.log_text(attempt.mlflow_run, text, name)

    resumed = complete_checkpoints(run)
    say(f"Starting {placement}" + (f", from the checkpoint of step {resumed[-1]:,}." if resumed else "."))
    with tracking.running(attempt.mlflow_run):
        outcome = launch(run, placement, record=record, verbose=context.verbose)
    say(f"Exported step {outcome.best_step:,} of {outcome.steps:,} to {storage.join(run, outcome.weights)}.")
    trained = Trained(
        settings=Trained.settings_of(config),
        inputs=inputs,
        run=attempt.run,
        features=prepared.features,
        code=storage.join(attempt.run, CODE) if code else None,
        example=prepared.example,
        mlflow_run=attempt.mlflow_run,
        outcome=outcome,
    )
    return context.record(trained)


def job_for(context: Context, prepared: Prepared, placement: Placement, *, code: str | None = None) -> Job:
    def groups(part: str) -> tuple[RowGroup, ...]:
        return tuple(row_groups(tables.partition_files(context.spark, context.resolved(prepared.table), SPLIT, part)))

    config = context.config
    return Job(
        features=context.path(prepared.features),
        code=code,
        label=prepared.label,
        model=config.model.model_dump(mode="json"),
        train=config.train.model_copy(update={"accelerator": "gpu" if placement.on_gpu else "cpu"}),
        monitor=config.monitor,
        training_rows=groups("train"),
        validation_rows=groups("validation"),
    )


def _attempt(context: Context, prepared: Prepared, inputs: str, placement: Placement, *, force: bool) -> _Attempt:
    """The run to continue, or a new one. A finished run is continued only to export it as another type."""
    config = context.config
    settings = config.train.model_dump(exclude=config.train.PLACEMENT | {"export"})
    learns = fingerprint(inputs, config.model, settings, context.tracking.uri, config.mlflow.experiment)
    attempt, last = _Attempt.read_if_present(context.path(_ATTEMPT)), context.last(Trained)
    if attempt and attempt.learns == learns and not force:
        finished = last is not None and last.run == attempt.run
        if not finished or (last is not None and not last.outcome.weights.endswith(config.train.export)):
            return attempt

    sources = context.result_of(Ingested).sources
    facts = {
        "delta_version": prepared.table.version,
        "delta_table": context.path(prepared.table.location),
        **{f"{role}_delta_version": source.table.version for role, source in sources.items()},
        **{f"{part}_rows": count for part, count in prepared.rows.items()},
    }
    parameters = config.model_dump(mode="json", exclude={"mlflow"})
    parameters["data"] |= facts
    parameters["label"]["threshold"] = prepared.label.threshold
    parameters["train"] |= {"processes": placement.processes, "on_driver": placement.on_driver}
    attempt = _Attempt(learns=learns, run=f"runs/{new_id()}", mlflow_run=context.tracking.start_run(parameters))
    attempt.write(context.path(_ATTEMPT))
    return attempt
