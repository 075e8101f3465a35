"""Work on a frame in parts that each fit in one task: write it as shards, or number its rows."""

from collections.abc import Callable, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.lake.parquet import materialized


def write_shards(
    rows: DataFrame, write: Callable[[int, pa.Table], bool | None], *, tasks: int | None = None
) -> tuple[int, ...]:
    """Call `write` with each shard's number, which is the last column, and its rows in the other columns.

    Return the numbers of the shards that were written. `write` returns False for one that it has left out.
    """
    number_column = rows.columns[-1]

    def write_shard(shard: pa.Table) -> pa.Table:
        number = shard[number_column][0].as_py()
        is_written = write(number, shard.drop_columns([number_column]).combine_chunks()) is not False
        return pa.table({"number": pa.array([number] if is_written else [], pa.int64())})

    shards = (rows.repartition(tasks, number_column) if tasks else rows).groupBy(number_column)
    return tuple(sorted(number for (number,) in shards.applyInArrow(write_shard, "number long").collect()))


def numbered(frame: DataFrame, *, within: Sequence[str] = (), order: Sequence[Column], scratch: str) -> DataFrame:
    """Add `number`, which counts from 0 within each group. No task sorts more than its own range of the rows."""
    blocks = materialized(frame.orderBy(*within, *order).withColumn("block", F.spark_partition_id()), scratch)
    so_far = Window.partitionBy(*within).orderBy("block").rowsBetween(Window.unboundedPreceding, 0)
    sizes = blocks.groupBy(*within, "block").agg(F.count("*").alias("size"))
    starts = sizes.select(*within, "block", (F.sum("size").over(so_far) - F.col("size")).alias("start"))
    number = F.col("start") + F.row_number().over(Window.partitionBy(*within, "block").orderBy(*order)) - 1
    return blocks.join(starts, [*within, "block"], "inner").select(*frame.columns, number.alias("number"))
