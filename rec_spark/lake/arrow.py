"""Running our Arrow code over a frame's partitions."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.columns import column

_ROWS, _BYTES = 200_000, 64 * 2**20


def with_positional_names(frame: DataFrame, columns: Iterable[str | Column]) -> DataFrame:
    """The columns under generated names, since `mapInArrow` trips over a dot in one."""
    chosen = [column(name) if isinstance(name, str) else name for name in columns]
    return frame.select(*(value.alias(f"c{place}") for place, value in enumerate(chosen)))


def joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def large_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Spark sends 10,000 rows at a time. In larger batches more ids repeat, and each is looked up once."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= _ROWS or size >= _BYTES:
            yield joined(held)
            held, rows, size = [], 0, 0
    if rows:
        yield joined(held)


def whole_lists(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Batches that end where a list does, with their lists' lengths. They are sorted by the last column."""
    rest: list[pa.RecordBatch] = []
    for batch in large_batches(batches):
        rows = joined([*rest, batch])
        starts = np.concatenate([[0], np.flatnonzero(np.diff(rows.columns[-1].to_numpy())) + 1])
        rest = [rows.slice(starts[-1])]
        if len(starts) > 1:
            yield rows.slice(0, starts[-1]), np.diff(starts)
    if rest:
        yield rest[0], np.array([rest[0].num_rows])


def task_count(frame: DataFrame) -> int:
    tasks = frame.sparkSession.conf.get("spark.sql.shuffle.partitions") or ""
    return int(tasks) if tasks.isdigit() else 200


def repartition_evenly(frame: DataFrame) -> DataFrame:
    """Spark sizes its tasks by bytes, and would leave heavy work on few rows to one core."""
    return frame.repartition(task_count(frame))


def sorted_by_key(frame: DataFrame, *then: str) -> DataFrame:
    """Rows with the same last column together, as `whole_lists` needs them."""
    return frame.repartition(frame.columns[-1]).sortWithinPartitions(frame.columns[-1], *then)


def totals_batch(totals: np.ndarray) -> pa.RecordBatch:
    """A task's totals, as rows of `TOTALS` for `summed`."""
    places = np.flatnonzero(totals)
    return pa.record_batch([pa.array(places), pa.array(totals[places])], ["place", "value"])


TOTALS = "place long, value double"


def summed(totals: DataFrame, size: int) -> np.ndarray:
    """All the tasks' totals, added up. What the driver collects is bounded by `size`."""
    sums = totals.groupBy("place").agg(F.sum("value").alias("value")).toArrow()
    result = np.zeros(size)
    result[sums["place"].to_numpy()] = sums["value"].to_numpy()
    return result
