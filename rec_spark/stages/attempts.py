"""Maps settings to training runs, so that an interrupted run is resumed and a finished one is reused."""

from rec_spark import storage
from rec_spark.bundle.code import source_files
from rec_spark.config.root import Variant, without_credentials
from rec_spark.config.train import Train
from rec_spark.family import family_of
from rec_spark.records import Document
from rec_spark.stages.placement import Placement
from rec_spark.training.job import OUTCOME, STOP, Outcome
from rec_spark.training.user_callbacks import callback_files
from rec_spark.workspace.context import Context
from rec_spark.workspace.layout import ATTEMPTS, RUNS, own_entries
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, fingerprint, new_id


class Attempt(Document):
    """A run that was started, and may not have finished.

    Its file name is a fingerprint of everything that affects what the run learns.
    """

    run: str
    mlflow_run: str
    placement: str
    """A fingerprint of the keys that a resumed run may change."""


def user_code(variant: Variant) -> dict[str, str]:
    """Return the source files of the network and the callbacks that the user wrote."""
    files = source_files(variant.model["type"]) | callback_files(variant.train.callbacks)
    return {name: path.read_text(encoding="utf-8") for name, path in files.items()}


def stored_attempts(context: Context) -> dict[str, Attempt]:
    """Return every attempt by its path."""
    paths = map(context.path, own_entries(context.folder, ATTEMPTS))
    return {path: Attempt.read(path) for path in paths if path.endswith(".json")}


def attempt_for(
    context: Context,
    prepared: PrepareManifest,
    variant: Variant,
    placement: Placement,
    *,
    force: bool,
    parent_run: str | None,
    stop_at_share: float | None = None,
) -> Attempt:
    """Return the attempt to resume or reuse, or else start a new one."""
    settings = variant.train
    name = fingerprint(prepared.id, user_code(variant), variant.model, _learning_settings(settings), stop_at_share)
    path = context.path(ATTEMPTS, f"{name}.json")
    placement_fingerprint = fingerprint(settings.model_dump(include=settings.PLACEMENT))
    context.require_lock()
    previous = None if force else Attempt.read_if_present(path)
    if previous and _is_reusable(context, previous, placement_fingerprint):
        run = previous.run
        mlflow_run = previous.mlflow_run
    else:
        run = f"{RUNS}/{new_id()}"
        mlflow_run = None
    if mlflow_run is None or not context.tracking.has_run(mlflow_run):
        mlflow_run = _start_mlflow_run(context, prepared, variant, placement, parent_run)
        # A run that finished under another tracking store is recorded in this one, and not trained again.
        if outcome := Outcome.read_if_present(context.path(run, OUTCOME)):
            with context.tracking.running(mlflow_run):
                metrics = {f"validation/{metric}": value for metric, value in outcome.metrics.items()}
                context.tracking.log_values(mlflow_run, metrics, step=outcome.best_step)
    attempt = Attempt(run=run, mlflow_run=mlflow_run, placement=placement_fingerprint)
    attempt.write(path)
    return attempt


def _is_reusable(context: Context, attempt: Attempt, placement_fingerprint: str) -> bool:
    files = storage.children(context.path(attempt.run))
    # A tuning trial that was pruned did not train to the end.
    if STOP in files:
        return False
    # An interrupted run can resume with any placement. A finished run is reused only if it had the same placement.
    return OUTCOME not in files or attempt.placement == placement_fingerprint


def _learning_settings(settings: Train) -> dict[str, object]:
    return settings.model_dump(exclude=settings.PLACEMENT | {"export", "refit", "budget"})


def _start_mlflow_run(
    context: Context, prepared: PrepareManifest, variant: Variant, placement: Placement, parent_run: str | None
) -> str:
    parameters = context.config.shareable(exclude={"mlflow", "tune", "models"}) | {"model": variant.model}
    sources = context.result_of(IngestManifest).sources
    parameters["data"] |= {
        "delta_version": prepared.table.version,
        "delta_table": context.path(prepared.table.location),
        **{f"{role}_delta_version": source.table.version for role, source in sources.items()},
        **{f"{split_name}_rows": count for split_name, count in prepared.rows.items()},
        "label_threshold": prepared.label.threshold,
    }
    actual_placement = {"processes": placement.processes, "on_driver": placement.on_driver}
    train = family_of(context).train_for_ranks(variant.train, placement.processes)
    parameters["train"] = without_credentials(train.model_dump()) | actual_placement
    run = context.tracking.start_run(
        parameters, name="refit" if prepared.split.trains_on_all else variant.model.get("name"), parent=parent_run
    )
    drift = {f"drift/{name}/{key}": value for name, shares in prepared.drift.items() for key, value in shares.items()}
    context.tracking.log_values(run, drift)
    return run
