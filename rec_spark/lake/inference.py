"""Run a trained model over a frame.

Each worker loads the model once, and memory-maps its embedding tables from the one copy on its host.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from rec_spark import storage
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.installation import is_serverless
from rec_spark.lake.arrow import (
    TOTALS,
    collect_totals,
    large_batches,
    sorted_by_key,
    totals_batch,
    whole_lists,
    with_positional_names,
)
from rec_spark.lake.gpus import device_of_task, max_gpu_tasks
from rec_spark.lake.tasks import ArrowRows, named_columns
from rec_spark.lake.workers import Workers
from rec_spark.records import Record
from rec_spark.serving.runtime import Runtime

Files = TypeVar("Files", bound=Record)
AddTotals = Callable[[np.ndarray, Columns, np.ndarray | None], None]
# A serverless worker has 1 GB, of which torch takes 0.6 and the batches most of the rest.
_MOST_BYTES_ON_SERVERLESS = 64 * 2**20
_LIST_KEY = "_rec_spark_sorted_by"


@dataclass(frozen=True)
class WorkerModel(Generic[Files]):
    """A model that a worker can load. The driver never imports its class, and so needs no torch."""

    kind: str
    """The import path of a class that takes a bundle and a runtime."""
    bundle: Files
    runtime: Runtime
    has_light_imports: bool = True
    """Whether it needs no large library but torch. With neuralforecast or transformers, a process starts at 0.9 GB."""

    def __call__(self) -> Any:
        task = TaskContext.get()
        runtime = replace(self.runtime, device=device_of_task(task, self.runtime.device)) if task else self.runtime
        if runtime.device.startswith("cuda"):
            _move_to_gpu(runtime.device)
        return _loaded(self.kind, self.bundle, runtime)

    def workers(self, spark: SparkSession) -> Workers:
        """Return the processes that are to run this model."""
        if not is_serverless():
            return Workers(max_gpu_tasks(spark, self.runtime.device))
        folders = _folders_in(self.bundle.model_dump())
        # Its workers have no GPU.
        fits = self.has_light_imports and not self.runtime.device.startswith("cuda")
        return Workers(on_driver=not fits or sum(map(storage.size, folders)) > _MOST_BYTES_ON_SERVERLESS)


def _folders_in(fields: object) -> Iterator[str]:
    if isinstance(fields, str):
        yield fields
    elif isinstance(fields, dict | tuple):
        for value in fields.values() if isinstance(fields, dict) else fields:
            yield from _folders_in(value)


@lru_cache(maxsize=3)
def _loaded(kind: str, bundle: Record, runtime: Runtime) -> Any:
    return resolve_name(kind)(bundle, runtime)


@lru_cache(maxsize=1)
def _move_to_gpu(device: str) -> None:
    """Free the models on the worker's last GPU. Spark reuses a worker for tasks that have other GPUs."""
    import torch

    _loaded.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def with_predictions(
    frame: DataFrame,
    inputs: Mapping[str, Column | str],
    predict: Callable[[Columns], Sequence[np.ndarray | pa.Array]],
    *,
    keep: Sequence[str],
    added: Sequence[StructField],
    skip: Column | None = None,
    workers: Workers,
) -> DataFrame:
    """Return the columns `keep`, and the columns `added` that `predict` computes. These are null where `skip` is true.

    An input that is given as a `str` names an unchanged column of the frame. If that column is also kept, it is sent to
    the Python worker only once.
    """
    input_names = list(inputs)
    kept_inputs = {name: value for name, value in inputs.items() if isinstance(value, str) and value in keep}
    sent_names = [name for name in inputs if name not in kept_inputs]
    is_skipped = F.lit(False) if skip is None else skip
    sent = with_positional_names(frame, [*(inputs[name] for name in sent_names), is_skipped, *keep])

    _, *kept_fields = sent.schema.fields[len(sent_names) :]
    added_fields = [StructField(f"new{index}", field.dataType) for index, field in enumerate(added)]
    schema = StructType([*kept_fields, *added_fields])
    result_names = schema.names

    def predict_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in large_batches(batches):
            skipped, *kept = batch.columns[len(sent_names) :]
            kept_by_name = dict(zip(keep, kept, strict=True))
            columns = {name: kept_by_name[kept_name] for name, kept_name in kept_inputs.items()}
            columns.update(columns_of(batch, sent_names))
            predictions = predict({name: columns[name] for name in input_names})
            masked = [pc.if_else(skipped, pa.scalar(None), prediction) for prediction in predictions]
            yield pa.record_batch([*kept, *masked], result_names)

    return workers.map(sent, predict_batches, schema).toDF(*keep, *(field.name for field in added))


def sum_totals(
    frame: DataFrame,
    inputs: Mapping[str, Column | str],
    add: AddTotals,
    *,
    shape: tuple[int, int],
    workers: Workers,
    list_key: Column | None = None,
) -> np.ndarray:
    """Accumulate an array of totals over the whole frame.

    `add(totals, columns, lengths)` adds one batch to a task's totals. With `list_key`, a batch holds whole lists, and
    `lengths` has their lengths. Otherwise it is None.
    """
    if list_key is None:
        return sum_task_totals(ArrowRows.of_frame(frame, inputs), add, shape=shape, workers=workers)
    rows = sorted_by_key(with_positional_names(frame, [*inputs.values(), list_key]))
    named = ArrowRows.of_frame(rows, dict(zip([*inputs, _LIST_KEY], rows.columns, strict=True)))
    return sum_task_totals(named, add, shape=shape, workers=workers, has_lists=True)


def sum_task_totals(
    rows: ArrowRows, add: AddTotals, *, shape: tuple[int, int], workers: Workers, has_lists: bool = False
) -> np.ndarray:
    """Do as `sum_totals` does. Rows that form lists must be sorted by their last column."""

    def task_totals(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = np.zeros(shape)
        if has_lists:
            for batch, lengths in whole_lists(batches):
                add(totals, named_columns(batch), lengths)
        else:
            for batch in large_batches(batches):
                add(totals, named_columns(batch), None)
        yield totals_batch(totals.ravel())

    return collect_totals(workers.apply(rows, task_totals).frame(TOTALS), shape[0] * shape[1]).reshape(shape)
