"""Evaluating a retriever's top k against each user's held-out items, with popularity and Spark's ALS as baselines."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.features import History
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.datasets.weights import effective_rows, normalized_weight, row_weight
from rec_spark.features.fitted import Columns
from rec_spark.features.hashing import HASH_BITS
from rec_spark.lake.arrow import task_count
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.joins import SideTable
from rec_spark.lake.session import checkpoints_in
from rec_spark.lake.splits import SPLIT
from rec_spark.lake.tables import glob_escaped
from rec_spark.recommenders.catalogue import SHARE, write_items
from rec_spark.recommenders.fitting import with_rank_by_count
from rec_spark.recommenders.history import user_profiles
from rec_spark.recommenders.recommend import side_columns
from rec_spark.recommenders.top_k import RECOMMENDER, read_catalogue, top_k_frame
from rec_spark.serving.items import SearchResults
from rec_spark.serving.runtime import SEEN, Runtime
from rec_spark.tasks.next_item import NextItem
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluationResults

# The held-out items that a user's top k should contain.
WANTED = "_rec_spark_wanted"
# The mean weight of a user's held-out rows.
USER_WEIGHT = "_rec_spark_user_weight"
_FACTORS = "_rec_spark_factors"


def measure_top(
    context: Context,
    config: RecommenderConfig,
    rows: SplitRows,
    split_name: str,
    bundles: Mapping[str, Bundle],
    *,
    history: History | None,
    static: Sequence[str],
    with_als: bool,
) -> EvaluationResults:
    """Rank the whole catalogue for each user, without the items that the user has in the earlier splits.

    The `static` columns are those that depend on the user alone.
    """
    first_bundle = next(iter(bundles.values()))
    first_items_folder = str(first_bundle.items)
    top = config.evaluate.top
    query_columns = side_columns(first_bundle, "query")
    user = query_columns[0]
    item = side_columns(first_bundle, "candidate")[0]
    users = _users_to_evaluate(config, rows, split_name, query_columns, item=item, history=history, static=static)
    with context.scratch() as scratch:
        users = _materialized(users, f"{scratch}/users")
        total_weight = users.agg(F.sum(USER_WEIGHT)).collect()[0][0]
        if not total_weight:
            return EvaluationResults(methods={name: {} for name in [*bundles, "baseline"]})

        def measure(
            name: str, queries: DataFrame, items_folder: str, find: Callable[[Columns], SearchResults]
        ) -> dict[str, float]:
            catalogue = read_catalogue(items_folder)
            results = top_k_frame(queries, find, catalogue, top=top, keep=[user, WANTED, USER_WEIGHT])
            results = _materialized(results, f"{scratch}/{name}")
            return top_metrics(results, user, item, top=top, users=total_weight, items=catalogue.size)

        methods = {}
        for name, bundle in bundles.items():
            model = WorkerModel(RECOMMENDER, bundle, Runtime())
            methods[name] = measure(name, users, str(bundle.items), partial(_search_by_model, model, top))
        # These users have no factors, so they all get the most popular items.
        by_popularity = partial(_search_by_factors, first_items_folder, top)
        methods["baseline"] = measure("baseline", users, first_items_folder, by_popularity)
        if with_als:
            als_folder = f"{scratch}/als-items"
            training = rows.in_split("train")
            weight = normalized_weight(config.label, training)
            with checkpoints_in(context.spark, f"{scratch}/checkpoints"):
                user_factors = _fit_als(training, user, item, weight, width=config.model.dim, folder=als_folder)
            with_factors = SideTable("ALS", user_factors, [user]).joined_to(users, [_FACTORS])
            methods["als"] = measure("als", with_factors, als_folder, partial(_search_by_factors, als_folder, top))
        user_count = effective_rows(users, F.col(USER_WEIGHT))

    first_metrics = next(iter(methods.values()))
    item_count = read_catalogue(first_items_folder).size
    could_be_luck = NextItem().could_be_luck(first_metrics, top=top, items=item_count, users=user_count)
    return EvaluationResults(methods=methods, could_be_luck=could_be_luck)


def _users_to_evaluate(
    config: RecommenderConfig,
    rows: SplitRows,
    split_name: str,
    query_columns: Sequence[str],
    *,
    item: str,
    history: History | None,
    static: Sequence[str],
) -> DataFrame:
    """Return the profile, `WANTED` and `USER_WEIGHT` of each user who has an unseen item in the held-out split."""
    frame = rows.in_split("train", "validation", split_name)
    is_held_out = F.col(SPLIT) == split_name
    weight = row_weight(config.label)
    is_target = is_held_out & (weight > 0)
    users = user_profiles(
        frame,
        query_columns,
        item=item,
        time=config.time_column,
        history=history,
        is_held_out=is_held_out,
        static=static,
        extra_aggregates=[
            F.collect_set(F.when(is_target, as_text(frame, item))).alias(WANTED),
            F.avg(F.when(is_target, weight)).alias(USER_WEIGHT),
        ],
    )
    # An item that a user has already seen is never recommended, so it cannot count as a target.
    return users.withColumn(WANTED, F.array_except(WANTED, SEEN)).where(F.size(WANTED) > 0)


def top_metrics(results: DataFrame, user: str, item: str, *, top: int, users: float, items: int) -> dict[str, float]:
    """Return NDCG, recall, MRR and coverage for `results`, which also has `rank`, `WANTED` and `USER_WEIGHT`.

    `users` is the total weight of all users, so a user with no results scores zero. `items` is the catalogue's size.
    """
    is_hit = F.array_contains(WANTED, as_text(results, item))
    wanted_count = F.size(WANTED)
    weight = F.col(USER_WEIGHT) / users
    ideal_dcg_by_count = np.cumsum(1 / np.log2(np.arange(2, top + 2))).tolist()
    ideal_dcg = F.element_at(F.lit(ideal_dcg_by_count), F.least(wanted_count, F.lit(top)))
    by_user = (
        results.where(is_hit)
        .groupBy(column(user))
        .agg(
            F.sum(weight / F.log2(F.col("rank") + 1) / ideal_dcg).alias("ndcg"),
            F.sum(weight / wanted_count).alias("recall"),
            F.max(weight / F.col("rank")).alias("mrr"),
        )
    )
    ndcg, recall, mrr = by_user.agg(F.sum("ndcg"), F.sum("recall"), F.sum("mrr")).collect()[0]
    coverage = results.select(column(item)).distinct().count() / items
    # The sums are null if no user has a hit.
    return {f"ndcg_at_{top}": ndcg or 0, f"recall_at_{top}": recall or 0, "mrr": mrr or 0, "coverage": coverage}


def _materialized(frame: DataFrame, path: str) -> DataFrame:
    """Write the frame and read it back, so that it is computed only once. Serverless Spark cannot cache a frame."""
    frame.write.parquet(path)
    return frame.sparkSession.read.schema(frame.schema).parquet(glob_escaped(path))


def _search_by_model(model: WorkerModel, top: int, columns: Columns) -> SearchResults:
    return model().best_items(columns, top)


def _search_by_factors(items_folder: str, top: int, columns: Columns) -> SearchResults:
    """Search with the users' ALS factors. A user who has none gets the most popular items."""
    import torch

    from rec_spark.serving.search import Searcher

    searcher = Searcher(items_folder, torch.device("cpu"))
    user_count = len(columns[SEEN])
    width = searcher.parts[0].vectors.shape[1]
    vectors = np.zeros((user_count, width), np.float32)
    has_factors = np.zeros(user_count, bool)
    if _FACTORS in columns:
        has_factors = columns[_FACTORS].is_valid().to_numpy(zero_copy_only=False)
        vectors[has_factors] = columns[_FACTORS].flatten().to_numpy().reshape(-1, width)
    return searcher.search(vectors, top, seen=columns[SEEN], by_popularity=~has_factors)


