"""What the counted sources of candidates know: each query's own items, and the items that occur together."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.lake.columns import column
from rec_spark.past.events import Events

# Only this many of a user's items are paired, so a bot adds no more pairs than anyone else.
_ITEMS_PAIRED = 30
_NEIGHBOURS = 30
# A pair of rare items has a high cosine by chance. This many imaginary users have neither of the two.
_SHRINKAGE = 10


def taken_items(events: Events, *, end: int, half_life: float) -> DataFrame:
    """Return `user`, `item`, `weight` and `rank`. The weight counts the pair's events, and older ones count less."""
    age = (end - F.unix_micros(column(str(events.time)))) / 1e6
    pairs = events.frame.groupBy(events.user_text.alias("user"), events.item_text.alias("item")).agg(
        # Rounding makes the sum the same in whatever order Spark adds it up.
        F.sum(F.pow(0.5, age / half_life)).cast("float").cast("double").alias("weight")
    )
    return with_rank(pairs.dropna(), "user", "item", F.col("weight"))


def neighbours(taken: DataFrame) -> DataFrame:
    """Return `item`, `neighbour`, `similarity` and `rank`, by the cosine of the sets of users who have the two."""
    baskets = taken.where(F.col("rank") <= _ITEMS_PAIRED)
    users = baskets.groupBy("item").agg(F.count("*").alias("users"))
    items = baskets.groupBy("user").agg(F.collect_list("item").alias("items"))
    pairs = items.select(F.explode("items").alias("item"), "items").select(
        "item", F.explode("items").alias("neighbour")
    )
    together = pairs.where(F.col("item") != F.col("neighbour")).groupBy("item", "neighbour").count()
    together = together.join(users, "item", "inner").join(
        users.toDF("neighbour", "neighbour_users"), "neighbour", "inner"
    )
    cosine = F.col("count") / (F.sqrt(F.col("users") * F.col("neighbour_users")) + _SHRINKAGE)
    similar = together.select("item", "neighbour", cosine.alias("similarity"))
    return with_rank(similar, "item", "neighbour", F.col("similarity")).where(F.col("rank") <= _NEIGHBOURS)


def with_rank(pairs: DataFrame, key: str, value: str, score: Column) -> DataFrame:
    return pairs.withColumn(
        "rank", F.row_number().over(Window.partitionBy(key).orderBy(score.desc(), F.xxhash64(value)))
    )


def as_lists(ranked: DataFrame, key: str, names: list[str], *, top: int) -> DataFrame:
    """Return `key`, and for each of `names` a list of its values in the rows of the `top` ranks, best first."""
    rows = F.sort_array(F.collect_list(F.struct("rank", *names)))
    return ranked.where(F.col("rank") <= top).groupBy(key).agg(*(rows.getField(name).alias(name) for name in names))
