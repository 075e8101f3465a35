"""Nothing that is computed from the past sees its own row or a later one, and every path computes the same."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from rec_spark.config.features import History
from rec_spark.features.fitted import FittedFeatures, HistoryRule, IdFeature
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, with_history
from rec_spark.past.profiles import favourite_items, user_profiles
from rec_spark.past.steps import Steps, choose_half_life
from rec_spark.past.trend import item_shares
from rec_spark.recommenders.evaluation.targets import earlier_events

HISTORY = History(column="item", by="user", length=3)
IDS = tuple(IdFeature(name=name, kind="categorical", columns=(name,), rows=11) for name in ("item", "label"))
WITHOUT_RULE = FittedFeatures(ids=(IDS[0], IDS[0].as_history()), numeric=())


def random_events(seed, count=240):
    """Few users, items and instants, so that repeats and ties are common."""
    generator = np.random.default_rng(seed)
    columns = {
        "user": generator.choice(["a", "b", "c", "d", None], count),
        "item": generator.integers(9, size=count).astype(str),
        "second": generator.integers(60, size=count),
        "label": generator.integers(2, size=count),
        "weight": generator.integers(1, 4, size=count).astype(float),
        ROW_HASH: generator.permutation(count),
    }
    return pd.DataFrame(columns).sort_values(["second", ROW_HASH]).assign(**{SPLIT: "train"})


def events_of(spark, rows):
    frame = spark.createDataFrame(rows).withColumn("at", F.timestamp_seconds("second"))
    return Events(frame, "user", "item", "at", F.col("weight"))


def as_the_model_reads(rule, history, item):
    """The ids that the encoder, and so the registered model, takes from a request's history."""
    feature = IdFeature(name="item", kind="categorical", columns=("item",), rows=11).as_history()
    columns = {"history": pa.array([history], pa.list_(pa.string())), "item": pa.array([item])}
    return feature.model_copy(update={"rule": rule}).keys(columns)[0].drop_null().to_pylist()


@pytest.mark.parametrize(("seed", "repeats"), [(0, False), (1, True)])
def test_training_batch_inference_and_a_request_give_a_row_the_same_history(spark, seed, repeats):
    rows = random_events(seed)
    rule = HistoryRule(length=3, min_label=1, keeps_own_item=repeats)
    view = HistoryView.of(FittedFeatures(ids=IDS, numeric=()).with_history(HISTORY, rule), HISTORY, label="label")
    events = events_of(spark, rows)

    in_training = with_history(events.frame, view, time="at").collect()
    as_of = {
        second: {row.user: row.history for row in user_profiles(past, [], history=view).collect()}
        for second in (5, 20, 45)
        for past in [events.where(F.col("second") < second)]
    }

    assert len(in_training) == len(rows)
    assert sum(row.second in as_of and len(row.history) > 1 for row in in_training) > 3
    for row in in_training:
        positives = rows[(rows.user == row.user) & (rows.second < row.second) & (rows.label == 1)].item.tolist()
        expected = [item for item in positives[-3:] if repeats or item != row.item]
        assert row.history == expected
        assert as_the_model_reads(rule, positives, row.item) == expected
        if row.second in as_of:
            assert as_the_model_reads(rule, as_of[row.second].get(row.user), row.item) == expected


def test_an_events_attributes_and_time_stay_beside_its_item_on_every_path(spark):
    rows = random_events(3)
    section = History(column="item", by="user", length=3, attributes="label", times=True)
    features = FittedFeatures(ids=IDS, numeric=()).with_history(section, HistoryRule(length=3))
    view, events = HistoryView.of(features, section, label=None), events_of(spark, rows)

    in_training = with_history(events.frame, view, time="at").collect()
    latest = user_profiles(events, [], history=view).collect()

    def lists(some):
        return [some.item.tolist(), some.label.astype(str).tolist(), some.second.tolist()]

    for row in latest:
        assert [row[name] for name in view.columns] == lists(rows[rows.user == row.user][-3:])
    for row in in_training:
        earlier = rows[(rows.user == row.user) & (rows.second < row.second)]
        expected = lists(earlier[-3:][earlier[-3:].item != row.item])
        request = {name: pa.array([values]) for name, values in zip(view.columns, lists(earlier), strict=True)}
        request["item"] = pa.array([row.item])
        as_served = [feature.values_of_events(request)[0].drop_null().to_pylist() for feature in features.ids[3:]]
        assert [row[name] for name in view.columns] == expected
        assert as_served == expected[1:]


def test_windows_predict_each_event_but_a_users_first_exactly_once(spark):
    rows = random_events(4).assign(item=lambda rows: np.arange(len(rows)).astype(str))
    rule = HistoryRule(length=7, keeps_own_item=True, user="user")
    view = HistoryView.of(FittedFeatures(ids=IDS, numeric=()).with_history(HISTORY, rule), HISTORY, label=None)

    windows = with_history(events_of(spark, rows).frame, view, time="at", in_windows=True).collect()

    steps = [step for row in windows for step in pairwise([*row.history, row.item])]
    assert sorted(steps) == sorted(step for _, items in rows.groupby("user").item for step in pairwise(items))
    assert max(len(row.history) for row in windows) == 7


