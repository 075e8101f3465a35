"""`evaluate`: the exported model on raw held-out rows, through the code that will serve it."""

import math
import time

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.errors import RecSparkError
from rec_spark.lake import inference
from rec_spark.lake.columns import column
from rec_spark.lake.splits import ROW_HASH, uniform
from rec_spark.metrics import is_better
from rec_spark.serving.runtime import Runtime
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Evaluated, Ingested, Prepared, Trained
from rec_spark.stages.rows import label_column, split_rows
from rec_spark.terminal import say, show_table, warn
from rec_spark.training.events import Measurement
from rec_spark.training.job import checkpoint_folder

_EXPECTED = "_rec_spark_expected"


def evaluate(context: Context, *, force: bool = False) -> Evaluated:
    config, trained = context.config, context.result_of(Trained)
    if last := context.unchanged(Evaluated, trained.id, force=force):
        return last
    ingested = context.result_of(Ingested)
    prepared = context.result_of(Prepared, inputs=ingested.id)
    if prepared.features != trained.features:
        raise RecSparkError("The data was prepared again after this model was trained. Run `rec-spark train` first.")
    part = next((part for part in ("test", "validation") if prepared.rows[part]), None)
    if part is None:
        warn("There are no test or validation rows, so the model is not measured.")
        return context.record(Evaluated(settings="", inputs=trained.id, split=None, metrics={}))
    if part != "test":
        say("There are no test rows. These figures are on the validation rows, which also chose the checkpoint.")

    rows = split_rows(context, ingested, cutoffs=prepared.cutoffs)
    bundles = {"model": context.bundle(trained)}
    if config.train.export != "float32":
        best = checkpoint_folder(context.path(trained.run), trained.outcome.best_step)
        bundles["float32"] = context.bundle(trained, weights=best)
    facts, label = prepared.label, label_column(config, prepared.label.threshold)
    # The baseline gives every row the training split's rate, or puts each list in a random order.
    baseline = (
        uniform(F.col(ROW_HASH), "order") if facts.list_length else F.lit(math.log(facts.mean / (1 - facts.mean)))
    )
    names = list(prepared.example)
    measured = inference.measure(
        rows.part(part),
        names,
        list(bundles.values()),
        facts.metrics(),
        label=label,
        baseline=baseline,
        list_key=rows.list_key,
    )
    by_method = dict(zip([*bundles, "baseline"], measured, strict=True))

    model, trivial = by_method["model"], by_method["baseline"]
    headings = [f"model ({config.train.export})" if len(bundles) > 1 else "model", *list(by_method)[1:]]
    show_table((part, *headings), ((name, *(own[name] for own in measured)) for name in model))
    _show_examples(context, trained, rows.part(part).withColumn(_EXPECTED, label), names)
    if not is_better(config.monitor, model.get(config.monitor, math.nan), than=trivial.get(config.monitor, math.nan)):
        warn(f"The model does not beat the baseline on {config.monitor}.")
    metrics = {
        name if method == "model" else f"{method}_{name}": value
        for method, own in by_method.items()
        for name, value in own.items()
    }
    logged = {f"evaluation/{name}": value for name, value in metrics.items()}
    context.tracking.log_measurements(
        trained.mlflow_run, (Measurement(step=trained.outcome.best_step, time=time.time(), values=logged),)
    )
    context.tracking.client.set_tag(trained.mlflow_run, "evaluation_split", part)
    return context.record(Evaluated(settings="", inputs=trained.id, split=part, metrics=metrics))


def _show_examples(context: Context, trained: Trained, rows: DataFrame, names: list[str]) -> None:
    shown = names[:4]
    scored = inference.with_scores(
        rows.limit(5),
        {name: column(name) for name in names},
        context.bundle(trained),
        Runtime(),
        keep=[*shown, _EXPECTED],
        name="_rec_spark_score",
        skip=F.lit(False),
    )
    examples = [(*(str(value)[:24] for value in row[:-2]), f"{row[-2]:g}", row[-1]) for row in scored.collect()]
    show_table((*shown, "expected", "predicted"), examples)
