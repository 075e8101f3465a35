"""`evaluate`: measure the exported model and a trivial baseline on raw held-out rows."""

from collections.abc import Mapping

from rec_spark.family import family_of
from rec_spark.metrics.definitions import Metric
from rec_spark.stages.report import log_report, metric_table, slice_table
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

# The methods that the model is expected to beat, each with its name in a warning and what to try.
_BASELINES = {
    "baseline": ("the baseline", "Check the label and the split, and add features or rows."),
    "linear": (
        "the linear model",
        "Try a lower train.embedding_learning_rate, a higher min_count or fewer layers, or run `rec-spark tune`.",
    ),
    "trending": (
        "the trending list",
        "Leave model.recency at auto, and give the query features.history or features from a side table.",
    ),
    "buy_it_again": (
        "buy-it-again",
        "Add features.history to the query, and try a larger model.dim or a lower model.l2.",
    ),
    "after_last_item": (
        "what follows the last item",
        "Train for more train.epochs, or try a larger model.dim or a lower model.dropout.",
    ),
    "als": ("ALS", "Run `rec-spark tune` over model.l2, model.dim and train.embedding_learning_rate."),
}
_TWO_STAGE_ADVICE = "Add features.counts for the query, the item and the pair, or raise candidates.cutoffs."


def evaluate(context: Context, *, force: bool = False) -> EvaluateManifest:
    config = context.config
    trained = context.result_of(TrainManifest)
    if last := context.manifest_if_unchanged(EvaluateManifest, trained.id, force=force):
        return last
    ingested = context.result_of(IngestManifest)
    prepared = context.result_of(PrepareManifest)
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
        family_of(context).show_examples(ingested, prepared, split_name, context.bundle(trained))
        _warn_of_losses(evaluation, config.gate_metric)

    evaluated = EvaluateManifest(
        settings=EvaluateManifest.settings_fingerprint(config), inputs=trained.id, split=split_name, **dict(evaluation)
    )
    context.require_lock()
    logged = {f"evaluation/{name}": value for name, value in evaluated.metrics.items()}
    context.tracking.log_values(trained.best.mlflow_run, logged, step=trained.best.outcome.best_step)
    context.tracking.client.set_tag(trained.best.mlflow_run, "evaluation_split", str(split_name))
    log_report(context, prepared, trained, evaluated)
    return context.write_manifest(evaluated)


def _warn_of_losses(evaluation: EvaluationResults, metric: Metric) -> None:
    methods = evaluation.methods
    sources = {
        name: (name.replace("_alone", " alone"), _TWO_STAGE_ADVICE) for name in methods if name.endswith("_alone")
    }
    for method, (description, advice) in (_BASELINES | sources).items():
        advice = _TWO_STAGE_ADVICE if sources else advice
        if metric.name not in methods.get(method, {}) or improvement(methods, metric, over=method) > 0:
            continue
        figures = f"{methods['model'].get(metric.name, float('nan')):.4f} against {methods[method][metric.name]:.4f}"
        low, high = evaluation.differences.get(method, {}).get(metric.name, (0.0, 0.0))
        if low < 0 < high:
            figures += ", which is within the noise"
        warn(f"The model does not beat {description} on {metric.name}: {figures}. {advice}")


def _measure(
    context: Context, ingested: IngestManifest, prepared: PrepareManifest, trained: TrainManifest, split_name: str
) -> EvaluationResults:
    family = family_of(context)
    exported = context.bundle(trained)
    bundles = {"model": exported}
    with context.scratch() as items_folder:
        # The float32 checkpoint is measured too, to show what an export in lower precision costs.
        if context.config.train.export != "float32":
            best_checkpoint = checkpoint_folder(context.path(trained.best.run), trained.best.outcome.best_step)
            full_precision = exported.model_copy(update={"weights": best_checkpoint})
            if family.write_items(prepared, full_precision, items_folder, trained.best.outcome.metrics):
                full_precision = full_precision.model_copy(update={"items": items_folder})
            bundles["float32"] = full_precision
        return family.measure(ingested, prepared, split_name, bundles)


def improvement(methods: Mapping[str, Mapping[str, float]], metric: Metric, *, over: str) -> float:
    """Return how much better the model is than another method, or minus infinity if the metric is undefined."""
    model_value = methods["model"].get(metric.name)
    other_value = methods[over].get(metric.name)
    if model_value is None or other_value is None:
        return float("-inf")
    return metric.merit(model_value - other_value)
