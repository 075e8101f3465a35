"""A key's earlier events, against a count by hand."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score

from rec_spark import RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.data_files import write_files
from rec_spark.lake.splits import SPLIT
from rec_spark.lake.tasks import ArrowRows
from rec_spark.past.counts import counts_at, counts_before
from rec_spark.past.period_counts import write_counted_at
from rec_spark.tasks.several_labels import FittedLabel
from tests.configs import with_counts_of

pytestmark = pytest.mark.core
PAIRS = FittedCount(
    by=("user", "item.id"), period=10, windows=(10, 30), labels=(FittedLabel(column="click", mean=0.25),)
)


def as_spark(spark, rows):
    values = rows.astype(object).where(rows.notna(), None).values.tolist()
    frame = spark.createDataFrame(values, "row long, user long, `item.id` string, second long, click double")
    return frame.withColumn("time", F.timestamp_seconds("second"))


def random_events(count, *, users, seed):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "row": range(count),
            "user": generator.integers(users, size=count),
            "item.id": generator.choice(["a", "b", None], count, p=[0.6, 0.35, 0.05]),
            "second": generator.integers(130, size=count),
            "click": generator.choice([0, 1, np.nan], count, p=[0.6, 0.3, 0.1]),
        }
    )


def by_hand(events, row, newest_seen):
    """The counts as they are just after the second `newest_seen`."""
    own = events[(events.user == row["user"]) & (events["item.id"] == row["item.id"]) & (events.second <= newest_seen)]
    if own.empty:
        return [0, 0, 0, np.nan, np.nan, 0.25]
    ages = newest_seen - own.second
    rate = (own.click.sum() + 3 * 0.25) / (own.click.count() + 3)
    return [len(own), (ages < 10).sum(), (ages < 30).sum(), ages.max(), ages.min(), rate]


def filled(frame):
    fills = {entry.name: entry.fill for entry in PAIRS.numeric_entries() if entry.fill != "mean"}
    return frame[PAIRS.columns].astype(float).fillna(fills).to_numpy()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_row_sees_the_periods_before_its_own_and_a_later_row_sees_what_inference_does(
    spark, tmp_path, monkeypatch, is_large
):
    if is_large:
        monkeypatch.setattr("rec_spark.lake.tasks.SMALL_BYTES", 0)
        monkeypatch.setattr("rec_spark.past.period_counts._ROWS_PER_BUCKET", 150)
    rows = random_events(400, users=4, seed=0)
    frame = as_spark(spark, rows)

    counted = with_counts_of(frame, "second <= 100", [PAIRS], tmp_path, time="time").orderBy("row").toPandas()
    at_end = counts_at(frame, PAIRS, time="time", end=100 * 10**6).toPandas()

    newest_seen = np.where(rows.second > 100, 100, rows.second // 10 * 10 - 1e-6)
    expected = [by_hand(rows, row, newest) for (_, row), newest in zip(rows.iterrows(), newest_seen, strict=True)]
    np.testing.assert_allclose(filled(counted), expected, atol=1e-5)
    keys = at_end.assign(user=at_end.user.astype(int))
    np.testing.assert_allclose(filled(at_end), [by_hand(rows, row, 100) for _, row in keys.iterrows()], atol=1e-5)
    assert len(at_end) == 8


def test_candidates_get_the_counts_of_their_cut_off_and_add_to_none(spark, tmp_path):
    events, pairs = random_events(300, users=4, seed=2), random_events(40, users=6, seed=3).dropna()

    def in_tasks(rows):
        return ArrowRows.of_frame(as_spark(spark, rows).withColumn(SPLIT, F.lit("train")).repartition(2))

    files = write_files(in_tasks(events), str(tmp_path / "events"))
    written = write_counted_at(in_tasks(pairs), [PAIRS], str(tmp_path), events=files, time="time", newest=95 * 10**6)

    counted = pd.concat(pd.read_parquet(file.path) for file in written).sort_values("row")
    np.testing.assert_allclose(filled(counted), [by_hand(events, row, 95) for _, row in pairs.iterrows()], atol=1e-5)


def test_a_scored_row_sees_the_counts_as_of_the_newest_event_before_it(spark):
    # The events span several hours, with gaps of over an hour.
    rows = random_events(300, users=3, seed=2).assign(second=lambda rows: rows.second + rows.second // 20 * 5000)
    frame = as_spark(spark, rows)
    asked = frame.withColumn("at", F.col("second") * 10**6)

    counted = counts_before(asked, frame, PAIRS, time="time", at="at").toPandas()

    keys = counted.assign(user=counted.user.astype(int))
    expected = [by_hand(rows, row, rows.second[rows.second < row["at"] / 1e6].max()) for _, row in keys.iterrows()]
    np.testing.assert_allclose(filled(counted), expected, atol=1e-5)
    assert len(counted) == len(rows[["user", "item.id", "second"]].dropna().drop_duplicates())


def test_no_count_predicts_labels_that_are_noise(spark, tmp_path):
    rows = random_events(8000, users=800, seed=1).dropna()
    frame = as_spark(spark, rows)

    counted = with_counts_of(frame, "true", [PAIRS], tmp_path, time="time").toPandas()

    for values in np.nan_to_num(filled(counted)).T:
        assert roc_auc_score(counted.click, values) == pytest.approx(0.5, abs=0.025)
    # A rate that took in the row itself would not pass.
    assert roc_auc_score(rows.click, rows.groupby(["user", "item.id"]).click.transform("mean")) > 0.7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features.counts": [{"by": "user", "refresh": "2d", "windows": "3d"}]}, "multiple of `refresh`"),
        ({"features.counts": [["user", "item"], ["item", "user"]]}, "same key twice"),
        ({"features.counts": ["click"]}, "is the label"),
        ({"model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]}}, "are for a ranker"),
    ],
)
def test_counts_that_make_no_sense_are_refused(changes, message):
    features = {"categorical": ["user", "item"], "counts": ["user"]}
    with pytest.raises(RecSparkError, match=message):
        parse_config(
            {"name": "x", "label": {"column": "click"}, "features": features, "model": {"type": "dcn"}}, changes
        )
