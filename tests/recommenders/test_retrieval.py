"""Implicit feedback: the loss, the search, the metrics and `recommend`."""

import math
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.mllib.evaluation import RankingMetrics
from pyspark.sql import functions as F

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.metrics.top_k import TopKMetrics
from rec_spark.recommenders.evaluation.list_metrics import measure_lists, measure_variety
from rec_spark.recommenders.retrieval.faiss_index import _fewest_probes
from rec_spark.serving.approximate import dimension_weights, write_index
from rec_spark.serving.items import FILE_NAME, Catalogue, FaissIndex, write_shard
from rec_spark.serving.search import Searcher
from rec_spark.tasks.losses import sampled_softmax
from tests.configs import ratings_config
from tests.ranks import launch_here


def test_the_loss_equals_a_hand_calculation():
    queries, candidates = torch.tensor([[1.0], [2.0], [0.5]]), torch.tensor([[1.0], [-1.0], [1.0], [3.0]])

    losses = sampled_softmax(
        queries, candidates, items=torch.tensor([7, 8, 7, 9]), sampling_probabilities=torch.tensor([0.5, 0.2, 0.5, 0.1])
    )

    e = math.exp
    # Each term is exp(logit) / chance. Item 7 is left out where it duplicates the row's own positive.
    expected = [
        -math.log(e(1) / 0.5 / (e(1) / 0.5 + e(-1) / 0.2 + e(3) / 0.1)),
        -math.log(e(-2) / 0.2 / (2 * e(2) / 0.5 + e(-2) / 0.2 + e(6) / 0.1)),
        -math.log(e(0.5) / 0.5 / (e(-0.5) / 0.2 + e(0.5) / 0.5 + e(1.5) / 0.1)),
    ]
    assert losses.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_batch_of_one_repeated_item_has_no_loss_and_finite_gradients():
    vectors = torch.randn(4, 3, requires_grad=True)

    loss = sampled_softmax(vectors, vectors, items=torch.full((4,), 5), sampling_probabilities=torch.ones(4)).sum()
    loss.backward()

    assert (loss.item(), vectors.grad.abs().sum().item()) == pytest.approx((0, 0), abs=1e-20)


def stored_items(folder, vectors, parts):
    for number, ids in enumerate(np.array_split(np.arange(len(vectors)), parts)):
        write_shard(str(folder), number, pa.array(ids), 1 / (ids + 1), vectors[ids])
    Catalogue(column="item", id_type="bigint", parts=tuple(range(parts)), size=len(vectors)).write(
        str(folder / FILE_NAME)
    )
    return Searcher(str(folder), torch.device("cpu"))


@pytest.mark.core
@pytest.mark.parametrize(("items", "parts", "top"), [(5003, 1, 7), (9000, 3, 20), (30, 4, 12), (9, 1, 12)])
def test_exact_search_and_faiss_with_every_list_probed_equal_brute_force(tmp_path, items, parts, top):
    generator = np.random.default_rng(items)
    vectors, queries = (generator.normal(size=(count, 6)).astype(np.float32) for count in (items, 40))
    searcher, best_first = stored_items(tmp_path, vectors, parts), np.argsort(-queries @ vectors.T, axis=1)
    best_first[0], popular = np.arange(items), np.arange(40) == 0
    # Some users have seen far more of their best items than FAISS is asked for.
    seen = [row[: generator.choice([0, 3, 400]) : 2].tolist() for row in best_first]
    for part in searcher.parts:
        write_index(part, str(tmp_path), dimension_weights(queries))

    expected = [
        [item for item in row.tolist() if item not in seen_items][:top]
        for row, seen_items in zip(best_first, seen, strict=True)
    ]
    for approximate in (None, FaissIndex(str(tmp_path), probes=1000)):
        actual = searcher.search(queries, top, seen=pa.array(seen), by_popularity=popular, approximate=approximate)
        assert [actual.ids.to_numpy()[actual.queries == row].tolist() for row in range(40)] == expected
        assert actual.ranks.tolist() == [rank for items in expected for rank in range(1, len(items) + 1)]
        products = (queries[actual.queries] * vectors[actual.ids.to_numpy()]).sum(axis=1)
        np.testing.assert_allclose(actual.scores[actual.queries > 0], products[actual.queries > 0], atol=1e-4)


def test_faiss_finds_in_few_lists_the_items_that_a_small_bias_puts_first(tmp_path):
    generator = np.random.default_rng(0)
    vectors, queries = (generator.normal(size=(count, 33)).astype(np.float32) for count in (10_000, 50))
    vectors[:, -1], queries[:, -1] = (generator.random(10_000) < 0.01) / 2, 50
    searcher = stored_items(tmp_path, vectors, 1)
    write_index(searcher.parts[0], str(tmp_path), dimension_weights(queries))

    actual = searcher.search(queries, 10, approximate=FaissIndex(str(tmp_path), probes=5))

    assert (actual.ids.to_numpy().reshape(50, 10) == np.argsort(-queries @ vectors.T)[:, :10]).mean() > 0.95


