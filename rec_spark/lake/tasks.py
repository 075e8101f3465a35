"""Rows in Arrow, inside Spark's tasks. Where a task can read its own files, the rows never enter the JVM."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from rec_spark.lake.arrow import map_batches, with_positional_names
from rec_spark.lake.blocks import SLICES, rejoined, sliced
from rec_spark.lake.read_ahead import BatchFunction
from rec_spark.lake.spark_versions import from_arrow_table, to_arrow_table

Read = Callable[[], Iterable[pa.RecordBatch]]
"""Reads one piece of a file. It is sent to a task, so it holds only the piece's description."""

BYTES_PER_TASK = 64 * 2**20
SMALL_BYTES = 8 * 2**20
"""Files of up to this size in all are read in the driver's process, sooner than a worker would start."""


# Up to here, Spark is given the rows themselves, which spares each of its queries a worker.
_TINY_BYTES = 2**18
_BYTES_PER_ID = 64


@dataclass(frozen=True)
class ArrowRows:
    """Batches of named columns, and the steps that a task takes on them. Nothing runs until a result is asked for."""

    spark: SparkSession
    inputs: DataFrame | Sequence[Sequence[Read]]
    """A frame, or for each task the pieces that it reads."""
    steps: tuple[BatchFunction, ...] = ()
    is_small: bool = False
    """Whether results are computed in the driver's process, as one task."""
    size: int = 0
    """The bytes of all the pieces."""

    @classmethod
    def of_frame(cls, frame: DataFrame, columns: Mapping[str, Column | str] | None = None) -> "ArrowRows":
        """Take all of a frame's columns, or these values under these names."""
        columns = {name: name for name in frame.columns} if columns is None else columns
        rows = cls(frame.sparkSession, with_positional_names(frame, columns.values()))
        return rows.each(partial(renamed, names=list(columns)))

    @classmethod
    def of_pieces(cls, spark: SparkSession, pieces: Sequence[tuple[Read, int]]) -> "ArrowRows":
        """Deal pieces out in their order, by their sizes in bytes."""
        tasks: list[list[Read]] = [[]]
        task_bytes = 0
        for read, size in pieces:
            if tasks[-1] and task_bytes + size > BYTES_PER_TASK:
                tasks.append([])
                task_bytes = 0
            tasks[-1].append(read)
            task_bytes += size
        total = sum(size for _, size in pieces)
        return cls(spark, tasks, is_small=total <= SMALL_BYTES, size=total)

    def then(self, step: BatchFunction) -> "ArrowRows":
        """Add a step that takes all of a task's batches."""
        return replace(self, steps=(*self.steps, step))

    def each(self, function: Callable[[pa.RecordBatch], pa.RecordBatch]) -> "ArrowRows":
        return self.then(partial(map, function))

    def frame(self, schema: StructType | str) -> DataFrame:
        """Hand the batches to Spark. Their columns are those of `schema`, in its order."""
        if isinstance(schema, str):
            names, types = zip(*(field.split() for field in schema.split(", ")), strict=True)
            positional: StructType | str = ", ".join(f"r{index} {each}" for index, each in enumerate(types))
        else:
            names = tuple(schema.names)
            positional = StructType([StructField(f"r{index}", field.dataType) for index, field in enumerate(schema)])
        steps = self.each(partial(renamed, names=[f"r{index}" for index in range(len(names))])).steps
        if isinstance(self.inputs, DataFrame):
            return map_batches(self.inputs, partial(_through, steps), positional).toDF(*names)
        task_count = len(self.inputs)
        is_tiny = self.is_small and task_count == 1 and self.size <= _TINY_BYTES
        if (
            is_tiny
            and isinstance(positional, StructType)
            and (batches := list(replace(self, steps=steps)._batches_here()))
        ):
            return from_arrow_table(self.spark, pa.Table.from_batches(batches), positional).toDF(*names)
        # Spark judges the frame's size by that of this range, and would broadcast a large file if it seemed small.
        stride = self.size // task_count // _BYTES_PER_ID + 1 if isinstance(positional, StructType) else 1
        ids = self.spark.range(task_count * stride, numPartitions=task_count).where(F.col("id") % stride == 0)
        tasks = ids.select((F.col("id") / stride).cast("long").alias("id"))
        return tasks.mapInArrow(partial(_through, (partial(_read_tasks, self.inputs), *steps)), positional).toDF(*names)

    def results(self, summarize: Callable[[Iterable[pa.RecordBatch]], Any]) -> list[Any]:
        """Run every task, and return in their order what `summarize` makes of each one's batches, through JSON.

        Spark takes the result of one attempt of each task, whatever it retries or runs twice.
        """
        if self.is_small:
            return [json.loads(json.dumps(summarize(self._batches_here())))]
        texts = self.then(lambda batches: [pa.record_batch([[json.dumps(summarize(batches))]], ["result"])])
        return [json.loads(text) for (text,) in texts.frame("result string").collect()]

    def collected(self, schema: StructType, *, most_rows: int) -> pa.Table:
        """Bring a bounded sample to the driver."""
        if self.is_small:
            return pa.Table.from_batches(self.head(most_rows))
        return to_arrow_table(with_positional_names(self.frame(schema), schema.names).limit(most_rows))

    def shuffled(self, task_count: int) -> "ArrowRows":
        """Bring each bucket's blocks together, as `blocks_by_bucket` needs them."""
        if self.is_small:
            return self.then(partial(sorted_batches, by=["bucket"]))
        slices = self.then(lambda batches: sliced(batches, first_position=task_number() << 32)).frame(SLICES)
        by_bucket = slices.repartition(task_count, "bucket").sortWithinPartitions("bucket", "position")
        return ArrowRows.of_frame(by_bucket).then(rejoined)

    def head(self, count: int) -> list[pa.RecordBatch]:
        """Return the first rows, computed in the driver's process."""
        if isinstance(self.inputs, DataFrame):
            return list(replace(self, inputs=self.inputs.limit(count))._batches_here())
        batches = []
        for batch in self._batches_here():
            batches.append(batch.slice(0, count))
            if (count := count - batch.num_rows) <= 0:
                break
        return batches

    def _batches_here(self) -> Iterable[pa.RecordBatch]:
        if isinstance(self.inputs, DataFrame):
            return _through(self.steps, to_arrow_table(self.inputs).to_batches())
        return _through(self.steps, (batch for task in self.inputs for read in task for batch in read()))


def task_number() -> int:
    task = TaskContext.get()
    return task.partitionId() if task else 0


def renamed(batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    return pa.record_batch(batch.columns, list(names))


def batch_of(columns: Mapping[str, pa.Array | np.ndarray]) -> pa.RecordBatch:
    return pa.record_batch(list(columns.values()), list(columns))


def named_columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def sorted_batches(batches: Iterable[pa.RecordBatch], *, by: Sequence[str]) -> list[pa.RecordBatch]:
    """Sort all the rows in memory."""
    batches = list(batches)
    return pa.Table.from_batches(batches).sort_by([(name, "ascending") for name in by]).to_batches() if batches else []


def _through(steps: Sequence[BatchFunction], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for step in steps:
        batches = step(batches)
    yield from batches


def _read_tasks(tasks: Sequence[Sequence[Read]], numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for number in [number for batch in numbers for number in batch["id"].to_pylist()]:
        for read in tasks[number]:
            yield from read()
