"""Settling, in `prepare`, whether a retriever gets a trend and with which half-life."""

from pyspark.sql import Column
from pyspark.sql import functions as F

from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError
from rec_spark.lake.splits import SPLIT
from rec_spark.past.events import Events
from rec_spark.past.steps import choose_half_life
from rec_spark.past.trend import time_span
from rec_spark.recommenders.evaluation.targets import is_held_out_later, steps_of
from rec_spark.terminal import readable_duration, say
from rec_spark.workspace.manifests import TrendSettings

_TIME_QUANTILES = 32
# A batch must hold enough rows of about the same time to serve as negatives, however short the half-life.
_MIN_BANDWIDTH = 1 / 8


def settle_trend(config: RecommenderConfig, events: Events, *, scratch: str) -> TrendSettings | None:
    """Return how the trend is computed, or None if the rows have no time or are not measured forward in time."""
    setting = config.recency
    if events.time is None or events.time not in events.frame.columns:
        if setting not in ("auto", "none"):
            raise RecSparkError("model.recency needs data.time, in the main source and in any held-out source.")
        return None
    if setting in ("auto", "none") and not is_held_out_later(config, events):
        if setting == "auto":
            say("The held-out rows are not later than the others, so the model gets no trend. Split by time for one.")
        return None
    training = events.where(F.col(SPLIT) == "train")
    if setting not in ("auto", "none"):
        half_life = seconds(setting)
    else:
        steps = steps_of(config, events, "validation")
        known = events.where(F.col(SPLIT) != "test")
        half_life = choose_half_life(known, F.col(SPLIT) == "validation", steps, scratch)
    _, newest = time_span(training)
    recent_share = training.frame.agg(F.avg((events.seconds > newest - half_life).cast("double"))).collect()[0][0]
    if setting != "none":
        say(f"The trend has a half-life of {readable_duration(half_life)}.")
    return TrendSettings(half_life=half_life, is_used=setting != "none", bandwidth=max(recent_share, _MIN_BANDWIDTH))


def time_quantile(events: Events) -> Column:
    """Return the share of the training rows that are no later than each row."""
    levels = [step / _TIME_QUANTILES for step in range(1, _TIME_QUANTILES)]
    training = events.frame.where(F.col(SPLIT) == "train")
    boundaries = training.agg(F.percentile_approx(events.seconds, levels, 100_000)).collect()[0][0]

    def search(low: int, high: int) -> Column:
        """Return a binary search among these boundaries, as nested conditions."""
        if low == high:
            return F.lit(low / _TIME_QUANTILES)
        middle = (low + high) // 2
        return F.when(events.seconds < boundaries[middle], search(low, middle)).otherwise(search(middle + 1, high))

    return search(0, len(boundaries))