def test_ndcg_and_recall_equal_sparks_ranking_metrics(spark):
    generator = np.random.default_rng(0)
    users = [
        (generator.permutation(20)[:5].tolist(), generator.permutation(20)[: 1 + user % 8].tolist())
        for user in range(30)
    ]
    ranks = [(user, item, rank) for user, (ranked, _) in enumerate(users) for rank, item in enumerate(ranked, 1)]
    lists = spark.createDataFrame(ranks, "user int, item int, rank int")
    wanted_items = [(user, item, 1.0) for user, (_, wanted) in enumerate(users) for item in wanted]
    targets = spark.createDataFrame(wanted_items, "user int, item int, weight double")
    popularity = spark.range(40).select(F.col("id").alias("item"), F.lit(1 / 40).alias("share"))

    metrics = measure_lists(targets, {"model": lists}, cutoffs=[5]).methods["model"]

    theirs = RankingMetrics(spark.sparkContext.parallelize(users))
    firsts = [next((1 / rank for rank, item in enumerate(ranked, 1) if item in wanted), 0) for ranked, wanted in users]
    expected = {
        "ndcg_at_5": theirs.ndcgAt(5),
        "recall_at_5": theirs.recallAt(5),
        "mrr": np.mean(firsts),
    }
    assert metrics == pytest.approx(expected)
    assert measure_variety({"model": lists}, popularity, cutoff=5)["model"] == pytest.approx(
        {"coverage": 0.5, "novelty": math.log2(40)}
    )
    in_training, totals = TopKMetrics(), np.zeros(TopKMetrics().size)
    hits = np.array([np.isin(ranked, wanted) for ranked, wanted in users])
    in_training.add_lists(totals, hits[None], np.array([len(wanted) for _, wanted in users]), np.ones(30))
    assert in_training.summarize(totals) == pytest.approx(
        {"ndcg_at_100": theirs.ndcgAt(100), "ndcg_at_10": theirs.ndcgAt(10), "recall_at_10": theirs.recallAt(10)}
    )


