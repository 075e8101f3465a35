"""Dividing held-out rows into slices: new and known users, head and tail items, and the values of `evaluate.by`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.columns import as_text

_MAX_VALUES = 20
# The head is this share of the items: those with the most training rows.
_HEAD_SHARE = 0.2
_KEY, _COUNT = "_rec_spark_counted_key", "_rec_spark_training_rows"


@dataclass(frozen=True)
class Breakdown:
    by: str
    values: list[str]
    column: str
    """The column that holds each row's index into `values`."""


def with_breakdowns(
    held_out: DataFrame, training: DataFrame, *, user: str | None, item: str | None, by: Sequence[str]
) -> tuple[DataFrame, list[Breakdown]]:
    """Return the held-out rows with a column for each breakdown, and the breakdowns."""
    breakdowns: list[Breakdown] = []

    def add(frame: DataFrame, name: str, values: list[str], index: Column) -> DataFrame:
        breakdowns.append(Breakdown(name, values, f"_rec_spark_slice{len(breakdowns)}"))
        return frame.withColumn(breakdowns[-1].column, index.cast("int")).drop(_KEY, _COUNT)

    is_new = F.col(_COUNT).isNull()
    if user:
        counted = _with_counts(held_out, _counts(training, user), user)
        held_out = add(counted, user, ["known", "new"], is_new)
    if item:
        counts = _counts(training, item)
        largest_tail_count = counts.agg(F.percentile_approx(_COUNT, 1 - _HEAD_SHARE)).collect()[0][0] or 0
        index = F.when(is_new, 2).when(F.col(_COUNT) > largest_tail_count, 0).otherwise(1)
        held_out = add(_with_counts(held_out, counts, item), item, ["head", "tail", "new"], index)
    for name in by:
        text = F.coalesce(as_text(held_out, name).cast("string"), F.lit("(empty)"))
        frequent = held_out.groupBy(text.alias(_KEY)).count().orderBy(F.desc("count"), _KEY).limit(_MAX_VALUES)
        values = [row[_KEY] for row in frequent.collect()]
        position = F.call_function("array_position", F.lit(values).cast("array<string>"), text)
        held_out = add(held_out, name, [*values, "(other)"], F.when(position > 0, position - 1).otherwise(len(values)))
    return held_out, breakdowns


def _counts(rows: DataFrame, name: str) -> DataFrame:
    return rows.groupBy(as_text(rows, name).alias(_KEY)).agg(F.count("*").alias(_COUNT))


def _with_counts(rows: DataFrame, counts: DataFrame, name: str) -> DataFrame:
    return rows.join(counts, as_text(rows, name) == F.col(_KEY), "left")
