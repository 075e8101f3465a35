from collections import Counter
from datetime import UTC, datetime

import pytest
from pyspark.sql import functions as F

from rec_spark.config.data import Split
from rec_spark.lake import splits
from rec_spark.lake.splits import PART, ROW_HASH

pytestmark = pytest.mark.core


def hashed(frame):
    return frame.withColumn(ROW_HASH, splits.row_hash(frame, numbers=()))


def parts(frame, key="id"):
    return {row[key]: row[PART] for row in frame.collect()}


def events(spark, rows):
    timed = [
        (number, user, session, datetime(2025, 3, day, tzinfo=UTC)) for number, (user, session, day) in enumerate(rows)
    ]
    return hashed(spark.createDataFrame(timed, "id long, user string, session string, at timestamp"))


def test_a_row_keeps_its_random_split_whatever_the_partitions_the_other_rows_and_the_order_of_columns(spark):
    def split(frame, seed=0):
        return parts(splits.with_random_part(hashed(frame), (0.2, 0.1), seed=seed, group=None))

    today = split(spark.range(0, 5000, 1, 2).withColumn("item", F.col("id") % 7))
    tomorrow = spark.range(0, 6000, 1, 3).select((F.col("id") % 7).cast("string").alias("item"), "id")

    assert today.items() <= split(tomorrow).items()
    assert not today.items() <= split(tomorrow, seed=1).items()
    assert Counter(today.values()) == pytest.approx({"train": 3500, "validation": 1000, "test": 500}, abs=80)


def test_a_random_split_keeps_a_list_whole(spark):
    frame = hashed(spark.range(600).withColumn("user", F.col("id") % 60))

    split = splits.with_random_part(frame, (0.3, 0.3), seed=0, group="user").select("user", PART).distinct().collect()

    assert len(split) == 60
    assert {row[PART] for row in split} == {"train", "validation", "test"}


@pytest.mark.parametrize(
    "split", [Split(method="time", fractions=(0.7, 0.2, 0.1)), Split(method="time", validation="2d", test="1d")]
)
def test_a_split_by_time_holds_out_the_last_days(spark, split):
    frame = events(spark, [("a", "s", day) for day in range(1, 11)])

    cutoffs = splits.time_cutoffs(frame, split, splits.held_out_sizes(split, ()), time="at")

    found = parts(splits.with_part_by_time(frame, cutoffs, time="at", group=None))
    assert [found[row] for row in range(10)] == ["train"] * 7 + ["validation"] * 2 + ["test"]


def test_last_n_holds_out_each_users_last_rows_but_never_the_first(spark):
    frame = events(
        spark, [("a", "s", 4), ("a", "s", 1), ("a", "s", 3), ("a", "s", 2), ("b", "s", 9), ("c", "s", 1), ("c", "s", 2)]
    )

    found = parts(splits.with_last_rows_held_out(frame, (1, 1), user="user", time="at", group=None))

    assert [found[row] for row in range(7)] == ["test", "train", "validation", "train", "train", "train", "test"]


def test_last_n_holds_out_whole_lists(spark):
    frame = events(spark, [("a", "early", 1), ("a", "late", 2), ("a", "early", 3), ("a", "late", 4)])

    found = parts(splits.with_last_rows_held_out(frame, (0, 1), user="user", time="at", group="session"))

    assert [found[row] for row in range(4)] == ["train", "test", "train", "test"]
