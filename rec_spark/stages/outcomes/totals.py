"""Joining stored lists to the later events, and adding them up for each arm. No user's id reaches the driver."""

from dataclasses import replace
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.inference_inputs import (
    VERSION,
    inference_input,
    open_input,
    rows_of_any_time,
    tables_for_inference,
)
from rec_spark.errors import RecSparkError
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.columns import as_text, column, normalized_name, try_cast
from rec_spark.lake.ids import with_ids_respelled
from rec_spark.lake.parquet import materialized
from rec_spark.metrics.lift import Rate
from rec_spark.past.events import Events
from rec_spark.sources.decimal_marks import evidence_in, shared_mark
from rec_spark.sources.parsing import require
from rec_spark.sources.spark_values import parse_expression
from rec_spark.stages.arm_lists import ARM, ARM_SHARES, LISTED_AT
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest

_MOST_RANKS = 100
_ROWS_TO_SETTLE_MARK = 1000
ONLY_ARM = "all"


class ArmTotals(NamedTuple):
    rate: Rate
    events: int
    value: float | None
    lists: int
    lists_with_hit: int
    hit_rate_by_rank: dict[int, float]
    versions: list[str]


class Totals(NamedTuple):
    arms: dict[str, ArmTotals]
    shares: str | None
    """As `recommend --arms` was given them."""
    open_lists: int
    """The lists whose time has not yet run out."""
    moved_users: int
    """The users who were in several arms. Each counts in their first."""


def arm_totals(
    context: Context, config: RecommenderConfig, rows: "str | DataFrame", *, within: int, value: str | None
) -> Totals:
    """`within` is in seconds."""
    tables = tables_for_inference(context)
    user, item = map(str, config.user_and_item(tables.columns()))
    with context.scratch() as scratch:
        lists = materialized(_read_lists(context, rows, user, item), f"{scratch}/lists")
        first = lists.agg(F.min("at")).collect()[0][0]
        if first is None:
            raise RecSparkError("There are no lists.")
        events = _target_events(context, config, user, item, value, since=first)
        # The events say how far time has run, since the newest of them may not have arrived yet.
        is_closed = F.col("at") + within * 10**6 <= (tables.ingested.newest or 0)
        open_lists = lists.where(~is_closed).select("user", "at").distinct().count()
        lists = lists.where(is_closed)
        users = lists.groupBy("user").agg(
            F.min(F.struct("at", "arm"))["arm"].alias("arm"), F.count_distinct("arm").alias("arms")
        )
        is_within = (F.col("time") > F.col("at")) & (F.col("time") <= F.col("at") + within * 10**6)
        # An event that lies in the time of several lists counts once.
        times = lists.groupBy("user").agg(F.collect_set("at").alias("ats"))
        follows_any = F.exists("ats", lambda at: (F.col("time") > at) & (F.col("time") <= at + within * 10**6))
        later = materialized(events.join(times, "user").where(follows_any).drop("ats"), f"{scratch}/later")
        by_user = users.join(
            later.groupBy("user").agg(F.count("*").alias("events"), F.sum("value").alias("value")), "user", "left"
        )
        by_arm = by_user.groupBy("arm").agg(
            F.count("events"), F.count("*"), F.sum("events"), F.sum("value"), F.count_if(F.col("arms") > 1)
        )

        listed = lists.where(F.col("item").isNotNull())
        hits = (
            listed.join(later, ["user", "item"])
            .where(is_within)
            .select("user", "item", "at", F.lit(1).alias("hit"))
            .distinct()
        )
        entries = listed.join(hits, ["user", "item", "at"], "left").fillna(0, ["hit"])
        by_list = (
            entries.groupBy("arm", "user", "at")
            .agg(F.max("hit").alias("hit"))
            .groupBy("arm")
            .agg(F.count("*"), F.sum("hit"))
        )
        list_counts = {arm: counts for arm, *counts in by_list.collect()}
        by_rank = (
            entries.where(F.col("rank") <= _MOST_RANKS)
            .groupBy("arm", "rank")
            .agg(F.avg("hit"))
            .orderBy("rank")
            .collect()
        )
        versions = lists.select("arm", "version").dropna().distinct().limit(1000).collect()
        shares = [each for (each,) in lists.select("shares").dropna().distinct().limit(2).collect()]
        counted = by_arm.collect()
    arms = {
        arm: ArmTotals(
            Rate(successes, user_count),
            event_count or 0,
            (total or 0.0) if value else None,
            lists=list_counts.get(arm, (0, 0))[0],
            lists_with_hit=list_counts.get(arm, (0, 0))[1],
            hit_rate_by_rank={rank: rate for each, rank, rate in by_rank if each == arm},
            versions=sorted(version for each, version in versions if each == arm),
        )
        for arm, successes, user_count, event_count, total, _ in counted
    }
    if len(shares) > 1:
        raise RecSparkError(
            f"The lists were made with different arms, {shares[0]} and {shares[1]}. Give those of one experiment."
        )
    return Totals(arms, next(iter(shares), None), open_lists, sum(row[-1] for row in counted))


