"""Two stages: what the sources propose at a cut-off, the ranker's lists, and the registered pair."""

from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.features import Text
from rec_spark.config.load import parse_config
from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted import IdFeature
from rec_spark.features.fitted_candidates import FittedCandidates, FittedSource
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.lake.joins import SideTable
from rec_spark.lake.splits import ROW_HASH
from rec_spark.members.member import read_item_table, stored_positions
from rec_spark.past.events import Events
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.two_stage.candidate_generation import Stages
from rec_spark.serving.runtime import Runtime
from rec_spark.state.segments import Segment
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest
from tests.ranks import launch_here
from tests.shop import assert_same_lists, filtered_by_hand, lists_of, post_to_server, write_shop

DAY = 86_400
USERS = ["3", "40", "79", "nobody"]
INGESTED = IngestManifest(settings="", inputs="", reading="", rows=0, sources={}, id_forms={})


def candidates_from(tops, *, repeats=True, **fields):
    """Each source is named by its kind."""
    sources = tuple(FittedSource(name=kind, kind=kind, top=top) for kind, top in tops.items())
    return FittedCandidates(
        query="user", item="item", item_type="string", horizon=10, repeats=repeats, sources=sources, **fields
    )


def proposed_at(spark, events, own, cutoff, folder):
    frame = spark.createDataFrame(events, "user string, item string, second long, price double")
    frame = frame.withColumns({"time": F.timestamp_seconds("second"), ROW_HASH: F.xxhash64("user", "item", "second")})
    own = spark.createDataFrame(own, "user string, item string, second long, score double").withColumn(
        "time", F.timestamp_seconds("second")
    )
    candidates = candidates_from({"repeats": 2, "trending": 1, "neighbours": 3, "table": 2}, item_columns=("price",))
    count = FittedCount(by=("user", "item"), period=1, windows=(5,))
    own_tables = {"table": SideTable("own", own, ["user", "item"], time="time")}
    past = PointInTime(Events(frame, "user", "item", "time", F.lit(1.0)), INGESTED, candidate_tables=own_tables)
    known = Stages(candidates, (), [count]).generator(past.at(cutoff * 10**6), str(folder), with_seen=False)
    queries = spark.createDataFrame([("ann",), ("new",)], "user string")
    return (
        known.proposed(queries, ["price", *count.columns], Runtime())
        .toPandas()
        .set_index(["user", "item"])
        .sort_index()
    )


@pytest.mark.core
def test_a_cut_offs_candidates_and_features_are_right_and_no_later_event_changes_them(spark, tmp_path):
    earlier = [("ann", "tea", 40, 1.0), ("ann", "tea", 100, 2.0), ("ann", "jam", 70, 3.0), ("ann", "oil", 10, 4.0)]
    earlier += [("bob", "tea", 20, 1.0), ("bob", "cup", 30, 5.0), ("cy", "fad", 99, 6.0), ("di", "fad", 100, 6.0)]
    own = [("ann", "old", 10, 9.0), ("ann", "pot", 90, 0.3), ("ann", "mug", 90, 0.7), ("ann", "late", 101, 9.0)]
    later = [
        ("ann", "cup", 101, 7.0),
        ("ann", "tea", 102, 8.0),
        ("new", "jam", 103, 9.0),
        *[("bob", "hit", 101, 1.0)] * 9,
    ]

    rows = proposed_at(spark, earlier + later, own, 100, tmp_path / "a")
    changed = proposed_at(spark, [*earlier, *[("ann", "oil", 150, 0.0)] * 5], own[:-1], 100, tmp_path / "b")

    pd.testing.assert_frame_equal(rows, changed)
    ann = rows.loc["ann"]
    assert ann.repeats_score.dropna().to_dict() == {"tea": 1 + 0.5**2, "jam": 0.5}
    assert ann.table_rank.dropna().to_dict() == {"mug": 1, "pot": 2}
    assert rows.trending_rank.dropna().to_dict() == {("ann", "fad"): 1, ("new", "fad"): 1}
    # Ann alone has oil and jam, and is one of two with tea. Her two best items are the seeds.
    assert ann.neighbours_score["oil"] == pytest.approx(np.log1p(1.25) / (2**0.5 + 10) + np.log1p(0.5) / (1 + 10))
    assert ann.loc["tea", ["price", "user_x_item_events", "user_x_item_events_5s"]].tolist() == [2, 2, 1]


