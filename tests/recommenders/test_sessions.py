"""New sessions, events of one instant, and logs with no time."""

import json

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.datasets.splitting import split_rows
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.members.replay import WANTED
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, with_history
from rec_spark.past.profiles import user_profiles
from rec_spark.recommenders.evaluation.targets import (
    earlier_events,
    users_with_targets,
    with_first_events_given,
)
from rec_spark.stages.ingest import ingest
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, TrainManifest
from tests.configs import context_of, sequence_config, sequences_of

SEQUENCE = HistoryView("user", "item", 50, keeps_own_item=True, is_sequence=True)
AVERAGE = HistoryView("user", "item", 50, keeps_own_item=True)
TOWERS = {"type": "two_tower", "query": ["user", "history"], "candidate": ["item"]}


def events_of(spark, rows):
    """Each row is `user item second split`, and rows of one second follow each other."""
    rows = [(*row.split(), number) for number, row in enumerate(rows)]
    frame = spark.createDataFrame(rows, ["user", "item", "second", SPLIT, ROW_HASH])
    return Events(
        frame.withColumn("at", F.timestamp_seconds(F.col("second").cast("int"))), "user", "item", "at", F.lit(1.0)
    )


@pytest.mark.parametrize(("history", "of_tied"), [(SEQUENCE, ("ab", "c")), (AVERAGE, ("a", "bc"))])
def test_a_user_with_no_earlier_event_is_asked_for_the_last_new_item_given_the_others(
    spark, tmp_path, history, of_tied
):
    rows = ["known a 1 train", "known b 2 validation", "known c 3 test", "known d 4 test"]
    rows += ["new a 1 test", "new b 2 test", "new c 3 test", "new a 4 test"]
    rows += ["scattered a 1 test", "scattered b 2 train", "scattered c 3 test", "scattered d 4 train"]
    rows += ["tied a 1 test", "tied b 2 test", "tied c 2 test", "single a 1 test"]
    settings = sequence_config(tmp_path)
    if not history.is_sequence:
        settings |= {"model": TOWERS, "features": settings["features"] | {"categorical": ["user", "item"]}}

    events = with_first_events_given(events_of(spark, rows), "test", parse_config(settings))

    users = users_with_targets(events, "test", ["user"], history=history, static=[], repeats=False).collect()
    assert {row.user: ("".join(row.history), "".join(sorted(row[WANTED]))) for row in users} == {
        "known": ("ab", "cd"),
        "new": ("ab", "c"),
        "scattered": ("ab", "c"),
        "tied": of_tied,
        "single": ("", "a"),
    }
    assert earlier_events(events, "test").frame.count() == 4


def test_a_held_out_row_sees_earlier_held_out_rows_only_if_its_user_has_no_training_row(spark):
    rows = ["known a 1 train", "known b 2 test", "known c 3 test"]
    rows += ["new a 1 validation", "new b 2 test", "new c 2 test", "new d 3 test"]

    histories = with_history(events_of(spark, rows).frame, AVERAGE, time="at").orderBy(ROW_HASH).collect()

    assert ["".join(row.history) for row in histories] == ["", "a", "a", "", "a", "a", "abc"]


