"""A trained model over a frame. Each worker loads it once, and maps its tables from the host's one copy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from rec_spark.bundle.manifest import Bundle
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import (
    TOTALS,
    large_batches,
    sorted_by_key,
    summed,
    totals_batch,
    whole_lists,
    with_positional_names,
)
from rec_spark.lake.columns import column
from rec_spark.serving.runtime import Runtime


@dataclass(frozen=True)
class WorkerModel:
    """A model that a worker can load. The driver never imports its class, and so does without torch."""

    kind: str
    """The import path of a class that takes a bundle and a runtime."""
    bundle: Bundle
    runtime: Runtime

    def __call__(self) -> Any:
        import torch

        task, runtime = TaskContext.get(), self.runtime
        granted = task.resources().get("gpu") if task else None
        if granted and runtime.device in ("auto", "cuda") and torch.cuda.device_count() > 1:
            runtime = replace(runtime, device=f"cuda:{granted.addresses[0]}")
        return _loaded(self.kind, self.bundle, runtime)


@lru_cache(maxsize=3)
def _loaded(kind: str, bundle: Bundle, runtime: Runtime) -> Any:
    return resolve_name(kind)(bundle, runtime)


def with_predictions(
    frame: DataFrame,
    inputs: dict[str, Column],
    predict: Callable[[Columns], Sequence[np.ndarray | pa.Array]],
    *,
    keep: Sequence[str],
    added: Sequence[StructField],
    skip: Column | None = None,
) -> DataFrame:
    """The columns `keep`, and those that `predict` makes of `inputs`, which are null where `skip` holds."""
    # An input that is a kept column, unchanged, crosses to Python once.
    names = [name for name, value in inputs.items() if name not in keep or repr(value) != repr(column(name))]
    wanted = list(inputs)
    narrowed = with_positional_names(
        frame, [*map(inputs.__getitem__, names), F.lit(False) if skip is None else skip, *keep]
    )
    new = [StructField(f"new{place}", field.dataType) for place, field in enumerate(added)]
    schema = StructType([*narrowed.schema.fields[len(names) + 1 :], *new])
    result_names = schema.names

    def apply(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in large_batches(batches):
            skipped, *kept = batch.columns[len(names) :]
            columns = {**dict(zip(keep, kept, strict=True)), **columns_of(batch, names)}
            results = predict({name: columns[name] for name in wanted})
            made = [pc.if_else(skipped, pa.scalar(None), own) for own in results]
            yield pa.record_batch([*kept, *made], result_names)

    return narrowed.mapInArrow(apply, schema).toDF(*keep, *(field.name for field in added))


def sum_totals(
    frame: DataFrame,
    inputs: dict[str, Column],
    add: Callable[[np.ndarray, Columns, np.ndarray | None], None],
    *,
    shape: tuple[int, int],
    list_key: Column | None = None,
) -> np.ndarray:
    """Totals over the whole frame. `add` gets them, some rows, and with `list_key` the lengths of their lists."""
    names, in_lists = list(inputs), list_key is not None
    rows = with_positional_names(frame, [*inputs.values(), F.lit(0) if list_key is None else list_key])

    def over_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = np.zeros(shape)
        for batch, lengths in whole_lists(batches) if in_lists else ((batch, None) for batch in large_batches(batches)):
            add(totals, columns_of(batch, names), lengths)
        yield totals_batch(totals.ravel())

    totals = (sorted_by_key(rows) if in_lists else rows).mapInArrow(over_task, TOTALS)
    return summed(totals, shape[0] * shape[1]).reshape(shape)