def _read_lists(context: Context, rows: "str | DataFrame", user: str, item: str) -> DataFrame:
    required = [
        RequiredColumn(user, "key", "outcomes"),
        RequiredColumn(item, "id", "outcomes"),
        RequiredColumn("rank", "number", "outcomes"),
    ]
    source = open_input(context, rows, required, optional=(ARM, ARM_SHARES, LISTED_AT, "listed at", VERSION))
    if spaced := [name for name in source.frame.columns if normalized_name(name) == "listed at"]:
        source = source.with_frame(source.frame.withColumnRenamed(spaced[0], LISTED_AT))
    present = source.frame.columns
    required += [
        RequiredColumn(name, "key" if name == ARM else "id", "outcomes")
        for name in (ARM, ARM_SHARES, VERSION)
        if name in present
    ]
    if LISTED_AT in present:
        source = replace(source, value_format=replace(source.value_format, time=TimeForm())).with_time_settled(
            LISTED_AT, earlier=None
        )
        required.append(RequiredColumn(LISTED_AT, "time", "outcomes"))
        listed_at = F.unix_micros(LISTED_AT)
    elif isinstance(rows, str) and storage.exists(storage.absolute(rows)):
        written = storage.modified(storage.absolute(rows))
        say(
            f"{source.name} has no {LISTED_AT}, so its lists count from when it was written, "
            f"{written:%Y-%m-%d %H:%M} UTC."
        )
        listed_at = F.lit(int(written.timestamp() * 10**6))
    else:
        raise RecSparkError(
            f"{source.name} has no {LISTED_AT}. Add that column, or make the lists with --arms champion=1."
        )
    typed = inference_input(context, source, required).typed()
    ids = dict.fromkeys(context.ingested_for_inference().any_spelling([user, item]), "integer")
    typed = without_forgotten(context, with_ids_respelled(typed, ids))  # type: ignore[arg-type]

    def text(name: str, default: str | None = None) -> Column:
        return as_text(typed, name) if name in present else F.lit(default).cast("string")

    columns = [
        text(user),
        text(item),
        try_cast("rank", "int"),
        listed_at,
        text(ARM, ONLY_ARM),
        text(ARM_SHARES),
        text(VERSION),
    ]
    return typed.select(*columns).toDF("user", "item", "rank", "at", "arm", "shares", "version")


def _target_events(
    context: Context, config: RecommenderConfig, user: str, item: str, value: str | None, *, since: int
) -> DataFrame:
    """With a label, a target event is a row whose label is positive."""
    required = [RequiredColumn(value, "id", "--value")] if value else []
    rows = rows_of_any_time(context, required, since=since)
    require(rows, required, source="data.source")
    events = Events.of(rows, config, user, item).targets
    if name := config.label.column:
        prepared = context.last_manifest(PrepareManifest)
        threshold = prepared.label.threshold if prepared and config.label.binarize == "mean" else config.label.binarize
        events = events.where(column(name) >= threshold if isinstance(threshold, float) else column(name) > 0)
    amount = _amount(context, events.frame, value) if value else F.lit(0.0)
    columns = [events.user_text, events.item_text, F.unix_micros(column(str(events.time))), amount]
    return events.frame.select(*columns).toDF("user", "item", "time", "value")


def _amount(context: Context, events: DataFrame, name: str) -> Column:
    """A column that the config does not name has been ingested as text, so its decimal mark is settled here."""
    value_format = tables_for_inference(context).value_format()
    if dict(events.dtypes)[name] == "string" and value_format.decimal is None:
        texts = [row[0] for row in events.select(column(name)).dropna().limit(_ROWS_TO_SETTLE_MARK).collect()]
        value_format = replace(value_format, decimal=shared_mark({name: evidence_in([texts], ";")}))
    amount, fault = parse_expression(events, RequiredColumn(name, "number", "--value"), value_format)
    if unreadable := events.select(fault.alias("fault")).dropna().first():
        raise RecSparkError(f"--value needs a column of numbers, but {unreadable[0]}.")
    return amount