def test_a_model_of_format_1_keeps_every_row_in_its_history_but_never_a_held_out_one(spark):
    rows = random_events(2)
    rows[SPLIT] = np.where(rows[ROW_HASH] % 3 == 0, "test", "train")

    actual = with_history(events_of(spark, rows).frame, HistoryView.of(WITHOUT_RULE, HISTORY, label="label"), time="at")

    for row in actual.collect():
        earlier = rows[(rows.user == row.user) & (rows.second < row.second) & (rows[SPLIT] == "train")]
        assert row.history == [item for item in earlier.item[-3:] if item != row.item]


@pytest.mark.parametrize("seed", [0, 1])
def test_no_view_for_a_held_out_split_changes_when_its_rows_or_later_ones_do(spark, seed):
    rows = random_events(seed)
    rows[SPLIT] = np.select([rows.second < 40, rows.second < 50], ["train", "validation"], "test")
    is_later = rows[SPLIT] != "train"
    changed = rows.assign(item=rows.item.mask(is_later, "0"), weight=rows.weight.mask(is_later, 100.0))

    def views(table):
        earlier = earlier_events(events_of(spark, table), "validation")
        frames = [item_shares(earlier), item_shares(earlier, half_life=5), favourite_items(earlier, count=3)]
        return [dict(map(tuple, frame.collect())) for frame in frames]

    popularity, trend, favourites = views(rows)

    assert [pytest.approx(popularity), pytest.approx(trend), favourites] == views(changed)
    past = rows[~is_later]
    weights = past.groupby("item").weight.sum()
    decayed = (past.weight * 0.5 ** ((past.second.max() - past.second) / 5)).groupby(past.item).sum()
    smoothed = decayed + 0.5 * len(weights) * past.weight.mean() * weights / weights.sum()
    assert popularity == pytest.approx((weights / weights.sum()).to_dict())
    assert trend == pytest.approx((smoothed / smoothed.sum()).to_dict())
    pairs = past[past.user == "a"].groupby("item").agg(weight=("weight", "sum"), last=("second", "max"))
    assert pairs.loc[favourites["a"]].values.tolist() == sorted(pairs.values.tolist(), reverse=True)[:3]


def test_a_query_is_made_only_of_rows_before_the_users_first_held_out_one(spark):
    rows = [
        ("a", "first", "tablet", 30, 1, False),
        ("a", "second", "phone", 30, 2, False),
        ("a", "third", "desk", 30, 3, False),
        ("a", "wanted", "leak", 30, 4, True),
        ("a", "later", "leak", 30, 5, False),
        ("new", "wanted", "leak", 50, 1, True),
    ]
    frame = spark.createDataFrame(rows, "user string, item string, device string, age int, at int, held_out boolean")

    users = user_profiles(
        Events(frame.withColumn(ROW_HASH, F.lit(0)), "user", "item", "at", F.lit(1.0)),
        ["user", "device", "age", "history"],
        history=HistoryView.of(WITHOUT_RULE, History(column="item", by="user", length=2), label=None),
        is_held_out=F.col("held_out"),
        static=["age"],
    )

    assert sorted((row.user, row.device, row.age, row.history, sorted(row.seen)) for row in users.collect()) == [
        ("a", "desk", 30, ["second", "third"], ["first", "later", "second", "third"]),
        ("new", None, 50, [], []),
    ]


def test_the_half_life_is_short_if_popularity_has_moved_and_long_if_it_has_not(spark, tmp_path_factory):
    generator = np.random.default_rng(0)
    seconds = np.arange(4000)

    def half_life(items):
        rows = pd.DataFrame({"user": "a", "item": items, "second": seconds, "weight": 1.0})
        events = events_of(spark, rows)
        return choose_half_life(events, F.col("second") >= 3800, Steps(), str(tmp_path_factory.mktemp("state")))

    assert half_life(generator.integers(5, size=4000) + 5 * (seconds // 700)) < 150
    assert half_life(generator.zipf(1.5, 4000) % 50) > 400


def test_the_half_life_suits_the_time_for_which_a_list_is_served(spark, tmp_path):
    # A fashion lasts 100 seconds, and a few classics always sell.
    generator, seconds = np.random.default_rng(0), np.arange(4000)
    items = np.where(generator.random(4000) < 0.5, generator.integers(5, size=4000), 5 + (seconds + 50) // 100)
    events = events_of(spark, pd.DataFrame({"user": "a", "item": items, "second": seconds, "weight": 1.0}))
    is_later = F.col("second") >= 3000

    renewed = choose_half_life(events, is_later, Steps.covering(events.where(is_later), 10), str(tmp_path / "renewed"))
    kept = choose_half_life(events, is_later, Steps(), str(tmp_path / "kept"))

    assert renewed < 50
    assert kept > 500


def test_an_event_in_the_far_future_does_not_age_the_others(spark):
    rows = pd.DataFrame({"user": "a", "item": ["old", "new", "new", "stray"], "second": [0, 1000, 1000, 2**33]})

    shares = dict(map(tuple, item_shares(events_of(spark, rows.assign(weight=1.0)), half_life=1).collect()))

    # Three items get one and a half imaginary events, and the stray counts as an event that is long past.
    assert shares == pytest.approx({"old": 0.375 / 3.5, "new": 2.75 / 3.5, "stray": 0.375 / 3.5})
