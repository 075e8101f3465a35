"""No later row, and no later change of a side table, alters an earlier row's features, in training or in `score`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, with_history
from rec_spark.past.steps import Steps, choose_half_life
from rec_spark.stages.ingest import ingest
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.workspace.manifests import PrepareManifest
from tests.configs import context_of, with_counts_of
from tests.ranks import launch_here

START, DAY = 1_700_000_000, 86_400
# Spark reads a dot and a backtick in a name as syntax, unless they are quoted.
USER = "user.i`d"
QUICK = {"max_steps": 10, "batch_size": 64}


def random_world(seed, *, first_day, days, rows=600):
    """Clicks, and the changes that the items' table gets, in some days."""
    generator = np.random.default_rng(seed)

    def times(count):
        return START + first_day * DAY + generator.choice(days * 24, count) * 3600

    user = generator.integers(30, size=rows)
    events = pd.DataFrame({USER: user, "item": generator.integers(12, size=rows), "timestamp": times(rows)})
    events["click"] = (generator.random(rows) < (user % 3) * 0.4 + 0.1).astype(int)
    items = pd.DataFrame({"item": generator.integers(12, size=60), "since": times(60)}).drop_duplicates()
    return events, items.assign(price=generator.random(len(items)), brand=generator.choice(list("abc"), len(items)))


EVENTS, ITEMS = random_world(0, first_day=0, days=20)


def write_world(folder, *later):
    for name, frames in zip(("events", "items"), zip((EVENTS, ITEMS), *later, strict=True), strict=True):
        pd.concat(frames).to_csv(folder / f"{name}.csv", index=False)


def ranker_in(folder):
    join = {"source": str(folder / "items.csv"), "key": "item", "time": "since"}
    return {
        "name": "clicks",
        "workspace": str(folder / "work"),
        "data": {"source": str(folder / "events.csv"), "time": "timestamp", "joins": [join]},
        "label": {"column": "click"},
        "features": {
            "categorical": ["item", "brand"],
            "numeric": ["price"],
            "counts": [USER, "brand"],
            "history": {"column": "item", "by": USER, "attributes": ["brand"]},
        },
        "model": {"type": "dcn", "dim": 4, "layers": [8]},
        "train": {"max_steps": 60, "batch_size": 64, "learning_rate": 0.02},
    }


