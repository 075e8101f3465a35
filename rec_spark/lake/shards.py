"""Work on a frame in parts that each fit in one task: write it as shards, or number its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.lake.parquet import materialized
from rec_spark.lake.workers import ALL_WORKERS, Workers


def map_groups(
    rows: DataFrame,
    function: Callable[[pa.Table], pa.Table],
    schema: str,
    *,
    tasks: int | None = None,
    workers: Workers = ALL_WORKERS,
) -> DataFrame:
    """Call `function` with all the rows that have each value of the last column, which is an integer."""

    def apply(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for _, pieces in groupby(_runs_of_one_key(batches), lambda piece: piece.columns[-1][0].as_py()):
            yield from function(pa.Table.from_batches(list(pieces)).combine_chunks()).to_batches()

    key = rows.columns[-1]
    dealt = rows.repartition(tasks, key) if tasks else rows.repartition(key)
    return workers.map(dealt.sortWithinPartitions(key), apply, schema)


def _runs_of_one_key(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in (batch for batch in batches if batch.num_rows):
        starts = np.flatnonzero(np.diff(batch.columns[-1].to_numpy())) + 1
        for start, stop in pairwise([0, *starts, batch.num_rows]):
            yield batch.slice(start, stop - start)


def write_shards(
    rows: DataFrame,
    write: Callable[[int, pa.Table], bool | None],
    *,
    tasks: int | None = None,
    workers: Workers = ALL_WORKERS,
) -> tuple[int, ...]:
    """Call `write` with each shard's number, which is the last column, and its rows in the other columns.

    Return the numbers of the shards that were written. `write` returns False for one that it has left out.
    """
    number_column = rows.columns[-1]

    def write_shard(shard: pa.Table) -> pa.Table:
        number = shard[number_column][0].as_py()
        is_written = write(number, shard.drop_columns([number_column])) is not False
        return pa.table({"number": pa.array([number] if is_written else [], pa.int64())})

    written = map_groups(rows, write_shard, "number long", tasks=tasks, workers=workers)
    return tuple(sorted(number for (number,) in written.collect()))


def numbered(frame: DataFrame, *, within: Sequence[str] = (), order: Sequence[Column], scratch: str) -> DataFrame:
    """Add `number`, which counts from 0 within each group. No task sorts more than its own range of the rows."""
    blocks = materialized(frame.orderBy(*within, *order).withColumn("block", F.spark_partition_id()), scratch)
    so_far = Window.partitionBy(*within).orderBy("block").rowsBetween(Window.unboundedPreceding, 0)
    sizes = blocks.groupBy(*within, "block").agg(F.count("*").alias("size"))
    starts = sizes.select(*within, "block", (F.sum("size").over(so_far) - F.col("size")).alias("start"))
    number = F.col("start") + F.row_number().over(Window.partitionBy(*within, "block").orderBy(*order)) - 1
    return blocks.join(starts, [*within, "block"], "inner").select(*frame.columns, number.alias("number"))
