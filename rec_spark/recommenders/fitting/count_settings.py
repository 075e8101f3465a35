"""Settling, in `prepare`, the period and the windows of each key's counts."""

import math
from collections.abc import Sequence

from rec_spark.config.data import seconds
from rec_spark.config.features import Count
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted_counts import FittedCount, duration_text
from rec_spark.lake.clock import time_range
from rec_spark.lake.columns import normalized_name
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.terminal import say

_DURATIONS = tuple(map(seconds, ("1s", "10s", "1m", "10m", "1h", "6h", "1d", "3d", "7d", "28d", "91d", "364d")))
_MOST_WINDOWS = 4
# The rows of the first period have no counts, so there must be at least this many periods.
_FEWEST_PERIODS = 8


def settle_counts(config: RecommenderConfig, rows: SplitRows, labels: Sequence[FittedLabel]) -> tuple[FittedCount, ...]:

    def span_of(split_name: str) -> float:
        oldest, newest = time_range(rows.in_split(split_name), str(config.time_column))
        return (newest - oldest) / 1e6

    span = span_of("train")
    # A model that is measured on the next week is taken to be used for a week. Otherwise it is used for a day.
    staleness: float = seconds("1d")
    if config.split.method == "time" and not config.candidates:
        staleness = max(staleness, 1.1 * (span_of("test") or span_of("validation")))
    period = max(duration for duration in _DURATIONS if duration <= max(min(staleness, span / _FEWEST_PERIODS), 1))
    counts = tuple(_fitted(entry, period, span, labels) for entry in config.features.counts)
    for count in counts:
        windows = ", ".join([*map(duration_text, count.windows), "all time"])
        refresh = "" if config.candidates else f" They are refreshed every {duration_text(count.period)}."
        say(f"The events of each {' and '.join(count.by)} are counted over {windows}.{refresh}")
    return counts


def refuse_taken_names(computed: Sequence[str], source_columns: Sequence[str]) -> None:
    taken = set(map(normalized_name, source_columns))
    if clashes := [name for name in computed if normalized_name(name) in taken]:
        raise RecSparkError(
            f"The data has {listing(clashes)}, and a column that rec_spark computes has that name. Rename the column."
        )


def _fitted(entry: Count, default_period: int, span: float, labels: Sequence[FittedLabel]) -> FittedCount:
    windows = sorted(set(map(seconds, entry.windows)))
    period = seconds(entry.refresh) if entry.refresh else math.gcd(default_period, *windows)
    suitable = [duration for duration in _DURATIONS if duration % period == 0 and duration <= span / 2]
    return FittedCount(
        by=entry.by, period=period, windows=tuple(windows or suitable[-_MOST_WINDOWS:]), labels=tuple(labels)
    )