def trained(settings):
    pipeline = Pipeline(settings | {"mlflow": {"gate": False}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        return pipeline, pipeline.run()


def test_no_later_row_or_change_alters_a_training_rows_features(spark, tmp_path):
    counts = [FittedCount(by=("brand",), period=DAY, windows=(3 * DAY,), labels=(FittedLabel(column="click"),))]
    history = HistoryView(USER, "item", 5, keeps_own_item=True, attributes=("brand",))

    def features_with(*later):
        write_world(tmp_path, *later)
        context = context_of(ranker_in(tmp_path))
        rows = IngestedTables(context, ingest(context)).rows().withColumn(SPLIT, F.lit("train"))
        rows = with_history(with_counts_of(rows, "true", counts, tmp_path, time="timestamp"), history, time="timestamp")
        earlier = rows.where(F.unix_seconds("timestamp") < START + 20 * DAY).orderBy(ROW_HASH)
        return earlier.select(
            "item", F.unix_seconds("timestamp").alias("at"), "price", *counts[0].columns, *history.columns
        )

    features = features_with().toPandas()

    for seed in (1, 2):
        later = random_world(seed, first_day=20, days=seed * 2)
        pd.testing.assert_frame_equal(features_with(later).toPandas(), features)
    asked = features.astype({"item": int}).sort_values("at")
    expected = pd.merge_asof(
        asked[["item", "at"]],
        ITEMS.sort_values("since"),
        left_on="at",
        right_on="since",
        by="item",
        allow_exact_matches=False,
    )
    np.testing.assert_allclose(asked.price, expected.price)


@pytest.fixture(scope="module")
def ranker(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    write_world(folder)
    pipeline, result = trained(ranker_in(folder))
    return SimpleNamespace(folder=folder, pipeline=pipeline, result=result)


@pytest.mark.slow
def test_timed_rows_are_split_by_time_and_a_binary_label_with_counts_is_refitted(ranker):
    context = context_of(ranker_in(ranker.folder))

    training_end, _ = context.last_manifest(PrepareManifest).split.cutoffs
    version = context.tracking.client.get_model_version("clicks", "1")

    assert (EVENTS.timestamp <= training_end / 1e6).mean() == pytest.approx(0.8, abs=0.01)
    assert version.tags["refit"] == "true"


@pytest.mark.slow
def test_no_later_row_or_change_alters_a_rankers_scores_and_no_row_counts_its_own_label(ranker):
    generator = np.random.default_rng(5)
    new_users = pd.DataFrame({USER: np.arange(100, 400), "item": 1, "click": generator.integers(2, size=300)})
    new_users["timestamp"] = START + 21 * DAY + np.arange(300)
    asked = pd.concat([EVENTS[:150], new_users[:1]]).drop(columns="click")
    before = ranker.pipeline.score(asked).score.to_numpy()

    write_world(ranker.folder, (new_users, ITEMS[:0]), random_world(3, first_day=22, days=2))
    ranker.pipeline.ingest()
    after = ranker.pipeline.score(pd.concat([asked, new_users.drop(columns="click")])).score.to_numpy()

    np.testing.assert_allclose(after[: len(asked)], before, atol=1e-6)
    assert roc_auc_score(EVENTS.click[:150], before[:150]) > 0.65
    assert roc_auc_score(new_users.click, after[len(asked) :]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_a_row_with_no_time_is_scored_as_a_row_after_all_the_events(ranker):
    pairs = EVENTS[[USER, "item"]][:20]
    times = pd.array([START + 99 * DAY] * 9 + [None] * 10 + [START], "Int64")

    with_times = ranker.pipeline.score(pairs.assign(timestamp=times)).score

    np.testing.assert_allclose(with_times[:19], ranker.pipeline.score(pairs).score[:19], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["two stages", "a trend"])
def test_no_later_row_or_change_alters_the_scores_of_a_model_that_makes_lists(spark, tmp_path, kind):
    def write_picks(*seconds):
        picks = [EVENTS[[USER, "item"]].sample(90, random_state=at % 97).assign(made=at) for at in seconds]
        pd.concat(picks).drop_duplicates().to_csv(tmp_path / "picks.csv", index=False)

    write_world(tmp_path)
    write_picks(START)
    settings = ranker_in(tmp_path) | {"label": {}, "train": QUICK | {"refit": False}, "evaluate": {"als": False}}
    settings["data"]["repeats"] = True
    settings["features"] = {"categorical": [USER, "item"], "numeric": ["price"]}
    if kind == "a trend":
        settings["model"] = {"type": "two_tower", "query": [USER], "candidate": ["item", "price"], "recency": "2d"}
    else:
        sources = ["repeats", {"source": str(tmp_path / "picks.csv"), "time": "made"}]
        settings["candidates"] = {"query": USER, "item": "item", "horizon": "3d", "cutoffs": 1, "from": sources}
    pipeline, _ = trained(settings)
    asked = EVENTS[EVENTS.timestamp > START + 15 * DAY].drop(columns="click")
    before = pipeline.score(asked).score

    write_world(tmp_path, random_world(4, first_day=20, days=3))
    write_picks(START, START + 21 * DAY)
    pipeline.ingest()

    np.testing.assert_allclose(pipeline.score(asked).score, before, atol=1e-6)
    listed = pipeline.recommend(top=2, queries=EVENTS[[USER]][:3])
    np.testing.assert_allclose(pipeline.score(listed[[USER, "item"]]).score, listed.score, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "method", "refit"),
    [
        ({}, "random", False),
        ({"data.time": "at"}, "time", True),
        ({"data.window": "7d"}, "time", True),
        ({"split.validation": "1d"}, "time", True),
        ({"data.time": "at", "train.refit": False}, "time", False),
        ({"data.time": "at", "split.method": "random"}, "random", False),
    ],
)
def test_the_split_and_the_refit_follow_from_the_time(changes, method, refit):
    settings = {"name": "x", "label": {"column": "y"}, "features": {"categorical": ["a"]}, "model": {"type": "dcn"}}

    config = parse_config(settings, changes)

    assert (config.split.method, config.train.refit) == (method, refit)


@pytest.mark.parametrize(("times", "method"), [(EVENTS.timestamp, "time"), (START, "random"), ("soon", "random")])
def test_a_timestamp_that_the_config_does_not_name_decides_the_split(spark, tmp_path, times, method):
    EVENTS.assign(timestamp=times).rename(columns=str.title).to_csv(tmp_path / "events.csv", index=False)
    settings = ranker_in(tmp_path) | {"data": {"source": str(tmp_path / "events.csv")}}
    settings["features"] = {"categorical": ["item"]}

    Pipeline(settings).ingest()

    assert context_of(settings).config.split.method == method


def test_a_join_must_say_how_its_table_changes(tmp_path):
    with pytest.raises(RecSparkError, match=r"users\.csv.*`time: COLUMN`.*`static: true`"):
        parse_config(ranker_in(tmp_path), {"data.joins": [{"source": "users.csv", "key": USER}]})


def test_a_join_must_also_say_so_if_the_config_does_not_name_the_timestamp(spark, tmp_path):
    EVENTS.to_csv(tmp_path / "events.csv", index=False)
    EVENTS[[USER]].drop_duplicates().to_csv(tmp_path / "users.csv", index=False)
    join = {"source": str(tmp_path / "users.csv"), "key": USER}
    settings = ranker_in(tmp_path) | {"data": {"source": str(tmp_path / "events.csv"), "joins": [join]}}
    settings["features"] = {"categorical": ["item"]}

    with pytest.raises(RecSparkError, match=r"users\.csv.*`static: true`.*`data\.time: timestamp`"):
        Pipeline(settings).ingest()
    Pipeline(parse_config(settings, {"data.joins": [join | {"static": True}]})).ingest()


def test_a_wrong_clock_changes_no_half_life(spark, tmp_path_factory):
    # Each item is in fashion for one day.
    seconds = START + np.arange(0, 20 * DAY, 900)
    rows = pd.DataFrame({"item": (seconds - START + DAY // 2) // DAY, "second": seconds})

    def half_life(*strays):
        frame = spark.createDataFrame(
            pd.concat([rows, *(pd.DataFrame({"item": [1], "second": [at]}) for at in strays)])
        )
        events = Events(
            frame.withColumns({"at": F.timestamp_seconds("second"), "user": F.lit("a")}),
            "user",
            "item",
            "at",
            F.lit(1.0),
        )
        is_later = F.col("second").between(START + 19.8 * DAY, START + 20 * DAY)
        return choose_half_life(events, is_later, Steps(), str(tmp_path_factory.mktemp("state")))

    assert half_life(0, START + 400 * DAY) == half_life() < DAY
