"""The lists to beat: popular or trending items, buy-it-again, what follows the last item, and Spark's ALS.

Each function returns `user`, `item` and `rank`, with the ids as text.
"""

import json
from functools import partial

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.features import History
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import task_count
from rec_spark.lake.columns import as_text
from rec_spark.lake.joins import SideTable
from rec_spark.lake.session import checkpoints_in
from rec_spark.lake.shards import numbered
from rec_spark.past.events import Events
from rec_spark.past.profiles import favourite_items, successors
from rec_spark.past.trend import SHARE
from rec_spark.recommenders.lists.catalogue import write_items
from rec_spark.recommenders.lists.top_k import top_k_frame
from rec_spark.recommenders.stored import read_catalogue
from rec_spark.serving.items import SearchResults
from rec_spark.serving.runtime import SEEN

# A shared list is made this much longer at most, to leave room for the items that a user has seen.
_MAX_SEEN = 10_000
_SPARE_SUCCESSORS = 500
_FACTORS = "_rec_spark_factors"


def most_shared(users: DataFrame, user: str, shares: DataFrame, *, top: int) -> DataFrame:
    """Give each user the items with the greatest `SHARE` that the user has not seen."""
    return _ranked(users, user, F.array_except(_shared_list(users, shares, top), SEEN), top)


def buy_it_again(users: DataFrame, events: Events, shares: DataFrame, *, top: int) -> DataFrame:
    """Give each user the items that they have had most often, and then those with the greatest `SHARE`."""
    favourites = favourite_items(events, count=top).toDF("_rec_spark_user", "_rec_spark_items")
    joined = users.join(favourites, as_text(users, events.user) == F.col("_rec_spark_user"), "left")
    own_items = F.coalesce(F.col("_rec_spark_items"), F.array().cast("array<string>"))
    return _ranked(joined, events.user, F.array_union(own_items, _shared_list(users, shares, top)), top)


def after_last_item(users: DataFrame, events: Events, shares: DataFrame, *, top: int) -> DataFrame:
    """Give each user the items that most often follow their last one, and then those with the greatest `SHARE`."""
    following = successors(events, count=top + _SPARE_SUCCESSORS).toDF("_rec_spark_last", "_rec_spark_items")
    joined = users.join(following, F.try_element_at(History.NAME, F.lit(-1)) == F.col("_rec_spark_last"), "left")
    next_items = F.coalesce(F.col("_rec_spark_items"), F.array().cast("array<string>"))
    items = F.array_except(F.array_union(next_items, _shared_list(users, shares, top)), SEEN)
    return _ranked(joined, events.user, items, top)


def als(users: DataFrame, training: Events, *, top: int, width: int, scratch: str) -> DataFrame:
    folder = f"{scratch}/als-items"
    with checkpoints_in(users.sparkSession, f"{scratch}/checkpoints"):
        user_factors = _fit_als(training, width=width, folder=folder)
    with_factors = SideTable("ALS", user_factors, [training.user]).joined_to(users, [_FACTORS])
    search = partial(_search_by_factors, folder, top)
    results = top_k_frame(with_factors, search, read_catalogue(folder), top=top, keep=[training.user])
    return as_lists(results, training.user, training.item)


def as_lists(results: DataFrame, user: str, item: str) -> DataFrame:
    """Bring the results of `top_k_frame` to the form that this module returns."""
    user_text, item_text = as_text(results, user), as_text(results, item)
    return results.select(user_text.alias("user"), item_text.alias("item"), F.col("rank"))


def _shared_list(users: DataFrame, shares: DataFrame, top: int) -> Column:
    most_seen = users.agg(F.max(F.array_size(SEEN))).collect()[0][0] or 0
    items = shares.select(as_text(shares, shares.columns[0]).alias("item"), SHARE)
    best = items.orderBy(F.desc(SHARE), F.xxhash64("item")).limit(top + min(most_seen, _MAX_SEEN))
    # One literal of JSON is far quicker to send to Spark than thousands of literals.
    return F.from_json(F.lit(json.dumps([row["item"] for row in best.collect()])), "array<string>")


def _ranked(users: DataFrame, user: str, items: Column, top: int) -> DataFrame:
    exploded = users.select(as_text(users, user).alias("user"), F.posexplode(F.slice(items, 1, top)))
    return exploded.select("user", F.col("col").alias("item"), (F.col("pos") + 1).alias("rank"))


def _search_by_factors(items_folder: str, top: int, columns: Columns) -> SearchResults:
    """Search with the users' ALS factors. A user who has none gets the most popular items."""
    import torch

    from rec_spark.serving.search import Searcher

    searcher = Searcher(items_folder, torch.device("cpu"))
    width = searcher.parts[0].vectors.shape[1]
    has_factors = columns[_FACTORS].is_valid().to_numpy(zero_copy_only=False)
    vectors = np.zeros((len(has_factors), width), np.float32)
    vectors[has_factors] = columns[_FACTORS].flatten().to_numpy().reshape(-1, width)
    return searcher.search(vectors, top, seen=columns[SEEN], by_popularity=~has_factors)


def _fit_als(events: Events, *, width: int, folder: str) -> DataFrame:
    """Fit Spark's implicit ALS, store the items' factors in `folder`, and return the users' factors."""
    from pyspark.ml.recommendation import ALS

    user, item, weight = events.user, events.item, events.weight
    # ALS scales an id's penalty by its number of positive ratings, so the equations of an id with none can be singular.
    rows = events.frame.where(weight.cast("float") > 0)

    def with_integer_ids(name: str) -> DataFrame:
        """Number the distinct values of a column, because ALS accepts only integer ids."""
        counts = (
            rows.groupBy(as_text(rows, name).alias("key"))
            .agg(F.count("*").alias("count"), F.sum(weight).alias(SHARE))
            .dropna()
        )
        order = [F.desc("count"), F.shiftrightunsigned(F.xxhash64("key"), 1), F.col("key")]
        ids = numbered(counts, order=order, scratch=f"{folder}-ids{int(name == item)}")
        return ids.select("key", F.col("number").cast("int").alias("id"), SHARE)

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
