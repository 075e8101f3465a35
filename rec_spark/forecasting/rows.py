"""A frame of series' rows, cut at the end of their last whole step, with the steps of rejected rows marked."""

from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.forecasting.endings import end_of_whole_steps
from rec_spark.forecasting.frames import has_target, time_number
from rec_spark.forecasting.spec import REJECTED_TARGET, SeriesSpec
from rec_spark.lake.columns import as_text, column, try_cast

_NAME, _TIME = "_rec_spark_name", "_rec_spark_time"


@dataclass(frozen=True)
class SeriesRows:
    frame: DataFrame
    newest: int | None
    """With `gaps: zero`, the `time_number` of a time in the step to which every series extends."""
    unfinished_from: int | None = None
    """The `time_number` at which an unfinished last step starts, whose targets are left out."""


@dataclass(frozen=True)
class FrameTimes:
    """The `TargetTimes` of a frame."""

    frame: DataFrame
    series: Series

    def outermost(self, count: int, *, latest: bool) -> np.ndarray:
        ordered = self._times.orderBy(F.desc(_TIME) if latest else F.asc(_TIME))
        return np.array([time for (time,) in ordered.take(count)], np.int64)

    def count_before(self, bounds: np.ndarray) -> np.ndarray:
        counts = ", ".join(f"count_if({_TIME} < {bound})" for bound in bounds)
        return np.array(self._times.selectExpr(f"array({counts})").collect()[0][0])

    @property
    def _times(self) -> DataFrame:
        return self.frame.where(has_target(self.series)).select(time_number(self.series).alias(_TIME))


def series_rows(
    frame: DataFrame, spec: SeriesSpec, *, covered_until: int | None = None, rejected: DataFrame | None = None
) -> SeriesRows:
    """`covered_until` is a time up to which a log is known to be complete.

    `rejected` has the id and the time of each row that could not be read, or null where that is what is unreadable.
    """
    series = spec.series
    if series.gaps != "zero" and series.aggregate == "none":
        return SeriesRows(frame, None)
    targets = FrameTimes(frame, series)
    if not len(latest := targets.outermost(1, latest=True)):
        return SeriesRows(frame, None)
    newest, unfinished_from = int(latest[0]), None
    if series.aggregate == "sum" and spec.checks_ending:
        end = end_of_whole_steps(spec.calendar, targets, newest, covered_until=covered_until)
        if end <= newest:
            frame, unfinished_from = _without_targets_from(end, frame, series), end
        newest = end - 1
    if rejected is not None and series.gaps != "refuse":
        frame = _with_rejected_steps(frame, rejected, series, newest=newest)
    return SeriesRows(frame, newest if series.gaps == "zero" else None, unfinished_from)


def _without_targets_from(end: int, frame: DataFrame, series: Series) -> DataFrame:
    """The later rows stay for their future covariates, except those of a series that has no earlier target."""
    is_earlier = time_number(series) < end
    names = frame.where(has_target(series)).groupBy(as_text(frame, series.id).alias(_NAME))
    new_names = names.agg(F.bool_or(is_earlier).alias("has_history")).where("NOT has_history").select(_NAME)
    kept = frame.join(new_names, as_text(frame, series.id) == F.col(_NAME), "left_anti")
    return kept.withColumn(series.target, F.when(is_earlier, column(series.target)))


def _with_rejected_steps(frame: DataFrame, rejected: DataFrame, series: Series, *, newest: int) -> DataFrame:
    """Add a row with `REJECTED_TARGET` at the time of each rejected row of a known series."""
    is_unplaced = column(series.id).isNull() | column(series.time).isNull()
    if series.gaps == "zero" and (count := rejected.where(is_unplaced).count()):
        raise RecSparkError(
            f"{count:,} rejected row(s) have no readable {series.id} or {series.time}, so with `series.gaps: zero` "
            "their steps would count as zero. Correct those rows, or remove them from the source."
        )

    def keys_of(rows: DataFrame) -> DataFrame:
        rows = rows.withColumn(series.id, as_text(rows, series.id))
        ids = try_cast(series.id, frame.schema[series.id].dataType.simpleString())
        return rows.select(ids, column(series.time).cast(frame.schema[series.time].dataType)).toDF(_NAME, _TIME)

    steps = keys_of(rejected.where(time_number(series) <= newest)).distinct()
    steps = steps.join(keys_of(frame.where(has_target(series))), _NAME, "left_semi")
    if series.aggregate == "none":
        steps = steps.join(keys_of(frame), [_NAME, _TIME], "left_anti")
    marks = steps.select(_NAME, _TIME, F.lit(REJECTED_TARGET)).toDF(series.id, series.time, series.target)
    return frame.unionByName(marks, allowMissingColumns=True)
