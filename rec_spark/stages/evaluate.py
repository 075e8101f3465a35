"""`evaluate`: measure the exported model and a trivial baseline on raw held-out rows."""

from rec_spark.config import Config
from rec_spark.family import family_of
from rec_spark.stages.advice import advice
from rec_spark.stages.report import (
    RANDOM_SPLIT_NOTE,
    is_random_split_of_timed_log,
    log_report,
    metric_table,
    slice_table,
)
from rec_spark.stages.verdict import baseline_title, unbeaten_baselines
from rec_spark.terminal import say, show_table, warn
from rec_spark.training.job import checkpoint_folder
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluateManifest,
    EvaluationResults,
    IngestManifest,
    PrepareManifest,
    TrainManifest,
)
from rec_spark.workspace.omissions import Omissions


def evaluate(context: Context, *, force: bool = False) -> EvaluateManifest:
    trained = context.result_of(TrainManifest)
    if last := context.manifest_if_unchanged(EvaluateManifest, trained.id, force=force):
        return last
    ingested = context.result_of(IngestManifest)
    prepared = context.result_of(PrepareManifest)
    config = family_of(context).settled_config(prepared)
    split_name = next((name for name in ("test", "validation") if prepared.rows[name]), None)
    if split_name is None:
        warn("There are no test or validation rows, so the model is not measured.")
        evaluation = EvaluationResults(methods={})
    else:
        if split_name != "test":
            say("There are no test rows. These figures are on the validation rows, which also chose the checkpoint.")
        evaluation = _measure(context, ingested, prepared, trained, split_name)
        show_table(*metric_table(evaluation, split_name))
        if evaluation.slices:
            show_table(*slice_table(evaluation, config.gate_metric.name))
        if evaluation.importances:
            show_table(
                ("feature", f"cost in {config.validation_metrics[0].name} if shuffled"),
                list(evaluation.importances.items())[:15],
            )
        if context.verbose:
            omissions = Omissions(dict(evaluation.omitted))
            with omissions.optional("the example rows"):
                family_of(context).show_examples(ingested, prepared, split_name, context.bundle(trained))
            evaluation = evaluation.model_copy(update={"omitted": omissions.reasons})
        if is_random_split_of_timed_log(context, split_name):
            warn(RANDOM_SPLIT_NOTE)
        if {"auroc", "log_loss"} & set(evaluation.methods.get("model", ())) == {"log_loss"}:
            warn(
                f"All the {split_name} rows have the same label, so these figures cannot tell a good model from a bad "
                "one. Hold out more rows."
            )
        _warn_of_losses(evaluation, config)

    evaluated = EvaluateManifest(
        settings=EvaluateManifest.settings_fingerprint(config), inputs=trained.id, split=split_name, **dict(evaluation)
    )
    context.require_lock()
    logged = {f"evaluation/{name}": value for name, value in evaluated.metrics.items()}
    context.tracking.log_values(trained.best.mlflow_run, logged, step=trained.best.outcome.best_step)
    context.tracking.client.set_tag(trained.best.mlflow_run, "evaluation_split", str(split_name))
    omitted = log_report(context, prepared, trained, evaluated)
    return context.write_manifest(evaluated.model_copy(update={"omitted": omitted}))


def _warn_of_losses(evaluation: EvaluationResults, config: Config) -> None:
    metric = config.gate_metric
    for method, comparison in unbeaten_baselines(evaluation, metric).items():
        loss = f"The model does not beat {baseline_title(method)} on {metric.name}: {comparison.figures}"
        warn(f"{loss}. {advice(config, method)}")


def _measure(
    context: Context, ingested: IngestManifest, prepared: PrepareManifest, trained: TrainManifest, split_name: str
) -> EvaluationResults:
    family = family_of(context)
    exported = context.bundle(trained)
    bundles = {"model": exported}
    with context.scratch() as items_folder:
        # The float32 checkpoint is measured too, to show what an export in lower precision costs.
        if context.config.train.export != "float32" and trained.best.outcome.steps:
            best_checkpoint = checkpoint_folder(context.path(trained.best.run), trained.best.outcome.best_step)
            full_precision = exported.model_copy(update={"weights": best_checkpoint})
            if family.write_items(prepared, full_precision, items_folder, trained.best.outcome.metrics):
                full_precision = full_precision.model_copy(update={"items": items_folder})
            bundles["float32"] = full_precision
        return family.measure(ingested, prepared, split_name, bundles)
