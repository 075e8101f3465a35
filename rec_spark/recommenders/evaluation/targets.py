"""The users that a retriever is measured on, each with the held-out items that their list should contain."""

from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.clock import newest_micros, tomorrow
from rec_spark.lake.splits import SPLIT
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView
from rec_spark.past.profiles import user_profiles
from rec_spark.serving.runtime import SEEN
from rec_spark.workspace.manifests import SplitParameters

WANTED = "_rec_spark_wanted"
USER_WEIGHT = "_rec_spark_user_weight"
"""The mean weight of a user's held-out rows."""
HAS_PAST = "_rec_spark_has_past"


def earlier_events(events: Events, split_name: str) -> Events:
    """Return the events that are known when a held-out split is predicted. For the test they include validation."""
    return events.where(F.col(SPLIT).isin({"train", "validation"} - {split_name}))


def users_with_targets(
    events: Events,
    split_name: str,
    query_columns: Sequence[str],
    *,
    history: HistoryView | None,
    static: Sequence[str],
    repeats: bool,
) -> DataFrame:
    """Return the profile, `WANTED`, `USER_WEIGHT` and `HAS_PAST` of each user with a target in the held-out split.

    `SEEN` holds the items that must not be recommended, so with `repeats` it is empty. The `static` columns are those
    that depend on the user alone.
    """
    is_held_out = F.col(SPLIT) == split_name
    is_target = is_held_out & (events.weight > 0)
    users = user_profiles(
        events.where(F.col(SPLIT).isin("train", "validation", split_name)),
        query_columns,
        history=history,
        is_held_out=is_held_out,
        static=static,
        extra_aggregates=[
            F.collect_set(F.when(is_target, events.item_text)).alias(WANTED),
            F.avg(F.when(is_target, events.weight)).alias(USER_WEIGHT),
        ],
    ).withColumn(HAS_PAST, F.size(SEEN) > 0)
    if repeats:
        users = users.withColumn(SEEN, F.array().cast("array<string>"))
    # An item that cannot be recommended cannot count as a target.
    return users.withColumn(WANTED, F.array_except(WANTED, SEEN)).where(F.size(WANTED) > 0)


def end_of(known: DataFrame, time: str, split: SplitParameters, split_name: str) -> int:
    """Return the cut-off at which a held-out split starts, given the events that are `known` by then."""
    newest = newest_micros(known, time)
    if split.cutoffs is None or split.trains_on_all:
        return newest
    boundary = split.cutoffs[split_name == "test"]
    return max(newest, boundary) if boundary < tomorrow() else newest
