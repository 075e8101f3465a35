"""A retriever that is trained on the past and measured on the next days: its trend, its refit and its report."""

import json
import re
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.synthetic.events import generate_events
from tests.ranks import launch_here

NEW_ITEM, LATER_ITEM = 1000, 2000


def events_config(folder, **sections):
    return {
        "name": "events",
        "workspace": str(folder / "work"),
        "data": {"source": str(folder / "events"), "time": "timestamp"},
        "split": {"method": "time", "validation": "2d", "test": "2d"},
        "features": {"categorical": ["userId", "itemId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["itemId"], "dim": 16},
        "evaluate": {"als": False},
        **sections,
    }


def write_events(folder, name, events):
    (folder / "events").mkdir(exist_ok=True)
    events.to_parquet(folder / "events" / f"{name}.parquet")


def burst(item, users, timestamp):
    return pd.DataFrame({"userId": users, "itemId": item, "timestamp": timestamp, "device": "tv"})


@pytest.fixture(scope="module")
def tastes(spark, tmp_path_factory):
    """In the last hour, every second user of genre 0 takes an item that no earlier row has."""
    folder = tmp_path_factory.mktemp("tastes")
    events = generate_events(20_000, users=600, items=300)
    events["device"] = np.where(events.userId % 3 == 0, "tv", "phone")
    events = pd.concat([events, burst(NEW_ITEM, range(0, 600, 8), events.timestamp.max())])
    write_events(folder, "first", events)
    titles = pd.DataFrame({"itemId": range(300), "title": [f"<b>Film {item}</b>" for item in range(300)]})
    titles.to_csv(folder / "items.csv", index=False)
    config = events_config(folder, train={"refit": True, "epochs": 8}, evaluate={"als": False, "by": "device"})
    config["data"]["joins"] = [{"source": str(folder / "items.csv"), "key": "itemId", "static": True}]
    pipeline = Pipeline(config, verbose=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = pipeline.run()
    return SimpleNamespace(
        folder=folder,
        events=events,
        pipeline=pipeline,
        result=result,
        model=mlflow.pyfunc.load_model(result.model_uri),
        evaluated=json.loads((folder / "work/events/evaluate.json").read_text()),
    )


@pytest.mark.slow
def test_where_users_have_tastes_the_model_is_clearly_ahead_of_the_trending_list(tastes):
    metrics = tastes.result.metrics

    assert metrics["ndcg_at_10"] > 1.2 * metrics["trending_ndcg_at_10"] > 2 * metrics["baseline_ndcg_at_10"]
    assert tastes.evaluated["differences"]["trending"]["ndcg_at_10"][0] > 0


@pytest.mark.slow
def test_where_users_have_no_tastes_the_model_is_not_behind_the_trending_list(spark, in_process, tmp_path):
    write_events(tmp_path, "first", generate_events(20_000, users=600, items=300, taste=0))

    metrics = Pipeline(events_config(tmp_path, train={"epochs": 5, "refit": False})).run().metrics

    assert metrics["ndcg_at_10"] > 0.995 * metrics["trending_ndcg_at_10"] > 1.5 * metrics["baseline_ndcg_at_10"]


@pytest.mark.slow
def test_the_trending_baseline_equals_one_written_in_pandas_and_renewed_each_day(tastes):
    half_life = json.loads((tastes.folder / "work/events/prepare.json").read_text())["trend"]["half_life"]
    is_test = tastes.events.timestamp > tastes.events.timestamp.max() - 2 * 86_400
    test, discounts = tastes.events[is_test], 1 / np.log2(np.arange(2, 12))

    ndcgs = []
    for _, day in test.groupby((test.timestamp - test.timestamp.min()) // 86_400):
        past = tastes.events[tastes.events.timestamp < day.timestamp.min()]
        counts, seen = past.itemId.value_counts(), past.groupby("userId").itemId.agg(set)
        decayed = (0.5 ** ((past.timestamp.max() - past.timestamp) / half_life)).groupby(past.itemId).sum()
        trending = (decayed + 0.5 * len(counts) * counts / len(past)).sort_values(ascending=False).index
        for user, items in day.groupby("userId").itemId.agg(set).items():
            if wanted := items - seen[user]:
                top = [item for item in trending if item not in seen[user]][:10]
                ndcgs.append(np.isin(top, list(wanted)) @ discounts / discounts[: len(wanted)].sum())

    assert tastes.result.metrics["trending_ndcg_at_10"] == pytest.approx(np.mean(ndcgs))
    low, high = tastes.result.intervals["trending_ndcg_at_10"]
    assert (high - low) / 2 == pytest.approx(1.96 * np.std(ndcgs) / len(ndcgs) ** 0.5, rel=0.4)


@pytest.mark.slow
def test_recommend_the_registered_model_and_score_agree_and_know_the_newest_item(tastes):
    users = pd.DataFrame({"userId": [4, 5, 99_999]})
    seen = [tastes.events[tastes.events.userId == user].itemId.tolist() for user in users.userId]

    lists = tastes.pipeline.recommend(top=5, queries=users).sort_values(["userId", "rank"])

    served = tastes.model.predict({"userId": users.userId.tolist(), "seen": seen}, params={"top": 5})
    assert lists.groupby("userId").itemId.agg(list).tolist() == served
    known = lists[lists.userId != 99_999][["userId", "itemId"]]
    assert tastes.model.predict(known) == pytest.approx(lists.score[known.index].tolist(), abs=1e-4)
    assert tastes.pipeline.score(known).score.tolist() == pytest.approx(lists.score[known.index].tolist(), abs=1e-4)
    # The refit has learned that the new item is for users of genre 0, as 4 is and 5 is not.
    assert (NEW_ITEM in served[0], served[2][0]) == (True, NEW_ITEM)
    assert np.subtract(*tastes.model.predict({"userId": [4, 5], "itemId": [NEW_ITEM] * 2})) > 0.3
    unknown_scores = lists[lists.userId == 99_999].score
    assert abs(unknown_scores.mean() - lists.score[known.index].mean()) < 2


@pytest.mark.slow
def test_the_results_have_several_cutoffs_and_slices_that_hold_every_user(tastes):
    slices = {(data.by, data.value): data for data in tastes.result.slices}
    metrics = tastes.result.metrics

    assert metrics["recall_at_10"] < metrics["recall_at_20"] < metrics["recall_at_50"]
    assert metrics["novelty"] > metrics["baseline_novelty"]
    assert metrics["coverage"] > metrics["baseline_coverage"]
    assert {value for by, value in slices if by == "itemId"} == {"head", "tail", "new"}
    known = slices["userId", "known"]
    assert known.methods["model"]["ndcg_at_10"] == pytest.approx(metrics["ndcg_at_10"])
    assert slices["device", "tv"].count + slices["device", "phone"].count >= known.count > slices["device", "tv"].count


@pytest.mark.slow
def test_the_report_shows_ten_users_with_the_items_names_as_text(tastes):
    report = (tastes.folder / "work/events/report.html").read_text()

    examples = re.search('<table class="examples">.*?</table>', report, re.DOTALL)[0]
    assert examples.count("<tr>") == 11
    assert examples.count("&lt;b&gt;Film") >= 95
    assert all(text in report for text in ("the model is better", "device: tv", "before its refit", "half-life"))


@pytest.mark.slow
def test_recommend_brings_the_trend_up_to_newly_ingested_rows_with_no_training(tastes):
    write_events(tastes.folder, "second", burst(LATER_ITEM, range(300, 600), tastes.events.timestamp.max() + 86_400))
    tastes.pipeline.ingest()

    lists = tastes.pipeline.recommend(top=1, queries=pd.DataFrame({"userId": [7, 99_999]}))

    assert lists.itemId.tolist() == [LATER_ITEM] * 2
    assert LATER_ITEM not in tastes.model.predict({"userId": [7], "seen": [[]]}, params={"top": 50})[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.recency": "soon"}, "'soon' is not a duration"),
        ({"model.recency": "0d"}, "Write `none` for no trend"),
        ({"model.recency": "2d", "label.column": "rating"}, "implicit feedback with no label"),
        ({"model.recency": "2d", "data.time": None, "split": {}}, "needs data.time"),
    ],
)
def test_a_half_life_that_cannot_work_is_refused(tmp_path, overrides, message):
    with pytest.raises(RecSparkError, match=message):
        parse_config(events_config(tmp_path), overrides)


@pytest.mark.slow
def test_repeats_are_targets_and_recommended_only_with_the_key_and_the_message_names_it(
    spark, in_process, tmp_path, capsys
):
    """Each user plays only their own two items, over and over."""
    plays = pd.DataFrame({"userId": np.tile(np.arange(40), 30), "timestamp": 1_700_000_000 + 1440 * np.arange(1200)})
    write_events(tmp_path, "first", plays.assign(itemId=2 * plays.userId + plays.index // 40 % 2))
    settings = events_config(tmp_path, train={"epochs": 10, "refit": False})

    without = Pipeline(settings).run()
    message = " ".join(capsys.readouterr().err.split())
    pipeline = Pipeline(parse_config(settings, {"data.repeats": True, "mlflow.gate": False}))
    result = pipeline.run()

    assert (without.metrics, without.promoted) == ({}, True)
    assert "No test row is a target" in message
    assert "set `data.repeats: true`" in message
    assert result.metrics["buy_it_again_recall_at_10"] == 1
    assert result.metrics["recall_at_10"] > 0.95
    assert set(pipeline.recommend(top=2, queries=pd.DataFrame({"userId": [3]})).itemId) == {6, 7}


@pytest.mark.slow
def test_two_ranks_validate_on_the_lists_that_evaluate_measures(spark, tmp_path):
    """The model has a history, sampled negatives and weights, and its half-life is given."""
    write_events(
        tmp_path, "first", generate_events(8000, users=150, items=200).assign(plays=lambda rows: 1 + rows.index % 3)
    )
    overrides = {
        "split.test": "0d",
        "label.weight": "plays",
        "features.history": {"column": "itemId", "by": "userId", "length": 10},
        "model.query": ["userId", "history"],
        "model.negatives": 32,
        "model.recency": "1d",
        "serving.every": "2d",
        "train": {"processes": 2, "epochs": 4, "refit": False},
        "evaluate.top": [100, 10],
    }

    result = Pipeline(parse_config(events_config(tmp_path), overrides)).run()

    validated = json.loads((tmp_path / "work/events/train.json").read_text())["fits"]["model"]["outcome"]["metrics"]
    for name in ("ndcg_at_100", "ndcg_at_10", "recall_at_10"):
        assert validated[name] == pytest.approx(result.metrics[name], abs=1e-4)
    assert result.metrics["ndcg_at_10"] > 1.1 * result.metrics["trending_ndcg_at_10"]
