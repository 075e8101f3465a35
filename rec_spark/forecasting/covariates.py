"""Fit the numeric covariates' scaling and the categorical ones' vocabularies, on the training rows alone."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.forecasting.extents import series_extents
from rec_spark.forecasting.frames import has_target, time_number
from rec_spark.forecasting.rows import SeriesRows
from rec_spark.forecasting.spec import SeriesSpec
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.ids import canonical
from rec_spark.workspace.manifests import FeatureReport

MAX_CATEGORIES = 10_000
_NAME, _END = "_rec_spark_name", "_rec_spark_end"


def fit_covariates(rows: SeriesRows, spec: SeriesSpec) -> tuple[SeriesSpec, tuple[FeatureReport, ...]]:
    series = spec.series
    roles = {series.target: "target"}
    for role in ("future", "past", "static"):
        roles |= dict.fromkeys(getattr(series, role), role)
    frame, is_training = rows.frame, F.lit(False)
    if series.covariates:
        extents = series_extents(frame, spec, newest=rows.newest)
        ends = extents.select(F.col("name").alias(_NAME), F.col("training_end").alias(_END))
        frame = frame.withColumn(_NAME, as_text(frame, series.id)).join(ends, _NAME, "inner")
        is_training = time_number(series) <= F.col(_END)

    values = {name: _category(frame, name) if name in series.categorical else _finite(name) for name in roles}
    numeric = [name for name in series.covariates if name not in series.categorical]
    in_training = [F.when(is_training, values[name]) for name in numeric]
    null_shares, *moments = frame.agg(
        F.array(*(F.avg(value.isNull().cast("double")) for value in values.values())),
        *(F.struct(F.avg(value), F.stddev_pop(value)) for value in in_training),
    ).collect()[0]
    scaling = {name: (mean or 0, deviation or 1) for name, (mean, deviation) in zip(numeric, moments, strict=True)}
    # Null is a category only beside a target. Elsewhere it may be all that is known of an absent step.
    categories = {
        name: _most_frequent(frame.where(is_training & (has_target(series) | values[name].isNotNull())), values[name])
        for name in series.categorical
    }

    report = tuple(
        FeatureReport(
            name=name,
            kind=f"{role}, categorical" if name in categories else role,
            cardinality=len(categories[name]) if name in categories else None,
            null_share=null_share,
        )
        for (name, role), null_share in zip(roles.items(), null_shares, strict=True)
    )
    return spec.model_copy(update={"scaling": scaling, "categories": categories}), report


def _finite(name: str) -> Column:
    return F.when(F.abs(column(name)) < float("inf"), column(name))


def _category(frame: DataFrame, name: str) -> Column:
    return F.nullif(canonical(as_text(frame, name)), F.lit(""))


def _most_frequent(rows: DataFrame, value: Column) -> tuple[str | None, ...]:
    counts = rows.groupBy(value.alias("value")).count()
    return tuple(row["value"] for row in counts.orderBy(F.desc("count"), "value").limit(MAX_CATEGORIES).collect())
