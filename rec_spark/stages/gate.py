"""The promotion gate, which decides whether a new version gets the alias."""

from rec_spark.datasets.overlap import UnknownTrainingRows
from rec_spark.errors import RecSparkError
from rec_spark.family import family_of
from rec_spark.stages.evaluate import improvement
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluateManifest, IngestManifest, PrepareManifest, TrainManifest
from rec_spark.workspace.model_copies import RegisteredModel, is_backfill, model_with_alias


def decide_promotion(
    context: Context, trained: TrainManifest, evaluated: EvaluateManifest, version: str
) -> tuple[bool, str]:
    """Return whether the new version should get the alias, and the reason."""
    config = context.config
    gate = config.mlflow.gate
    metric = config.gate_metric
    if context.tracking.version_with(context.tracking.alias) == version:
        return True, "it has the alias already"
    champion = None
    if gate or config.data.as_of:
        champion = model_with_alias(context, context.tracking.alias)
    if champion and is_backfill(context, context.result_of(IngestManifest), champion):
        return False, f"this is a backfill: version {champion.version} has seen rows later than {config.data.as_of}"
    if not evaluated.methods.get("model"):
        return False, "it has no metrics, since no held-out row counts. Use `rec-spark promote` to serve it unmeasured"
    if gate is None:
        return True, "there is no gate"
    if metric.name not in evaluated.methods["model"]:
        return False, f"the {evaluated.split} rows do not define {metric.name}"

    if champion is None:
        if improvement(evaluated.methods, metric, over="baseline") <= 0 or evaluated.could_be_luck:
            return False, f"it is not clearly better than the trivial baseline on the {evaluated.split} rows"
        return True, "it beats the baseline, and there is no champion"
    is_better, reason = _beats_champion(context, trained, str(evaluated.split), champion, min_delta=gate.min_delta or 0)
    # If a night's labels are noise, the champion fails on them too, so beating it proves nothing.
    if evaluated.could_be_luck:
        return False, f"it is not clearly better than chance on the {evaluated.split} rows; {reason}"
    return is_better, reason


def _beats_champion(
    context: Context, trained: TrainManifest, split_name: str, champion: RegisteredModel, *, min_delta: float
) -> tuple[bool, str]:
    ingested = context.result_of(IngestManifest)
    prepared = context.result_of(PrepareManifest)
    metric = context.config.gate_metric
    described = f"version {champion.version}"
    if (chosen := champion.before_refit(context)) is not champion:
        champion = chosen
        described += " before its refit"
    try:
        methods = family_of(context).compare(ingested, prepared, split_name, context.bundle(trained), champion)
    except UnknownTrainingRows as error:
        return False, f"the two cannot be compared, since {error}"
    except RecSparkError as error:
        return False, f"version {champion.version} cannot be measured on the new rows: {error}"
    if methods is None or not all(metric.name in metrics for metrics in methods.values()):
        return False, (
            f"there are no {split_name} rows that neither it nor version {champion.version} trained on, or too few for "
            f"{metric.name}, so the two cannot be compared. Use `rec-spark promote` to choose"
        )
    logged = {f"evaluation/champion_{name}": value for name, value in methods["champion"].items()}
    context.tracking.log_values(trained.best.mlflow_run, logged)
    model_value = methods["model"][metric.name]
    champion_value = methods["champion"][metric.name]
    reason = (
        f"on the {split_name} rows that neither trained on, its {metric.name} is {model_value:.4f}, and that of "
        f"{described} is {champion_value:.4f}, with a min_delta of {min_delta:g}"
    )
    for guarded in context.config.guarded_metrics:
        if guarded.name in methods["champion"] and improvement(methods, guarded, over="champion") < 0:
            values = f"{methods['model'][guarded.name]:.4f} against {methods['champion'][guarded.name]:.4f}"
            return False, f"its {guarded.name} is worse, {values}; {reason}"
    return improvement(methods, metric, over="champion") >= min_delta, reason