def _fit_als(rows: DataFrame, user: str, item: str, weight: Column, *, width: int, folder: str) -> DataFrame:
    """Fit Spark's implicit ALS, store the items' factors in `folder`, and return the users' factors."""
    from pyspark.ml.recommendation import ALS

    def with_integer_ids(name: str) -> DataFrame:
        """Number the distinct values of a column, because ALS accepts only integer ids."""
        counts = (
            rows.groupBy(as_text(rows, name).alias("key"))
            .agg(F.count("*").alias("count"), F.sum(weight).alias(SHARE))
            .dropna()
        )
        hashed = counts.withColumns(
            {"feature": F.lit(0), "hash": F.shiftrightunsigned(F.xxhash64("key"), 64 - HASH_BITS)}
        )
        return with_rank_by_count(hashed).select("key", F.col("rank").cast("int").alias("id"), SHARE)

    users = with_integer_ids(user)
    items = with_integer_ids(item)
    pairs = rows.groupBy(as_text(rows, user).alias("u"), as_text(rows, item).alias("i")).agg(
        F.sum(weight).alias("rating")
    )
    pairs = pairs.join(users.selectExpr("key as u", "id as user"), "u")
    pairs = pairs.join(items.selectExpr("key as i", "id as item"), "i")
    als = ALS(rank=width, implicitPrefs=True, regParam=0.3, alpha=3, seed=0, checkpointInterval=3)
    model = als.setNumBlocks(task_count(rows)).fit(pairs)

    def with_factors(ids: DataFrame, factors: DataFrame, name: str) -> DataFrame:
        return ids.join(factors, "id").select(F.col("key").alias(name), F.col("features").alias(_FACTORS), SHARE)

    def vectors(columns: Columns) -> np.ndarray:
        return columns[_FACTORS].flatten().to_numpy().reshape(-1, width)

    write_items(with_factors(items, model.itemFactors, item), [item, _FACTORS], vectors, folder)
    return with_factors(users, model.userFactors, user)
