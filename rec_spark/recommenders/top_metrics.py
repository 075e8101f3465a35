"""How well each user's top K holds their held-out items, beside popularity and Spark's ALS."""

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

WANTED, USER_WEIGHT, _FACTORS = "_rec_spark_wanted", "_rec_spark_user_weight", "_rec_spark_factors"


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
    """Over the whole catalogue, less what each user had in the earlier parts. `static` columns depend on the user."""
    first, top = next(iter(bundles.values())), config.evaluate.top
    query, (item, *_) = side_columns(first, "query"), side_columns(first, "candidate")
    frame, is_held_out, weight = (
        rows.in_split("train", "validation", split_name),
        F.col(SPLIT) == split_name,
        row_weight(config.label),
    )
    counts = is_held_out & (weight > 0)
    wanted = F.collect_set(F.when(counts, as_text(frame, item))).alias(WANTED)
    user_weight = F.avg(F.when(counts, weight)).alias(USER_WEIGHT)
    users = user_profiles(
        frame,
        query,
        item=item,
        time=config.time_column,
        history=history,
        is_held_out=is_held_out,
        static=static,
        more=[wanted, user_weight],
    )
    # An item that a user has had is never recommended, so it cannot be asked for.
    users = users.withColumn(WANTED, F.array_except(WANTED, SEEN)).where(F.size(WANTED) > 0)
    with context.scratch() as scratch:
        users = _stored(users, f"{scratch}/users")
        total_weight, methods = users.agg(F.sum(USER_WEIGHT)).collect()[0][0], {}
        if not total_weight:
            return EvaluationResults(methods={name: {} for name in [*bundles, "baseline"]})

        def measure(name: str, queries: DataFrame, items: str, find: Callable[[Columns], SearchResults]) -> None:
            catalogue, keep = read_catalogue(items), [query[0], WANTED, USER_WEIGHT]
            found = _stored(top_k_frame(queries, find, catalogue, top=top, keep=keep), f"{scratch}/{name}")
            methods[name] = top_metrics(found, query[0], item, top=top, users=total_weight, items=catalogue.size)

        for name, bundle in bundles.items():
            measure(
                name, users, str(bundle.items), partial(_by_model, WorkerModel(RECOMMENDER, bundle, Runtime()), top)
            )
        measure("baseline", users, str(first.items), partial(_by_factors, str(first.items), top))
        if with_als:
            items, training = f"{scratch}/als-items", rows.in_split("train")
            weight = normalized_weight(config.label, training)
            with checkpoints_in(context.spark, f"{scratch}/checkpoints"):
                factors = _fit_als(training, query[0], item, weight, width=config.model.dim, folder=items)
            with_factors = SideTable("ALS", factors, query[:1]).joined_to(users, [_FACTORS])
            measure("als", with_factors, items, partial(_by_factors, items, top))
        user_count = effective_rows(users, F.col(USER_WEIGHT))

    item_count = read_catalogue(str(first.items)).size
    by_luck = NextItem().could_be_luck(next(iter(methods.values())), top=top, items=item_count, users=user_count)
    return EvaluationResults(methods=methods, could_be_luck=by_luck)


def top_metrics(found: DataFrame, user: str, item: str, *, top: int, users: float, items: int) -> dict[str, float]:
    """`found` has `rank`, `WANTED` and `USER_WEIGHT`. `users` is all users' weight: one with no rows scores zero."""
    hit, wanted, weight = F.array_contains(WANTED, as_text(found, item)), F.size(WANTED), F.col(USER_WEIGHT) / users
    ideals = np.cumsum(1 / np.log2(np.arange(2, top + 2))).tolist()
    ideal = F.element_at(F.lit(ideals), F.least(wanted, F.lit(top)))
    by_user = (
        found.where(hit)
        .groupBy(column(user))
        .agg(
            F.sum(weight / F.log2(F.col("rank") + 1) / ideal).alias("ndcg"),
            F.sum(weight / wanted).alias("recall"),
            F.max(weight / F.col("rank")).alias("mrr"),
        )
    )
    ndcg, recall, mrr = (total or 0 for total in by_user.agg(*map(F.sum, by_user.columns[1:])).collect()[0])
    coverage = found.select(column(item)).distinct().count() / items
    return {f"ndcg_at_{top}": ndcg, f"recall_at_{top}": recall, "mrr": mrr, "coverage": coverage}


def _stored(frame: DataFrame, path: str) -> DataFrame:
    frame.write.parquet(path)
    return frame.sparkSession.read.schema(frame.schema).parquet(glob_escaped(path))


def _by_model(model: WorkerModel, top: int, columns: Columns) -> SearchResults:
    return model().best_items(columns, top)


def _by_factors(items: str, top: int, columns: Columns) -> SearchResults:
    """A user with no factors gets the popular items."""
    import torch

    from rec_spark.serving.search import Searcher

    searcher, rows = Searcher(items, torch.device("cpu")), len(columns[SEEN])
    vectors, has_factors = np.zeros((rows, searcher.parts[0].vectors.shape[1]), np.float32), np.zeros(rows, bool)
    if _FACTORS in columns:
        has_factors = columns[_FACTORS].is_valid().to_numpy(zero_copy_only=False)
        vectors[has_factors] = columns[_FACTORS].flatten().to_numpy().reshape(-1, vectors.shape[1])
    return searcher.search(vectors, top, seen=columns[SEEN], by_popularity=~has_factors)


def _fit_als(rows: DataFrame, user: str, item: str, weight: Column, *, width: int, folder: str) -> DataFrame:
    """Store the items' factors in `folder`, and return the users'."""
    from pyspark.ml.recommendation import ALS

    def numbered(name: str) -> DataFrame:
        counts = (
            rows.groupBy(as_text(rows, name).alias("key"))
            .agg(F.count("*").alias("count"), F.sum(weight).alias(SHARE))
            .dropna()
        )
        hashed = counts.withColumns(
            {"feature": F.lit(0), "hash": F.shiftrightunsigned(F.xxhash64("key"), 64 - HASH_BITS)}
        )
        return with_rank_by_count(hashed).select("key", F.col("rank").cast("int").alias("id"), SHARE)

    users, items = numbered(user), numbered(item)
    pairs = rows.groupBy(as_text(rows, user).alias("u"), as_text(rows, item).alias("i")).agg(
        F.sum(weight).alias("rating")
    )
    pairs = pairs.join(users.selectExpr("key as u", "id as user"), "u").join(
        items.selectExpr("key as i", "id as item"), "i"
    )
    als = ALS(rank=width, implicitPrefs=True, regParam=0.3, alpha=3, seed=0, checkpointInterval=3)
    model = als.setNumBlocks(task_count(rows)).fit(pairs)

    def with_factors(ids: DataFrame, factors: DataFrame, name: str) -> DataFrame:
        return ids.join(factors, "id").select(F.col("key").alias(name), F.col("features").alias(_FACTORS), SHARE)

    def vectors(columns: Columns) -> np.ndarray:
        return columns[_FACTORS].flatten().to_numpy().reshape(-1, width)

    write_items(with_factors(items, model.itemFactors, item), [item, _FACTORS], vectors, folder)
    return with_factors(users, model.userFactors, user)
