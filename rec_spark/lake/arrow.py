"""Helpers for running Arrow code over a frame's partitions with `mapInArrow`."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from rec_spark.lake.columns import column
from rec_spark.lake.read_ahead import BatchFunction, reading_ahead_when_blocked
from rec_spark.lake.spark_versions import to_arrow_table

TOTALS = "position long, value double"
"""The schema of the batches that `totals_batch` makes."""


SHORT_ROWS = {"spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1)}
"""The setting for rows of ids and numbers. It stops Spark from measuring every column of a batch after each row."""

_LARGE_BATCH_ROWS = 100_000
_LARGE_BATCH_BYTES = 64 * 2**20


def map_batches(frame: DataFrame, function: BatchFunction, schema: StructType | str) -> DataFrame:
    """Call `mapInArrow` with a function whose input and output can both be large."""
    return frame.mapInArrow(reading_ahead_when_blocked(function), schema)


def with_positional_names(frame: DataFrame, columns: Iterable[str | Column]) -> DataFrame:
    """Select the columns as `c0`, `c1` and so on, since `mapInArrow` fails on a name with a dot."""
    chosen = [column(name) if isinstance(name, str) else name for name in columns]
    return frame.select(*(value.alias(f"c{index}") for index, value in enumerate(chosen)))


def concatenated(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def large_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Merge Spark's batches of 10,000 rows. In a larger batch more ids repeat, and each is looked up only once."""
    pending: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for batch in batches:
        pending.append(batch)
        row_count += batch.num_rows
        byte_count += batch.nbytes
        if row_count >= _LARGE_BATCH_ROWS or byte_count >= _LARGE_BATCH_BYTES:
            yield concatenated(pending)
            pending = []
            row_count = byte_count = 0
    if row_count:
        yield concatenated(pending)


def whole_lists(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield batches that never cut a list in two, each with the lengths of its lists.

    The last column is the list's key, and the rows must be sorted by it.
    """
    last_list: pa.RecordBatch | None = None
    for batch in large_batches(batches):
        rows = batch if last_list is None else concatenated([last_list, batch])
        keys = rows.columns[-1].to_numpy()
        starts = np.concatenate([[0], np.flatnonzero(np.diff(keys)) + 1])
        # The last list may continue in the next batch, so it is held back.
        last_list = rows.slice(starts[-1])
        if len(starts) > 1:
            yield rows.slice(0, starts[-1]), np.diff(starts)
    if last_list is not None:
        yield last_list, np.array([last_list.num_rows])


def task_count(frame: DataFrame) -> int:
    tasks = frame.sparkSession.conf.get("spark.sql.shuffle.partitions") or ""
    return int(tasks) if tasks.isdigit() else 200


def repartition_evenly(frame: DataFrame) -> DataFrame:
    """Spread the rows over all tasks. Spark sizes tasks by bytes, and would leave a few costly rows to one core."""
    return frame.repartition(task_count(frame))


def sorted_by_key(frame: DataFrame, *then: str) -> DataFrame:
    """Partition and sort the rows by their last column, as `whole_lists` needs them."""
    key = frame.columns[-1]
    return frame.repartition(key).sortWithinPartitions(key, *then)


def totals_batch(totals: np.ndarray) -> pa.RecordBatch:
    """Return one task's non-zero totals as rows of `TOTALS`, for `collect_totals` to add up."""
    positions = np.flatnonzero(totals)
    return pa.record_batch([pa.array(positions), pa.array(totals[positions])], ["position", "value"])


def collect_totals(totals: DataFrame, size: int) -> np.ndarray:
    """Add up the totals of all tasks. The driver collects at most `size` rows."""
    sums = to_arrow_table(totals.groupBy("position").agg(F.sum("value").alias("value")))
    result = np.zeros(size)
    result[sums["position"].to_numpy()] = sums["value"].to_numpy()
    return result
