"""Adding a model's scores to a frame, and showing a few beside their labels."""

from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql.types import DoubleType, StructField

from rec_spark.lake.inference import with_predictions
from rec_spark.recommenders.evaluation.held_out import HeldOut
from rec_spark.recommenders.fitting.labels import label_column
from rec_spark.recommenders.signature import score_names
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.terminal import show_table

_EXAMPLE_LABEL = "_rec_spark_label"
_EXAMPLE_SCORE = "_rec_spark_score"


def with_scores(
    frame: DataFrame,
    inputs: Mapping[str, Column | str],
    stored: StoredRecommender,
    runtime: Runtime,
    *,
    keep: list[str],
    name: str,
    skip: Column | None = None,
) -> DataFrame:
    """Return the columns `keep`, and the model's score as `name`. An input that is a str names an unchanged column."""
    model = stored.on_workers(runtime)
    added = [StructField(each, DoubleType()) for each in score_names(stored.features, name)]
    return with_predictions(
        frame,
        inputs,
        lambda columns: list(model().all_scores(columns).values()),
        keep=keep,
        added=added,
        skip=skip,
        workers=model.workers(frame.sparkSession),
    )


def show_examples(held_out: HeldOut, model: StoredRecommender) -> None:
    names = model.features.columns
    sample = held_out.with_past(held_out.all_rows(model), model).limit(5)
    sample = sample.withColumn(_EXAMPLE_LABEL, label_column(held_out.config, held_out.prepared.label.threshold))
    inputs, shown = {name: name for name in names}, names[:4]
    scored = with_scores(sample, inputs, model, Runtime(), keep=[*shown, _EXAMPLE_LABEL], name=_EXAMPLE_SCORE)
    rows = [(*(str(value)[:24] for value in values), f"{label:g}", score) for *values, label, score in scored.collect()]
    show_table((*shown, "expected", "predicted"), rows)
