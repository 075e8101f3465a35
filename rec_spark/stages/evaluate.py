"""`evaluate`: the exported model on raw held-out rows, beside a trivial baseline."""

from collections.abc import Mapping

from rec_spark.family import family_of
from rec_spark.metrics.definitions import Metric
from rec_spark.stages.report import log_report, metric_table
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


def evaluate(context: Context, *, force: bool = False) -> EvaluateManifest:
    config, trained = context.config, context.result_of(TrainManifest)
    if last := context.unchanged(EvaluateManifest, trained.id, force=force):
        return last
    ingested, prepared = context.result_of(IngestManifest), context.result_of(PrepareManifest)
    split_name = next((split_name for split_name in ("test", "validation") if prepared.rows[split_name]), None)
    evaluation = EvaluationResults(methods={})
    if split_name is None:
        warn("There are no test or validation rows, so the model is not measured.")
    else:
        if split_name != "test":
            say("There are no test rows. These figures are on the validation rows, which also chose the checkpoint.")
        bundles = {"model": context.bundle(trained)}
        if config.train.export != "float32":
            best = checkpoint_folder(context.path(trained.best.run), trained.best.outcome.best_step)
            bundles["float32"] = bundles["model"].model_copy(update={"weights": best})
        with context.scratch() as items:
            if "float32" in bundles and family_of(context).write_items(prepared, bundles["float32"], items):
                bundles["float32"] = bundles["float32"].model_copy(update={"items": items})
            evaluation = family_of(context).measure(ingested, prepared, split_name, bundles)
        show_table(*metric_table(evaluation, split_name))
        family_of(context).show_examples(ingested, prepared, split_name, bundles["model"])
        for method in ("baseline", "als"):
            if method in evaluation.methods and improvement(evaluation.methods, config.gate_metric, over=method) <= 0:
                warn(
                    f"The model does not beat {'the baseline' if method == 'baseline' else 'ALS'} on {config.gate_metric.name}."
                )

    evaluated = EvaluateManifest(
        settings=EvaluateManifest.settings_of(config), inputs=trained.id, split=split_name, **dict(evaluation)
    )
    context.require_lock()
    logged = {f"evaluation/{name}": value for name, value in evaluated.metrics.items()}
    context.tracking.log_values(trained.best.mlflow_run, logged, step=trained.best.outcome.best_step)
    context.tracking.client.set_tag(trained.best.mlflow_run, "evaluation_split", str(split_name))
    log_report(context, prepared, trained, evaluated)
    return context.record(evaluated)


def improvement(methods: Mapping[str, Mapping[str, float]], metric: Metric, *, over: str) -> float:
    """By how much the model is better than another method. Where the rows do not define the metric, it is not."""
    model, other = methods["model"].get(metric.name), methods[over].get(metric.name)
    return float("-inf") if model is None or other is None else metric.merit(model - other)
