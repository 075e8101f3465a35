"""How well each user's top K holds their held-out items, beside popularity and Spark's ALS."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.features.fitted import Columns
from rec_spark.features.hashing import HASH_BITS
from rec_spark.lake.arrow import task_count
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.files import escaped
from rec_spark.lake.fitting import with_rank_by_count
from rec_spark.lake.inference import Loader
from rec_spark.lake.joins import Side
from rec_spark.lake.session import checkpoints_in
from rec_spark.lake.splits import PART
from rec_spark.recommenders.catalogue import SHARE, write_items
from rec_spark.recommenders.history import profiles
from rec_spark.recommenders.recommend import side_columns
from rec_spark.recommenders.retrieval import RECOMMENDER, read_catalogue, searched
from rec_spark.serving.items import Found
from rec_spark.serving.runtime import SEEN, Runtime
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Evaluation
from rec_spark.stages.rows import Rows

WANTED, _FACTORS = "_rec_spark_wanted", "_rec_spark_factors"


def measure_top(
    context: Context, config: RecommenderConfig, rows: Rows, part: str, bundles: Mapping[str, Bundle]
) -> Evaluation:
    """Over the whole catalogue, less what each user had in the earlier parts."""
    first, top = next(iter(bundles.values())), config.evaluate.top
    query, (item, *_) = side_columns(first, "query"), side_columns(first, "candidate")
    frame, is_held_out = rows.part("train", "validation", part), F.col(PART) == part
    wanted = F.collect_set(F.when(is_held_out, as_text(frame, item))).alias(WANTED)
    users = profiles(
        frame,
        query,
        item=item,
        time=config.time_column,
        history=config.features.history,
        is_past=~is_held_out,
        more=[wanted],
    )
    with context.scratch() as scratch:
        users = _stored(users.where(F.size(WANTED) > 0), f"{scratch}/users")
        count, methods = users.count(), {}

        def measure(name: str, queries: DataFrame, items: str, find: Callable[[Columns], Found]) -> None:
            catalogue = read_catalogue(items)
            found = _stored(searched(queries, find, catalogue, top=top, keep=[query[0], WANTED]), f"{scratch}/{name}")
            methods[name] = top_metrics(found, query[0], item, top=top, users=count, items=catalogue.size)

        for name, bundle in bundles.items():
            measure(name, users, str(bundle.items), partial(_by_model, Loader(RECOMMENDER, bundle, Runtime()), top))
        measure("baseline", users, str(first.items), partial(_by_factors, str(first.items), top))
        if config.evaluate.als:
            items = f"{scratch}/als-items"
            with checkpoints_in(context.spark, f"{scratch}/checkpoints"):
                factors = _fit_als(rows.part("train"), query[0], item, width=config.model.dim, folder=items)
            with_factors = Side("ALS", factors, query[:1]).joined_to(users, [_FACTORS])
            measure("als", with_factors, items, partial(_by_factors, items, top))
    return Evaluation(methods=methods)


def top_metrics(found: DataFrame, user: str, item: str, *, top: int, users: int, items: int) -> dict[str, float]:
    """`found` has `rank`, and the user's held-out items as `WANTED`. A user with no rows there scores zero."""
    hit, wanted = F.array_contains(WANTED, as_text(found, item)), F.size(WANTED)
    ideals = np.cumsum(1 / np.log2(np.arange(2, top + 2))).tolist()
    ideal = F.element_at(F.lit(ideals), F.least(wanted, F.lit(top)))
    by_user = (
        found.where(hit)
        .groupBy(column(user))
        .agg(
            F.sum(1 / F.log2(F.col("rank") + 1) / ideal).alias("ndcg"),
            F.sum(1 / wanted).alias("recall"),
            F.max(1 / F.col("rank")).alias("mrr"),
        )
    )
    ndcg, recall, mrr = (
        (total or 0) / max(users, 1) for total in by_user.agg(*map(F.sum, by_user.columns[1:])).collect()[0]
    )
    coverage = found.select(column(item)).distinct().count() / items
    return {f"ndcg_at_{top}": ndcg, f"recall_at_{top}": recall, "mrr": mrr, "coverage": coverage}


def _stored(frame: DataFrame, path: str) -> DataFrame:
    frame.write.parquet(path)
    return frame.sparkSession.read.schema(frame.schema).parquet(escaped(path))


def _by_model(model: Loader, top: int, columns: Columns) -> Found:
    return model().best_items(columns, top)


def _by_factors(items: str, top: int, columns: Columns) -> Found:
    """A user with no factors gets the popular items."""
    import torch

    from rec_spark.serving.search import Searcher

    searcher, rows = Searcher(items, torch.device("cpu")), len(columns[SEEN])
    vectors, has_factors = np.zeros((rows, searcher.parts[0].vectors.shape[1]), np.float32), np.zeros(rows, bool)
    if _FACTORS in columns:
        has_factors = columns[_FACTORS].is_valid().to_numpy(zero_copy_only=False)
        vectors[has_factors] = columns[_FACTORS].flatten().to_numpy().reshape(-1, vectors.shape[1])
    return searcher.search(vectors, top, seen=columns[SEEN], by_popularity=~has_factors)


def _fit_als(rows: DataFrame, user: str, item: str, *, width: int, folder: str) -> DataFrame:
    """Store the items' factors in `folder`, and return the users'."""
    from pyspark.ml.recommendation import ALS

    def numbered(name: str) -> DataFrame:
        counts = rows.select(as_text(rows, name).alias("key")).dropna().groupBy("key").count()
        hashed = counts.withColumns(
            {"feature": F.lit(0), "hash": F.shiftrightunsigned(F.xxhash64("key"), 64 - HASH_BITS)}
        )
        return with_rank_by_count(hashed).select("key", F.col("rank").cast("int").alias("id"), "count")

    users, items = numbered(user), numbered(item)
    pairs = rows.groupBy(as_text(rows, user).alias("u"), as_text(rows, item).alias("i")).agg(
        F.count("*").alias("rating")
    )
    pairs = pairs.join(users.selectExpr("key as u", "id as user"), "u").join(
        items.selectExpr("key as i", "id as item"), "i"
    )
    als = ALS(rank=width, implicitPrefs=True, regParam=0.3, alpha=3, seed=0, checkpointInterval=3)
    model = als.setNumBlocks(task_count(rows)).fit(pairs)

    def with_factors(ids: DataFrame, factors: DataFrame, name: str) -> DataFrame:
        return ids.join(factors, "id").select(
            F.col("key").alias(name), F.col("features").alias(_FACTORS), F.col("count").alias(SHARE)
        )

    def vectors(columns: Columns) -> np.ndarray:
        return columns[_FACTORS].flatten().to_numpy().reshape(-1, width)

    write_items(with_factors(items, model.itemFactors, item), [item, _FACTORS], vectors, folder)
    return with_factors(users, model.userFactors, user)