@pytest.mark.slow
def test_sessions_that_a_split_by_time_holds_out_whole_are_validated_and_tested_with_their_histories(
    in_process, tmp_path
):
    starts = np.random.default_rng(0).integers(20, size=300)
    session, step = np.divmod(np.arange(1200), 4)
    rows = pd.DataFrame(
        {"user": session, "item": (starts[session] + 7 * step) % 20, "timestamp": 10**9 + np.arange(1200)}
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    pipeline = Pipeline(sequence_config(tmp_path))

    pipeline.ingest(), pipeline.prepare(), pipeline.train()
    metrics = pipeline.evaluate()

    assert Context(pipeline.config).result_of(TrainManifest).best.outcome.metrics["ndcg_at_10"] > 0.95
    assert metrics["ndcg_at_10"] > 0.95
    assert metrics["after_last_item_ndcg_at_10"] == 1


def baskets(users):
    """Each user has two baskets of six items, drawn uniformly from 40, and listed by their ids."""
    items = np.random.default_rng(0).permuted(np.tile(np.arange(40), (users, 1)), axis=1)[:, :12]
    items = np.sort(items.reshape(-1, 6)).ravel()
    return pd.DataFrame(
        {"user": np.arange(users * 12) // 12, "item": items, "timestamp": 10**9 + np.arange(users * 12) // 6 % 2}
    )


@pytest.mark.slow
def test_a_sequence_models_ndcg_on_random_baskets_sorted_by_id_is_chance(in_process, tmp_path):
    baskets(400).to_csv(tmp_path / "rows.csv", index=False)
    pipeline = Pipeline(sequence_config(tmp_path, split={"method": "last_n"}))

    pipeline.ingest(), pipeline.prepare(), pipeline.train()
    metrics = pipeline.evaluate()

    # The target is any of the 29 unseen items, and the margin is three standard errors.
    chance = np.sum(1 / np.log2(np.arange(2, 12))) / 29
    for name in ("ndcg_at_10", "after_last_item_ndcg_at_10", "baseline_ndcg_at_10"):
        assert metrics[name] == pytest.approx(chance, abs=0.037)


def test_baskets_give_the_same_sequences_and_splits_in_any_order_of_the_file(spark, tmp_path):
    rows, found = baskets(10), []
    for name, ordered in {"up": rows, "down": rows[::-1], "shuffled": rows.sample(frac=1, random_state=0)}.items():
        ordered.to_csv(tmp_path / "rows.csv", index=False)
        found.append(sequences_of(sequence_config(tmp_path, name=name, split={"method": "last_n"})))

    assert found[0] == found[1] == found[2]
    assert found[0]["0"][0] != list(map(str, rows.item[:12]))


def test_a_named_column_orders_a_baskets_items_for_the_split_and_for_any_history(spark, tmp_path):
    rows = pd.DataFrame({"user": 1, "item": list("cadbe"), "timestamp": 10**9, "line": [30, -1, 30, 2, 10**11]})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    features = {"categorical": ["user", "item"], "history": {"column": "item", "by": "user"}}
    split = {"method": "last_n", "validation": 0}
    context = context_of(
        sequence_config(tmp_path, data={"order": "line"}, split=split, model=TOWERS, features=features)
    )

    frame = split_rows(context, context.config, ingest(context)).frame

    seen = {
        row.item: (row[SPLIT], "".join(row.history)) for row in with_history(frame, AVERAGE, time="timestamp").collect()
    }
    assert seen.pop("e") in [("test", "abcd"), ("test", "abdc")]
    assert seen == {"a": ("train", ""), "b": ("train", "a"), "c": ("train", "ab"), "d": ("train", "ab")}


def test_a_workspace_and_a_model_of_format_2_keep_the_order_of_the_file(spark, tmp_path):
    rows = baskets(3)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    context = context_of(sequence_config(tmp_path, split={"method": "last_n"}))
    ingest(context)
    path = tmp_path / "work/next/ingest.json"
    stored = json.loads(path.read_text()) | {"format": 2}
    del stored["row_key"]["ties_in_source_order"]
    path.write_text(json.dumps(stored))

    context = context_of(sequence_config(tmp_path, split={"method": "last_n"}))
    frame = split_rows(context, context.config, ingest(context, force=True)).frame

    assert context.result_of(IngestManifest).row_key.ties_in_source_order
    in_file = {str(user): list(map(str, items)) for user, items in rows.groupby("user").item}
    tested = frame.where(F.col(SPLIT) == "test").collect()
    assert {row.user: row.item for row in tested} == {user: items[-1] for user, items in in_file.items()}
    view = HistoryView("user", "item", 50, keeps_own_item=True, is_sequence=True, ties_in_source_order=True)
    profiles = user_profiles(Events.of(frame, context.config, "user", "item"), [], history=view).collect()
    assert {row.user: row.history for row in profiles} == in_file


def test_a_log_with_no_time_keeps_the_order_of_its_files_also_when_one_is_added(spark, tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/1.csv").write_text("user,item\n1,z\n2,b\n1,a\n")
    (tmp_path / "test.csv").write_text("user,item\n1,c\n1,b\n")
    data = {"source": str(tmp_path / "log"), "test": str(tmp_path / "test.csv")}
    settings = sequence_config(tmp_path, data=data, split={"method": "last_n"})
    ingest(context_of(settings))
    (tmp_path / "log/2.csv").write_text("user,item\n1,m\n2,a\n")

    assert sequences_of(settings) == {"1": (list("zamcb"), "ttvTT"), "2": (list("ba"), "tv")}


def test_a_time_under_another_name_is_not_passed_over_for_the_order_of_the_file(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("user,item,seen_on\n1,b,2024-03-02\n1,a,2024-03-01\n")
    settings = sequence_config(tmp_path, split={"method": "last_n"})

    with pytest.raises(RecSparkError, match=r"Set `data\.time: seen_on`"):
        ingest(context_of(settings))

    settings["data"]["time"] = "seen_on"
    assert sequences_of(settings) == {"1": (["a", "b"], "tT")}


def test_a_table_with_no_time_needs_a_column_that_orders_it(spark, tmp_path):
    rows = spark.createDataFrame([("1", "b", 2), ("1", "a", 1), ("1", "c", 3)], "user string, item string, step int")
    rows.write.format("delta").save(str(tmp_path / "table"))
    settings = sequence_config(tmp_path, data={"source": str(tmp_path / "table")}, split={"method": "last_n"})

    with pytest.raises(RecSparkError, match=r"numbers the events in data\.order"):
        ingest(context_of(settings))

    settings["data"]["order"] = "step"
    assert sequences_of(settings) == {"1": (list("abc"), "tvT")}
