"""A key's earlier events: how many there were, how long ago, and the rate of each label.

These are the counts of inference, whose last period ends at the newest known event. `period_counts` has training's.
"""

from collections.abc import Callable

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.joins import as_of_join
from rec_spark.tasks.several_labels import FittedLabel

# A rate is computed as if the key had this many more events, each with the label's mean.
PRIOR_EVENTS = 3
_PERIOD, _AT, _END = "_rec_spark_period", "_rec_spark_at", "_rec_spark_end"
_MICROS_PER_HOUR = 3_600 * 10**6


def label_value(label: FittedLabel) -> Column:
    value = column(label.column)
    return value if label.threshold is None else (value >= label.threshold).cast("double")


def counts_at(events: DataFrame, count: FittedCount, *, time: str, end: int) -> DataFrame:
    """Return a row for each key, with its counts over the events up to the microsecond `end`. The key is text."""
    keys = _key_names(count)
    steps = _steps(events, count, time=time, end=end)
    period = F.col(_PERIOD)
    in_windows = [F.sum(F.when(period >= -(window // count.period), 1).otherwise(0)) for window in count.windows]
    totals = {name: total(name) for name, total in _totals(count).items()}
    features = _features(count, totals, in_windows, now=F.lit(end + 1))
    return steps.groupBy(*keys).agg(*features).toDF(*count.by, *count.columns)


def counts_before(rows: DataFrame, events: DataFrame, count: FittedCount, *, time: str, at: str) -> DataFrame:
    """Return a row for each key and microsecond `at` of `rows`, with `counts_at` the newest event before that time."""
    keys = _key_names(count)
    moments = (
        rows.select(*(value.alias(key) for key, value in _key_values(rows, count).items()), at).dropna().distinct()
    )
    moments = moments.join(_newest_before(moments.select(at).distinct(), events, time), at, "inner")

    totals = _totals(count)
    steps = _steps(events, count, time=time, end=tomorrow()).withColumn(_AT, F.col("last"))
    by_instant = steps.groupBy(*keys, _AT).agg(*(total(name).alias(name) for name, total in totals.items()))
    so_far = Window.partitionBy(*keys).orderBy(_AT).rowsBetween(Window.unboundedPreceding, 0)
    running = by_instant.select(*keys, _AT, *(total(name).over(so_far).alias(name) for name, total in totals.items()))

    # The events in a window are the running total at its end minus that at its start.
    look_ups = moments.withColumn("window", F.explode(F.lit([0, *count.windows])))
    look_ups = look_ups.withColumn(_AT, F.col(_END) + 1 - F.col("window").cast("long") * 10**6)

    def total_at_start(window: int, name: str) -> Column:
        return F.max(F.when(F.col("window") == window, F.col(name)))

    at_end = {name: total_at_start(0, name) for name in totals}
    in_windows = [at_end["events"] - F.coalesce(total_at_start(window, "events"), F.lit(0)) for window in count.windows]
    features = _features(count, at_end, in_windows, now=F.max(_END) + 1)
    found = as_of_join(look_ups, running, on=keys, time=_AT)
    return found.groupBy(*keys, at).agg(*features).toDF(*count.by, at, *count.columns)


def _newest_before(moments: DataFrame, events: DataFrame, time: str) -> DataFrame:
    """Add `_END`, the time of the newest earlier event, to one column of microseconds. No task sorts over an hour."""
    (at,) = moments.columns
    micros = F.unix_micros(column(time))
    instants = events.where(micros < tomorrow()).select(micros.alias(at)).distinct()
    hour = F.floor(F.col(at) / _MICROS_PER_HOUR).alias("hour")
    in_hour = as_of_join(
        moments.select(hour, at), instants.select(hour, at, F.col(at).alias(_END)), on=["hour"], time=at
    )
    everywhere = F.lit(0).alias("all")
    hours = as_of_join(
        moments.select(everywhere, hour).distinct(),
        instants.groupBy(everywhere, hour).agg(F.max(at).alias("earlier_hours")),
        on=["all"],
        time="hour",
    )
    return in_hour.join(hours, "hour", "inner").select(at, F.coalesce(_END, "earlier_hours").alias(_END))


def _key_names(count: FittedCount) -> list[str]:
    return [f"_rec_spark_count_key{index}" for index in range(len(count.by))]


def _key_values(rows: DataFrame, count: FittedCount) -> dict[str, Column]:
    return {
        key: F.nullif(as_text(rows, name), F.lit("")) for key, name in zip(_key_names(count), count.by, strict=True)
    }


def _period_of(count: FittedCount, time: str, end: int) -> Column:
    """Number the periods so that -1 is the one that ends at `end`."""
    return F.floor((F.unix_micros(column(time)) - (end + 1)) / (count.period * 10**6))


def _steps(events: DataFrame, count: FittedCount, *, time: str, end: int) -> DataFrame:
    """Return each event up to `end` as its key, its period, and what it adds to each of `_totals`."""
    micros = F.unix_micros(column(time))
    values = {**_key_values(events, count), _PERIOD: _period_of(count, time, end)}
    values |= {"events": F.lit(1), "first": micros, "last": micros}
    for index, label in enumerate(count.labels):
        values |= {f"sum{index}": label_value(label), f"known{index}": column(label.column).isNotNull().cast("int")}
    if count.kind:
        events = events.where(F.lower(F.trim(as_text(events, count.kind[0]))) == count.kind[1])
    steps = events.where(micros <= end).select(*(value.alias(name) for name, value in values.items()))
    return steps.dropna(subset=_key_names(count))


def _totals(count: FittedCount) -> dict[str, Callable[[str], Column]]:
    sums = [f"{name}{index}" for index in range(len(count.labels)) for name in ("sum", "known")]
    return {"first": F.min, "last": F.max} | dict.fromkeys(["events", *sums], F.sum)


def _features(count: FittedCount, totals: dict[str, Column], in_windows: list[Column], *, now: Column) -> list[Column]:
    ages = [(now - totals[name]) / 1e6 for name in ("first", "last")]
    rates = [
        (totals[f"sum{index}"] + PRIOR_EVENTS * label.mean) / (totals[f"known{index}"] + PRIOR_EVENTS)
        for index, label in enumerate(count.labels)
    ]
    event_counts = [F.coalesce(value, F.lit(0)) for value in (totals["events"], *in_windows)]
    return [
        value.cast("double").alias(name) for name, value in zip(count.columns, event_counts + ages + rates, strict=True)
    ]