def test_a_querys_own_items_count_by_their_kinds(spark, tmp_path):
    events = [("ann", "tea", "view"), ("ann", "tea", "view"), ("ann", "jam", "buy")]
    frame = spark.createDataFrame(events, "user string, item string, kind string")
    frame = frame.withColumns({"time": F.timestamp_seconds(F.lit(100)), ROW_HASH: F.xxhash64("item")})
    kinds = EventKinds(column="kind", target="buy", weights={"buy": 1.0, "view": 0.25})
    candidates = candidates_from({"repeats": 5}, kinds=kinds)
    past = PointInTime(Events(frame, "user", "item", "time", F.lit(1.0), F.col("kind"), "buy"), INGESTED)
    queries = spark.createDataFrame(
        [("ann", ["oil"], ["view"])], f"user string, {NEW_EVENTS} array<string>, {EVENT_KINDS} array<string>"
    )

    known = Stages(candidates, ()).generator(past, str(tmp_path), with_seen=False)

    rows = known.proposed(queries, [], Runtime()).toPandas()
    assert dict(zip(rows.item, rows.repeats_score, strict=True)) == {"jam": 1, "tea": 0.5, "oil": 0.25}


@pytest.mark.slow
def test_the_fitted_sources_propose_what_the_same_members_would_list(spark, tmp_path):
    rng = np.random.default_rng(0)
    had = rng.random((30, 12)) < 0.3
    words = [f"w{item % 4} v{item % 3} u{item % 5}" for item in range(12)]
    # All the events are of one instant, so none has decayed.
    events = [(f"u{user}", f"i{item}", words[item], 100) for user, item in np.argwhere(had).tolist()]
    frame = spark.createDataFrame(
        [*events, ("u0", "late", "w1", 101)], "user string, item string, title string, s long"
    )
    frame = frame.withColumns({"time": F.timestamp_seconds("s"), ROW_HASH: F.xxhash64("user", "item")})
    candidates = candidates_from({"ease": 3, "als": 3, "content": 3}, repeats=False, content_columns=("title",))
    past = PointInTime(Events(frame, "user", "item", "time", F.lit(1.0)), INGESTED).at(100 * 10**6)
    stages = Stages(candidates, (), id_features=[IdFeature.declared_by(Text(column="title"))])
    queries = spark.createDataFrame([(f"u{user}",) for user in (0, 1, 2, 99)], "user string")

    rows = stages.generator(past, str(tmp_path), with_seen=True).proposed(queries, [], Runtime()).toPandas()

    inverse = np.linalg.inv(had.T @ had.astype(float) + 400 * np.eye(12))
    near = cosine_similarity(TfidfVectorizer().fit_transform(words)) - np.eye(12)
    factors = read_item_table(str(tmp_path / "proposals/lists-als"))
    vectors = factors.vectors[stored_positions(factors, pa.array([f"i{item}" for item in range(12)]))]
    for user, own in enumerate(had[:3]):
        left = vectors.T @ (vectors * (1 + 3 * own)[:, None]) + 0.3 * own.sum() * np.eye(64)
        expected = {
            "ease": own @ (np.eye(12) - inverse / np.diag(inverse)),
            "als": vectors @ np.linalg.solve(left, 4 * own @ vectors),
            "content": own @ near**2,
        }
        for name, scores in expected.items():
            listed = rows[rows.user == f"u{user}"].dropna(subset=f"{name}_rank").sort_values(f"{name}_rank")
            found = scores[listed.item.str[1:].astype(int)]
            np.testing.assert_allclose(found, np.sort(scores[~own])[::-1][:3], atol=1e-5)
    assert "u99" not in set(rows.user)
    assert not Segment(str(tmp_path / "proposals/state")).user_parts


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.repeats": False}, "needs `data.repeats: true`"),
        ({"split.method": "random"}, "needs `split.method: time`"),
        ({"label.column": "click"}, "leave out `label`"),
        ({"candidates.from": ["neighbors"]}, "Did you mean 'neighbours'"),
        ({"candidates.from": ["picks.csv"]}, "`time: COLUMN`.*`static: true`"),
        ({"candidates.from": ["trending", "trending"]}, "its own `name`"),
        ({"candidates.from": [{"type": "two_tower", "model": {"dims": 8}}]}, "two_tower.model: there is no key 'dims'"),
        ({"candidates.from": [{"type": "trending", "train": {"epochs": 1}}]}, "is no network"),
    ],
)
def test_candidates_that_make_no_sense_are_refused(changes, message):
    candidates = {"query": "user", "item": "item", "horizon": "7d", "from": ["repeats", "sasrec"]}
    settings = {
        "name": "x",
        "data": {"repeats": True},
        "candidates": candidates,
        "features": {"counts": ["item"]},
        "model": {"type": "dcn"},
    }
    assert parse_config(parse_config(settings).model_dump()).candidates.sources[1].type == "sasrec"
    with pytest.raises(RecSparkError, match=message):
        parse_config(settings, changes)


