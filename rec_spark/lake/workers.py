"""The processes that apply a model to rows: Spark's Python workers, or the driver where they have too little memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from rec_spark import storage
from rec_spark.lake.data_files import in_tables, read_file, rows_of_files, write_file, write_files
from rec_spark.lake.read_ahead import BatchFunction
from rec_spark.lake.tasks import ArrowRows

_new_scratch: ContextVar[Callable[[], str]] = ContextVar("new_scratch")


@contextmanager
def scratch_for_driver(new_scratch: Callable[[], str]) -> Iterator[None]:
    """Say for this block how to name a folder through which the driver and the tasks pass rows."""
    token = _new_scratch.set(new_scratch)
    try:
        yield
    finally:
        _new_scratch.reset(token)


@dataclass(frozen=True)
class Workers:
    max_tasks: int | None = None
    """How many tasks may run at once, or None if Spark may choose."""
    on_driver: bool = False

    def apply(self, rows: ArrowRows, function: BatchFunction) -> ArrowRows:
        """Add a step that takes batches. One call may get those of several tasks, each task's in their order."""
        if self.on_driver:
            return _through_driver(rows, function)
        if self.max_tasks and isinstance(rows.inputs, DataFrame):
            rows = replace(rows, inputs=rows.inputs.coalesce(self.max_tasks))
        return rows.then(function)

    def map(self, frame: DataFrame, function: BatchFunction, schema: StructType | str) -> DataFrame:
        if self.on_driver and isinstance(schema, str):
            # Only with a parsed schema is Spark told the results' size. It would otherwise broadcast them.
            schema = frame.sparkSession.createDataFrame([], schema).schema
        return self.apply(ArrowRows.of_frame(frame), function).frame(schema)


ALL_WORKERS = Workers()


def _through_driver(rows: ArrowRows, function: BatchFunction) -> ArrowRows:
    """Stream the rows through files, so that the driver holds one at a time, and no query waits on a slow model."""
    folder = _new_scratch.get()()
    inputs = storage.join(folder, "inputs")
    try:
        batches: Iterable[pa.RecordBatch] = chain.from_iterable(
            read_file(file.path) for file in write_files(rows, inputs)
        )
        results = [write_file(folder, table) for table in in_tables(function(batches))]
    finally:
        storage.remove(inputs)
    return rows_of_files(rows.spark, results, None)
