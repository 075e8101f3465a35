"""Whether a new version gets the alias, and moving it by hand."""

from rec_spark.errors import RecSparkError
from rec_spark.stages.context import Context
from rec_spark.stages.evaluate import data_of, lead
from rec_spark.stages.manifests import Evaluated, Ingested, Trained
from rec_spark.stages.served import aliased, is_backfill
from rec_spark.terminal import say


def judge(context: Context, trained: Trained, version: str) -> tuple[bool, str]:
    """The verdict on the challenger, and its reason."""
    config, gate = context.config, context.config.mlflow.gate
    if context.tracking.aliases().get(context.tracking.alias) == version:
        return True, "it has the alias already"
    champion = aliased(context, context.tracking.alias) if gate or config.data.as_of else None
    if champion and is_backfill(context, context.result_of(Ingested), champion):
        return False, f"this is a backfill: version {champion.version} has seen rows later than {config.data.as_of}"
    if gate is None:
        return True, "there is no gate"

    evaluated, metric = context.result_of(Evaluated, inputs=trained.id), config.headline
    if evaluated.split is None:
        return False, "there are no held-out rows to judge it on"
    # If a night's labels are noise, the champion fails on them too, so beating it proves nothing.
    if lead(evaluated.methods, metric, over="baseline") <= 0 or evaluated.could_be_luck:
        return False, f"it is not clearly better than the trivial baseline on the {evaluated.split} rows"
    if champion is None:
        return True, "it beats the baseline, and there is no champion"
    try:
        held = context.family.measure(
            *data_of(context, trained), evaluated.split, {"champion": champion.bundle(context)}
        )
    except RecSparkError as error:
        return False, f"version {champion.version} cannot be measured on the new rows: {error}"
    methods = evaluated.methods | {"champion": held.methods["champion"]}
    context.tracking.log_values(
        trained.best.mlflow_run, {f"evaluation/champion_{name}": own for name, own in methods["champion"].items()}
    )
    figures = f"its {metric} is {methods['model'][metric]:.4f}, and that of version {champion.version} is "
    figures += f"{methods['champion'][metric]:.4f}, with a min_delta of {gate.min_delta:g}"
    return lead(methods, metric, over="champion") >= gate.min_delta, figures


def promote(context: Context, version: int | str) -> None:
    tracking = context.tracking
    tracking.client.set_registered_model_alias(tracking.model_name, tracking.alias, str(version))
    say(f"Version {version} of {tracking.model_name} is now models:/{tracking.model_name}@{tracking.alias}.")