@pytest.fixture(scope="module")
def two_stages(spark, tmp_path_factory):
    """The first run is stopped when its second retriever would start, and the second run completes it."""
    folder = tmp_path_factory.mktemp("stages")
    shop, settings = write_shop(folder, rows=9000, users=160, items=160)
    pd.DataFrame({"userId": [3, 3], "itemId": [150, 151], "score": [1, 2]}).to_csv(folder / "picks.csv", index=False)
    retriever = {"type": "two_tower", "top": 10, "model": {"dim": 16}, "train": {"epochs": 4}}
    counted = [{"type": name, "top": 10} for name in ("repeats", "trending", "neighbours")]
    settings["data"]["repeats"] = True
    settings |= {
        "candidates": {
            "query": "userId",
            "item": "itemId",
            "horizon": "14d",
            "cutoffs": 1,
            "from": [*counted, retriever, {"source": str(folder / "picks.csv"), "static": True}],
        },
        "features": {
            "categorical": ["brand"],
            "numeric": ["price"],
            "counts": [["userId", "itemId"], ["userId", "brand"]],
        },
        "model": {"type": "dcn"},
        "train": {"epochs": 8, "refit": True, "batch_size": 256},
        "evaluate": {"als": False, "top": 10},
        "mlflow": {"gate": {}},
    }
    launched = []

    def launch(run, *arguments, **options):
        launched.append(run)
        if len(launched) == 2:
            raise KeyboardInterrupt
        return launch_here(run, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch)
        pipeline = Pipeline(settings)
        with pytest.raises(KeyboardInterrupt):
            pipeline.run()
        result = pipeline.run()
    model = mlflow.pyfunc.load_model(result.model_uri)
    return SimpleNamespace(
        pipeline=pipeline, result=result, model=model, shop=shop, folder=folder, launched=launched, settings=settings
    )


@pytest.mark.slow
def test_the_final_lists_beat_each_source_and_the_union_recalls_the_most(two_stages):
    metrics = two_stages.result.metrics

    assert two_stages.result.promoted
    assert metrics["ndcg_at_10"] > max(
        metrics[f"{name}_alone_ndcg_at_10"] for name in ("trending", "neighbours", "two_tower")
    )
    assert metrics["ndcg_at_10"] > 0.95 * metrics["repeats_alone_ndcg_at_10"]
    for name in ("repeats", "trending", "neighbours", "two_tower"):
        assert metrics["candidate_recall"] > metrics[f"{name}_alone_candidate_recall"] > 0
        assert metrics[f"{name}_alone_candidate_recall"] == pytest.approx(metrics[f"{name}_alone_recall_at_10"])
    assert "rank and score in repeats" in two_stages.result.importances


@pytest.mark.slow
def test_each_retriever_is_trained_once_and_only_on_the_events_up_to_its_cut_off(two_stages):
    times = two_stages.shop.purchases.timestamp
    manifests = (two_stages.folder / "work/shop/retrievers").glob("*/prepare.json")

    row_counts = sorted(PrepareManifest.read(str(path)).rows["train"] for path in manifests)

    assert row_counts == [(times <= times.max() - days * DAY).sum() for days in (42, 28, 14, 0)]
    # Four retrievers, one of them started twice, and the ranker before and after its refit.
    assert (len(two_stages.launched), len(set(two_stages.launched))) == (7, 6)


@pytest.mark.slow
def test_recommend_score_the_pyfunc_and_its_server_agree(two_stages, tmp_path):
    params = {"top": 10, "scores": True}
    best = two_stages.pipeline.recommend(queries=pd.DataFrame({"userId": USERS}))
    lists = lists_of(best)
    expected = [lists[user] for user in USERS]

    assert_same_lists(two_stages.model.predict({"userId": USERS}, params=params), expected)
    body = {"inputs": {"userId": USERS}, "params": params}
    assert_same_lists(post_to_server(two_stages.result.model_uri, tmp_path, body), expected)
    pairs = best[["userId", "itemId"]]
    np.testing.assert_allclose(two_stages.pipeline.score(pairs).score, best.score, atol=1e-4)
    np.testing.assert_allclose(two_stages.model.predict(pairs), best.score, atol=1e-4)
    (everything,) = two_stages.model.predict({"userId": ["3"]}, params={"top": 100})
    assert {"150", "151"} <= set(everything)
    pair = {"userId": ["nobody"], "itemId": ["157"]}
    assert two_stages.model.predict(pair | {"events": [["157"] * 5]}) > two_stages.model.predict(pair)


