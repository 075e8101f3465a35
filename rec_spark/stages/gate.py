"""The promotion gate, which finds and measures the champion. `verdict.py` decides from the figures."""

from rec_spark.family import family_of
from rec_spark.lake.faults import short_spark_errors
from rec_spark.stages.verdict import Verdict, first_verdict, later_verdict, without_comparison
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluateManifest, IngestManifest, PrepareManifest, TrainManifest
from rec_spark.workspace.model_copies import is_backfill, model_with_alias
from rec_spark.workspace.omissions import reason_of


def decide_promotion(context: Context, trained: TrainManifest, evaluated: EvaluateManifest, version: str) -> Verdict:
    config, tracking = context.config, context.tracking
    gate = config.mlflow.gate
    holder = tracking.version_with(tracking.alias)
    if holder == version:
        return Verdict(True, "it has the alias already")
    ingested, prepared = context.result_of(IngestManifest), context.result_of(PrepareManifest)
    metric = family_of(context).settled_config(prepared).gate_metric
    try:
        champion = model_with_alias(context, tracking.alias) if gate or config.data.as_of else None
        if champion and is_backfill(context, ingested, champion):
            return Verdict(False, f"this is a backfill: version {holder} has seen rows later than {config.data.as_of}")
        if gate is None:
            return Verdict(True, "there is no gate")
        if champion is None:
            return first_verdict(evaluated, metric)
        if evaluated.split is None or not evaluated.methods["model"]:
            return without_comparison("it has no metrics, as no held-out row counts")
        chosen = champion.before_refit(context)
        with short_spark_errors("measuring it"):
            paired = family_of(context).compare(ingested, prepared, evaluated.split, context.bundle(trained), chosen)
    except Exception as error:
        # The champion may be of any age, and may bring code of its own, so it can fail in any way.
        return without_comparison(f"version {holder} cannot be measured on the new rows: {reason_of(error)}")
    if paired:
        logged = {f"evaluation/champion_{name}": value for name, value in paired.methods["champion"].items()}
        tracking.log_values(trained.best.mlflow_run, logged)
    return later_verdict(
        evaluated,
        paired,
        metric,
        split_name=evaluated.split,
        champion=f"version {champion.version}{'' if chosen is champion else ' before its refit'}",
        champion_could_be_luck=champion.lineage.could_be_luck,
        min_delta=gate.min_delta,
        guarded=config.guarded_metrics,
    )
