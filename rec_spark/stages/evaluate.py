"""`evaluate`: the exported model on raw held-out rows, beside a trivial baseline."""

from collections.abc import Mapping

from rec_spark.metrics import sign_of
from rec_spark.stages.report import log_report, metric_table
from rec_spark.terminal import say, show_table, warn
from rec_spark.training.job import checkpoint_folder
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Evaluated, Evaluation, Ingested, Prepared, Trained


def evaluate(context: Context, *, force: bool = False) -> Evaluated:
    config, trained = context.config, context.result_of(Trained)
    if last := context.unchanged(Evaluated, trained.id, force=force):
        return last
    ingested, prepared = context.result_of(Ingested), context.result_of(Prepared)
    part = next((part for part in ("test", "validation") if prepared.rows[part]), None)
    evaluation = Evaluation(methods={})
    if part is None:
        warn("There are no test or validation rows, so the model is not measured.")
    else:
        if part != "test":
            say("There are no test rows. These figures are on the validation rows, which also chose the checkpoint.")
        bundles = {"model": context.bundle(trained)}
        if config.train.export != "float32":
            best = checkpoint_folder(context.path(trained.best.run), trained.best.outcome.best_step)
            bundles["float32"] = bundles["model"].model_copy(update={"weights": best})
        with context.scratch() as items:
            if "float32" in bundles and context.family.write_items(prepared, bundles["float32"], items):
                bundles["float32"] = bundles["float32"].model_copy(update={"items": items})
            evaluation = context.family.measure(ingested, prepared, part, bundles)
        show_table(*metric_table(evaluation, part))
        context.family.show_examples(ingested, prepared, part, bundles["model"])
        for method in ("baseline", "als"):
            if method in evaluation.methods and lead(evaluation.methods, config.headline, over=method) <= 0:
                warn(
                    f"The model does not beat {'the baseline' if method == 'baseline' else 'ALS'} on {config.headline}."
                )

    evaluated = Evaluated(settings=Evaluated.settings_of(config), inputs=trained.id, split=part, **dict(evaluation))
    context.require_lock()
    logged = {f"evaluation/{name}": value for name, value in evaluated.metrics.items()}
    context.tracking.log_values(trained.best.mlflow_run, logged, step=trained.best.outcome.best_step)
    context.tracking.client.set_tag(trained.best.mlflow_run, "evaluation_split", str(part))
    log_report(context, prepared, trained, evaluated)
    return context.record(evaluated)


def lead(methods: Mapping[str, Mapping[str, float]], metric: str, *, over: str) -> float:
    """By how much the model is better than another method. Where the rows do not define the metric, it is not."""
    model, other = methods["model"].get(metric), methods[over].get(metric)
    return float("-inf") if model is None or other is None else sign_of(metric) * (model - other)