@pytest.mark.slow
def test_rules_keep_the_order_of_the_candidates_and_fill_the_list_from_beyond_them(two_stages):
    items = two_stages.shop.items.set_index(two_stages.shop.items.itemId.astype(str))
    is_allowed, where = items.in_stock & (items.price > 15), "item.in_stock AND item.price > 15"

    lists = lists_of(
        two_stages.pipeline.recommend(queries=pd.DataFrame({"userId": USERS}), where=where, max_per="brand=2")
    )

    params = {"top": 10, "scores": True, "where": where, "max_per": "brand=2"}
    assert_same_lists(two_stages.model.predict({"userId": USERS}, params=params), [lists[user] for user in USERS])
    for user, ranking in zip(USERS, two_stages.model.predict({"userId": USERS}, params={"top": 100}), strict=True):
        by_hand, answer = filtered_by_hand(ranking, 10, is_allowed.get, [(items.brand, 2)]), lists[user]["items"]
        assert (answer[: len(by_hand)], len(answer)) == (by_hand, 10)
        assert answer == filtered_by_hand(answer, 10, is_allowed.get, [(items.brand, 2)])


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_challenger_with_a_history_and_no_repeats_meets_the_champion_and_clean_keeps_both_stages(two_stages):
    settings = two_stages.settings
    changes = {
        "data.repeats": False,
        "candidates.from": ["trending", "neighbours", settings["candidates"]["from"][-1]],
        "features": {"categorical": ["itemId"], "history": {"column": "itemId", "by": "userId", "length": 5}},
        "model": {"type": "din"},
        "train": {"epochs": 1, "refit": False},
    }
    two_stages.pipeline.clean(keep=1)
    assert two_stages.pipeline.run().model_uri == two_stages.result.model_uri

    result = Pipeline(parse_config(settings, changes)).run()

    assert "that of version 1 before its refit is" in result.reason
    (answer,) = mlflow.pyfunc.load_model(result.model_uri).predict({"userId": ["40"]}, params={"top": 20})
    assert len(answer) == 20
    assert set(map(int, answer)).isdisjoint(two_stages.shop.purchases.query("userId == 40").itemId)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_two_stages_are_replayed_in_steps_and_serve_their_fitted_sources(spark, tmp_path):
    """Each day has a hit of its own, which a quarter of the users take a day late."""
    rng = np.random.default_rng(0)
    events = [
        (user, day - int(rng.random() < 0.25), day * DAY + 1000 + user) for day in range(1, 13) for user in range(40)
    ]
    pd.DataFrame(events, columns=["user", "item", "timestamp"]).to_csv(tmp_path / "events.csv", index=False)
    pd.DataFrame({"item": range(13), "shelf": list("abc" * 5)[:13]}).to_csv(tmp_path / "items.csv", index=False)
    joins = [{"source": str(tmp_path / "items.csv"), "key": "item", "static": True}]
    sources = [{"type": "trending", "top": 1}, "ease", "content"]
    pipeline = Pipeline(
        {
            "name": "hits",
            "workspace": str(tmp_path / "work"),
            "data": {"source": str(tmp_path / "events.csv"), "repeats": True, "joins": joins},
            "split": {"method": "time", "validation": "2d", "test": "0d"},
            "candidates": {"query": "user", "item": "item", "horizon": "2d", "cutoffs": 1, "from": sources},
            "features": {"categorical": ["shelf"]},
            "model": {"type": "lightgbm"},
            "train": {"refit": False},
            "serving": {"every": "1d", "carry": True},
            "evaluate": {"top": 1, "als": False},
            "mlflow": {"gate": False},
        }
    )

    result = pipeline.run()

    # A list that is renewed each day has yesterday's hit, which one list for both days would miss on the second.
    shares = [np.mean([item == day - 1 for _, item, time in events if time // DAY == day]) for day in (11, 12)]
    assert result.metrics["trending_alone_recall_at_1"] == pytest.approx(np.mean(shares))
    lists = lists_of(pipeline.recommend(queries=pd.DataFrame({"user": ["3", "7"]}), top=5), "user", "item")
    answer = mlflow.pyfunc.load_model(result.model_uri).predict({"user": ["3", "7"]}, params={"top": 5, "scores": True})
    assert_same_lists(answer, [lists["3"], lists["7"]])
    pipeline.forget(pd.DataFrame({"item": [11]}))
    (erased,) = mlflow.pyfunc.load_model("models:/hits@champion").predict({"user": ["3"]}, params={"top": 20})
    assert "11" in lists["3"]["items"]
    assert erased and "11" not in erased
