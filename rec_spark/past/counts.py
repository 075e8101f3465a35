"""A key's earlier events: how many there were, how long ago, and the rate of each label.

Time is cut into periods that end at the newest known event. Events are first added up by key and period, so a key with
a billion events has no more rows than one with an event in each period.
"""

from collections.abc import Callable, Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import as_text, column
from rec_spark.tasks.several_labels import FittedLabel

# A rate is computed as if the key had this many more events, each with the label's mean.
_PRIOR_EVENTS = 3
_PERIOD = "_rec_spark_period"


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


def with_counts(rows: DataFrame, events: DataFrame, count: FittedCount, *, time: str, end: int) -> DataFrame:
    """Add each row's counts over the events before its period. A row that is later than `end` gets `counts_at` it."""
    keys = _key_names(count)
    period = F.least(_period_of(count, time, end), F.lit(0))
    keyed = rows.withColumns({**_key_values(rows, count), _PERIOD: period})
    # The rows' own periods join the events' with nothing to add, so that each of them gets a result.
    steps = _steps(events, count, time=time, end=end).unionByName(
        keyed.select(*keys, _PERIOD).dropna(), allowMissingColumns=True
    )
    by_period = steps.groupBy(*keys, _PERIOD).agg(*(total(name).alias(name) for name, total in _totals(count).items()))

    in_order = Window.partitionBy(*keys).orderBy(_PERIOD)
    earlier = in_order.rangeBetween(Window.unboundedPreceding, -1)
    totals = {name: total(name).over(earlier) for name, total in _totals(count).items()}
    in_windows = [
        F.sum("events").over(in_order.rangeBetween(-(window // count.period), -1)) for window in count.windows
    ]
    features = _features(count, totals, in_windows, now=end + 1 + F.col(_PERIOD) * (count.period * 10**6))
    return keyed.join(by_period.select(*keys, _PERIOD, *features), [*keys, _PERIOD], "left").drop(*keys, _PERIOD)


def with_all_counts(rows: DataFrame, events: DataFrame, counts: Sequence[FittedCount], *, time: str) -> DataFrame:
    end = newest_micros(events, time)
    for count in counts:
        rows = with_counts(rows, events, count, time=time, end=end)
    return rows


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
    steps = events.where(micros <= end).select(*(value.alias(name) for name, value in values.items()))
    return steps.dropna(subset=_key_names(count))


def _totals(count: FittedCount) -> dict[str, Callable[[str], Column]]:
    sums = [f"{name}{index}" for index in range(len(count.labels)) for name in ("sum", "known")]
    return {"first": F.min, "last": F.max} | dict.fromkeys(["events", *sums], F.sum)


def _features(count: FittedCount, totals: dict[str, Column], in_windows: list[Column], *, now: Column) -> list[Column]:
    ages = [(now - totals[name]) / 1e6 for name in ("first", "last")]
    rates = [
        (totals[f"sum{index}"] + _PRIOR_EVENTS * label.mean) / (totals[f"known{index}"] + _PRIOR_EVENTS)
        for index, label in enumerate(count.labels)
    ]
    event_counts = [F.coalesce(value, F.lit(0)) for value in (totals["events"], *in_windows)]
    return [
        value.cast("double").alias(name) for name, value in zip(count.columns, event_counts + ages + rates, strict=True)
    ]


def newest_micros(events: DataFrame, time: str) -> int:
    """Return the time of the newest event, or 0 if there is none. An event in the far future is not the newest."""
    micros = F.unix_micros(column(time))
    return events.agg(F.coalesce(F.max(F.when(micros < tomorrow(), micros)), F.max(micros), F.lit(0))).collect()[0][0]