@pytest.mark.parametrize(("helped_users", "trend_weight"), [(0, 1000), (200, 1000), (1000, 1)])
def test_the_affinity_is_used_only_if_its_lead_over_the_trend_is_certain_and_not_tiny(helped_users, trend_weight):
    metrics = TopKMetrics(trend_weights=(1, 1000))
    totals = np.zeros(metrics.size)
    # The trend has each user's item second. Moving it to the top for 2% of the users adds 1.2%, and for 10% adds 5.8%.
    hits = np.zeros((2, 10_000, 2), bool)
    hits[:, :, 1] = True
    hits[0, :helped_users] = [True, False]

    metrics.add_lists(totals, hits, np.ones(10_000, int), np.ones(10_000))

    assert metrics.summarize(totals)["trend_weight"] == trend_weight


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """Users who keep to one of four aisles of 15 items. User 0 has had all but six items."""
    folder, generator = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    popularity = 1 / np.arange(2, 17)
    pairs = [(0, item) for item in range(54)] + [
        (user, user % 4 * 15 + int(item))
        for user in range(1, 300)
        for item in generator.choice(15, 8, replace=False, p=popularity / popularity.sum())
    ]
    rows = pd.DataFrame(pairs, columns=["userId", "movieId"])
    rows = rows.assign(timestamp=1_700_000_000 + generator.permutation(len(rows)), plays=1.0, aisle=rows.movieId // 15)
    sections = {
        "label": {"weight": "plays"},
        "features": {"categorical": ["userId", "movieId", "aisle"], "history": {"column": "movieId", "by": "userId"}},
        "model": {
            "type": "two_tower",
            "query": ["userId", "history"],
            "candidate": ["movieId", "aisle"],
            "dim": 8,
            "negatives": 16,
        },
        "train": {"epochs": 5, "batch_size": 128},
        "evaluate": {"top": 5, "als": True},
    }
    pipeline = Pipeline(ratings_config(folder, **sections), source=rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = pipeline.run()
    model = mlflow.pyfunc.load_model(result.model_uri)
    best = pipeline.recommend(folder / "best.csv", top=5)
    return SimpleNamespace(
        pipeline=pipeline, result=result, rows=rows, model=model, best=pd.read_csv(folder / "best.csv"), frame=best
    )


def items_by_user(actual):
    return actual.sort_values("rank").groupby("userId").movieId.agg(list).to_dict()


def test_the_model_and_als_are_measured_beside_popularity(shop):
    metrics = shop.result.metrics

    assert min(metrics["ndcg_at_5"], metrics["als_ndcg_at_5"]) > 1.5 * metrics["baseline_ndcg_at_5"]
    assert metrics["coverage"] > metrics["baseline_coverage"]


def test_every_user_gets_k_unseen_items_from_their_own_aisle_and_a_heavy_user_too(shop):
    best = shop.best

    assert shop.frame.dtypes == [
        ("userId", "bigint"),
        ("movieId", "bigint"),
        ("rank", "int"),
        ("score", "double"),
        ("model_version", "string"),
    ]
    assert best.groupby("userId")["rank"].agg(sorted).tolist() == [[1, 2, 3, 4, 5]] * 300
    assert best.merge(shop.rows).empty
    assert (best.movieId // 15 == best.userId % 4).mean() > 0.95


def test_the_registered_model_gives_the_same_items_and_scores(shop):
    items = shop.rows[shop.rows.userId == 7].movieId.tolist()
    best = shop.best[shop.best.userId == 7].sort_values("rank")

    top = shop.model.predict({"userId": [7], "history": [items], "seen": [items]}, params={"top": 5})
    scores = shop.model.predict({"userId": [7] * 5, "history": [items] * 5, "movieId": top[0], "aisle": [3] * 5})

    assert (top, scores) == ([best.movieId.tolist()], pytest.approx(best.score.tolist(), abs=1e-4))
    no_past = {"userId": [1, 2], "history": [None, []], "seen": [None, []]}
    assert [len(items) for items in shop.model.predict(no_past, params={"top": 100})] == [60, 60]
    with pytest.raises(mlflow.MlflowException, match="top must be from 1 to 10,000"):
        shop.model.predict({"userId": [1]}, params={"top": 10**6})


def test_queries_and_candidates_narrow_the_work_and_an_unknown_user_gets_popular_items(shop):
    queries, candidates = pd.DataFrame({"userId": ["5", "5", "nobody"]}), pd.DataFrame({"movieId": [14, 15, 29, 44]})

    actual = items_by_user(shop.pipeline.recommend(top=2, queries=queries, candidates=candidates, keep_seen=True))

    assert (actual["5"], actual["nobody"][0], len(actual)) == ([15, 29], 15, 2)


def test_faiss_keeps_nearly_all_of_the_exact_items_and_logs_its_recall(shop):
    actual = shop.pipeline.recommend(top=5, index="faiss").toPandas()

    client = mlflow.MlflowClient(shop.result.tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("movies").experiment_id], "run_name = 'recommend'")
    kept = len(actual.merge(shop.best, on=["userId", "movieId"])) / len(shop.best)
    assert run.data.metrics["index/recall"] == pytest.approx(kept, abs=0.01)
    assert kept > 0.95


def test_probes_that_are_tuned_on_some_users_keep_the_recall_of_others_in_a_large_catalogue(tmp_path):
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(40, 16))
    vectors, queries = (
        (centres[generator.integers(40, size=count)] + generator.normal(0, 0.5, (count, 16))).astype(np.float32)
        for count in (20_000, 1000)
    )
    searcher = stored_items(tmp_path, vectors, 1)
    write_index(searcher.parts[0], str(tmp_path), dimension_weights(queries[:500]))
    model = SimpleNamespace(
        best_items=lambda rows, top, approximate=None: searcher.search(rows, top, approximate=approximate)
    )

    probes, _ = _fewest_probes(model, queries[:500], 10, FaissIndex(str(tmp_path), 4))

    actual = searcher.search(queries[500:], 10, approximate=FaissIndex(str(tmp_path), probes)).ids.to_numpy()
    exact = np.argsort(-queries[500:] @ vectors.T)[:, :10]
    assert (
        np.mean([np.isin(ours, best).mean() for ours, best in zip(actual.reshape(-1, 10), exact, strict=True)]) > 0.95
    )
    assert probes < 40


def test_the_vectors_dot_product_is_the_score(shop):
    users, items = (shop.pipeline.vectors(side).toPandas() for side in ("query", "candidate"))

    best = shop.best.merge(users, on="userId").merge(items, on="movieId")

    assert (len(users), len(items)) == (300, 60)
    np.testing.assert_allclose((np.stack(best.vector_x) * np.stack(best.vector_y)).sum(axis=1), best.score, atol=1e-4)


def test_a_second_model_ranks_the_candidates_again(shop, movies, tmp_path):
    shop.best.to_csv(tmp_path / "in.csv", index=False)
    files = ["--input", str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")]

    assert main(["score", str(movies.conf), *files, "--group", "userId", "--top", "2"]) == 0

    ranked, everything = pd.read_csv(tmp_path / "out.csv"), shop.best[["userId", "movieId"]]
    movies.pipeline._context.tracking.make_default()
    scores = pd.Series(mlflow.pyfunc.load_model(movies.result.model_uri).predict(everything))
    expected = scores.groupby(everything.userId).nlargest(2)
    assert ranked.sort_values(["userId", "rank"]).score.tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    assert {"retrieval_score", "retrieval_rank", "retrieval_model_version"} < set(ranked)


def test_score_fills_in_the_users_history_less_the_rows_own_item(shop):
    items = shop.rows[shop.rows.userId == 7].movieId.tolist()
    row = {"userId": [7], "movieId": items[:1], "aisle": [3]}

    scored = shop.pipeline.score(pd.DataFrame(row))

    assert scored.score.tolist() == pytest.approx(shop.model.predict(row | {"history": [items[1:]]}), abs=1e-5)


def test_a_command_of_another_family_is_refused(shop):
    with pytest.raises(RecSparkError, match="A recommender, as this config's model is, cannot forecast"):
        shop.pipeline.forecast()
