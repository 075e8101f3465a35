"""A loaded model follows files, a Delta table and a Kafka topic."""

import json
import sys
import time
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.config.load import parse_config
from tests.commands import run
from tests.streams import START, event_count, first_events, kafka_broker, news_settings, rush_for, top_of

pytestmark = pytest.mark.slow


def read_delta(spark, path):
    return spark.read.format("delta").load(str(path)).toPandas()


def files_with(text, folder):
    return [str(path) for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.fixture(scope="module")
def news(spark, tmp_path_factory):
    """Its tests run in their order, and each adds events."""
    folder = tmp_path_factory.mktemp("news")
    (folder / "events").mkdir()
    first_events().to_csv(folder / "events/0.csv", index=False)
    stock = pd.DataFrame({"item": [*(f"a{each}" for each in range(20)), "fresh", "next"], "is_online": True})
    stock.to_csv(folder / "stock.csv", index=False)
    joins = [{"source": str(folder / "stock.csv"), "key": "item", "static": True}]
    settings = news_settings(folder, folder / "events", joins=joins)
    settings["serving"]["carry"] += ["joins"]
    pipeline = Pipeline(settings)
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)

    def arrive(rows, **options):
        rows.to_csv(folder / f"events/{time.time_ns()}.csv", index=False)
        pipeline.stream(once=True, **options)

    return SimpleNamespace(folder=folder, settings=settings, pipeline=pipeline, model=model, arrive=arrive, stock=stock)


def test_a_new_item_leads_the_lists_of_the_loaded_model_except_those_of_its_readers(news):
    assert "fresh" not in top_of(news.model, "stranger", 30)

    news.arrive(rush_for("fresh", hour=2))

    assert top_of(news.model) == ["fresh"]
    assert "fresh" not in top_of(news.model, "fresh_0", 30)
    assert len(mlflow.search_model_versions(filter_string="name = 'news'")) == 1


def test_repeated_late_future_and_bad_rows_do_no_harm_and_the_next_ingest_has_the_events(news, spark):
    before = event_count(news.model)
    strays = pd.DataFrame({"user": "u0", "item": ["a19", "a18", "a17"], "at": [START - 5, 4 * 10**9, "soon"]})

    news.arrive(pd.concat([first_events()[:5], strays]))
    news.pipeline.stream(once=True)

    assert event_count(news.model) == before + 2
    assert top_of(news.model, "stranger") == ["fresh"]
    assert len(read_delta(spark, news.folder / "work/news/tables/stream_rejects")) == 1


def test_a_change_of_stock_reaches_the_rules(news):
    news.arrive(rush_for("next", hour=3))
    assert top_of(news.model, where="item.is_online") == ["next"]

    news.stock.assign(is_online=news.stock.item != "next").to_csv(news.folder / "stock.csv", index=False)
    news.pipeline.stream(once=True)

    assert top_of(news.model) == ["next"] != top_of(news.model, where="item.is_online")


def test_the_output_has_one_row_for_each_user_who_had_events(news, spark):
    output, conf = news.folder / "lists", news.folder / "conf.yaml"
    conf.write_text(json.dumps(news.settings))
    news.arrive(pd.DataFrame({"user": ["u1", "u2"], "item": "a0", "at": START + 11_000}), output=output, top=2)
    pd.DataFrame({"user": ["u2", "u3"], "item": "next", "at": START + 11_001}).to_csv(
        news.folder / "events/z.csv", index=False
    )

    assert main(["stream", str(conf), "--once", "--output", str(output), "--top", "2"]) == 0

    rows = read_delta(spark, output).set_index("user")
    assert sorted(rows.index) == ["u1", "u2", "u3"]
    assert list(rows["items"]["u2"]) == top_of(news.model, "u2", 2)
    assert [user for user, items in rows["items"].items() if "next" in items] == ["u1"]


def test_a_new_champion_and_a_rollback_both_go_on_with_each_event_once(news):
    before = event_count(news.model)
    pipeline = Pipeline(parse_config(news.settings, {"data.max_rejected": 0.1}))
    champion = mlflow.pyfunc.load_model(pipeline.run().model_uri)

    rush_for("a5", hour=5).to_csv(news.folder / "events/later.csv", index=False)
    pipeline.stream(once=True)
    assert (event_count(champion), top_of(champion, "stranger")) == (before + 40, ["a5"])

    pipeline.promote(1)
    rush_for("a6", hour=7).to_csv(news.folder / "events/latest.csv", index=False)
    pipeline.stream(once=True)
    assert (event_count(news.model), top_of(news.model, "stranger")) == (before + 80, ["a6"])


def test_forget_covers_the_state_its_increments_and_later_events(news):
    pipeline, live = Pipeline(parse_config(news.settings, {"data.max_rejected": 0.1})), news.folder / "work/news/live"
    before = event_count(news.model)
    assert files_with("a6_13", live)

    pipeline.forget(pd.DataFrame({"user": ["a6_13"]}))
    pd.DataFrame({"user": ["a6_13", "u4"], "item": "a7", "at": START + 26_000}).to_csv(
        news.folder / "events/y.csv", index=False
    )
    pipeline.stream(once=True)
    pipeline.clean()

    assert files_with("a6_13", live) == []
    assert event_count(news.model) == before - 1 + 1
    assert top_of(news.model, "a6_13", 5) == top_of(news.model, "stranger", 5)


def test_the_lag_and_the_rate_are_in_mlflow(news):
    runs = mlflow.search_runs(search_all_experiments=True, filter_string="attributes.run_name = 'stream'")

    assert runs["metrics.stream/lag_seconds"][0] > 10**7
    assert "metrics.stream/events_per_second" in runs


def test_a_network_follows_a_delta_table(spark, tmp_path, in_process):
    def append(rows):
        spark.createDataFrame(rows).write.format("delta").mode("append").save(str(tmp_path / "events"))

    append(first_events())
    settings = news_settings(tmp_path, tmp_path / "events") | {"train": {"max_steps": 5, "refit": False}}
    settings["model"]["type"] = "two_tower"
    pipeline = Pipeline(settings)
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)
    pipeline.stream(once=True)

    for hour, item in enumerate(["fresh", "next"], 2):
        append(rush_for(item, hour=hour))
        pipeline.stream(once=True)
        assert top_of(model, "stranger") == [item]
    spark.sql(f"OPTIMIZE delta.`{tmp_path / 'events'}`")
    pipeline.stream(once=True)

    assert event_count(model) == 480
    assert "next" not in top_of(model, "next_0", 30)
    refreshed = mlflow.pyfunc.load_model(pipeline.refresh())
    assert top_of(refreshed, "u1", 8) == top_of(model, "u1", 8)


def test_a_model_follows_a_real_kafka_topic(tmp_path):
    with kafka_broker(tmp_path) as address:
        printed = run(sys.executable, "-m", "tests.streams", tmp_path, address, cwd=tmp_path)

    seen = json.loads(next(line for line in printed.splitlines() if line.startswith('{"top"')))
    assert seen == {"top": ["fresh"], "events": 440, "raw": 439, "stream_rejects": 2}
    assert files_with("fresh_7", tmp_path / "work/news/topic") == []


def test_a_config_that_is_not_live_is_refused(spark, tmp_path):
    settings = news_settings(tmp_path, tmp_path / "events")

    with pytest.raises(RecSparkError, match=r"serving\.live: true"):
        Pipeline(parse_config(settings, {"serving.live": False})).stream(once=True)
