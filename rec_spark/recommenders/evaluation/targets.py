"""The users that a retriever is measured on, each with the held-out items that their list should contain."""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.lake.clock import newest_micros, tomorrow
from rec_spark.lake.columns import column
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.members.replay import WANTED
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, given_order
from rec_spark.past.profiles import user_profiles
from rec_spark.past.steps import MAX_STEPS, Steps
from rec_spark.serving.runtime import SEEN
from rec_spark.workspace.manifests import SplitParameters

USER_WEIGHT = "_rec_spark_user_weight"
"""The mean weight of a user's held-out rows."""
HAS_PAST = "_rec_spark_has_past"
GIVEN = "given"
"""The `SPLIT` of a held-out row that its user's query may read, and that nothing learns from."""
_IS_TARGET = "_rec_spark_is_target"
# At each step, the sources and the counts are worked out again from all the earlier events.
_MAX_STEPS_OF_TWO_STAGES = 7


def with_first_events_given(events: Events, split_name: str, config: RecommenderConfig) -> Events:
    """Mark as `GIVEN` the held-out events before the last target of each user who has no earlier event.

    A model that reads a history would otherwise be measured on new sessions with an empty one. The config decides,
    and not the model, so that a champion and its challenger get the same targets.
    """
    if not (config.features.history and events.time) or config.candidates:
        return events
    rows, user, item = events.frame, column(events.user), column(events.item)
    order = F.struct(column(events.time), F.col(ROW_HASH) if config.model.IS_SEQUENTIAL else given_order(rows))
    is_held_out, is_known = F.col(SPLIT) == split_name, F.col(SPLIT).isin({"train", "validation"} - {split_name})
    # Both windows then share one shuffle.
    rows, by_user = rows.repartition(user), Window.partitionBy(user)
    is_target = is_held_out & events.is_target & (events.weight > 0) & item.isNotNull()
    if not config.data.repeats:
        is_target &= order == F.min(F.when((is_held_out | is_known) & events.is_target, order)).over(
            Window.partitionBy(user, item)
        )
    first_known, first_held_out = (F.min(F.when(each, order)).over(by_user) for each in (is_known, is_held_out))
    is_new = user.isNotNull() & F.coalesce(first_known >= first_held_out, F.lit(True))
    is_given = is_new & is_held_out & (order < F.max(F.when(F.col(_IS_TARGET), order)).over(by_user))
    rows = rows.withColumn(_IS_TARGET, is_target).withColumn(SPLIT, F.when(is_given, GIVEN).otherwise(F.col(SPLIT)))
    return replace(events, frame=rows.drop(_IS_TARGET))


def earlier_events(events: Events, split_name: str, *, with_given: bool = False) -> Events:
    """Return the events that are known when a held-out split is predicted. For the test they include validation."""
    return events.where(F.col(SPLIT).isin({"train", "validation", *([GIVEN] if with_given else [])} - {split_name}))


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
    is_target = is_held_out & events.is_target & (events.weight > 0)
    users = user_profiles(
        events.where(F.col(SPLIT).isin("train", "validation", GIVEN, split_name)),
        query_columns,
        history=history,
        is_held_out=is_held_out,
        static=static,
        extra_aggregates=[
            (F.count_if(~is_held_out & events.item_text.isNotNull()) > 0).alias(HAS_PAST),
            F.collect_set(F.when(is_target, events.item_text)).alias(WANTED),
            F.avg(F.when(is_target, events.weight)).alias(USER_WEIGHT),
        ],
    )
    if repeats:
        users = users.withColumn(SEEN, F.array().cast("array<string>"))
    # An item that cannot be recommended cannot count as a target.
    return users.withColumn(WANTED, F.array_except(WANTED, SEEN)).where(F.array_size(WANTED) > 0)


def end_of(known: DataFrame, time: str, split: SplitParameters, split_name: str) -> int:
    """Return the cut-off at which a held-out split starts, given the events that are `known` by then."""
    newest = newest_micros(known, time)
    if split.cutoffs is None or split.trains_on_all:
        return newest
    boundary = split.cutoffs[split_name == "test"]
    return max(newest, boundary) if boundary < tomorrow() else newest


def is_held_out_later(config: RecommenderConfig, events: Events) -> bool:
    if config.split.method == "time":
        return True
    is_training = F.col(SPLIT) == "train"
    last_training, first_held_out = events.frame.agg(
        F.max(F.when(is_training, events.seconds)), F.min(F.when(~is_training, events.seconds))
    ).collect()[0]
    return first_held_out is None or first_held_out >= last_training


def steps_of(config: RecommenderConfig, events: Events, split_name: str) -> Steps:
    """Return the steps of a held-out split. Events that are not later than the others cannot be replayed."""
    if not events.time or not is_held_out_later(config, events):
        return Steps()
    most = _MAX_STEPS_OF_TWO_STAGES if config.candidates else MAX_STEPS
    return Steps.covering(events.where(F.col(SPLIT) == split_name), seconds(config.replay_step), most)
