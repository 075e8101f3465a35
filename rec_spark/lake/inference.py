"""A trained model over a frame. Each worker loads it once, and maps its tables from the host's one copy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StructType

from rec_spark.bundle.manifest import Bundle
from rec_spark.features.encoder import columns_of
from rec_spark.lake.arrow import TOTALS, by_position, large_batches, summed, totals_batch, whole_lists
from rec_spark.lake.columns import column
from rec_spark.metrics import Metrics
from rec_spark.serving.runtime import Runtime

if TYPE_CHECKING:
    from rec_spark.serving.scorer import Scorer


def with_scores(
    frame: DataFrame,
    inputs: dict[str, Column],
    bundle: Bundle,
    runtime: Runtime,
    *,
    keep: Sequence[str],
    name: str,
    skip: Column,
) -> DataFrame:
    """The columns `keep`, and the score of `inputs` as `name`, which is null where `skip` holds."""
    narrowed = by_position(frame, [*inputs.values(), skip, *keep])
    schema = StructType(narrowed.schema.fields[len(inputs) + 1 :]).add("score", DoubleType())
    return narrowed.mapInArrow(partial(_score, bundle, runtime, list(inputs)), schema).toDF(*keep, name)


def measure(
    frame: DataFrame,
    names: list[str],
    bundles: Sequence[Bundle],
    metrics: Metrics,
    *,
    label: Column,
    baseline: Column,
    list_key: Column | None,
) -> list[dict[str, float]]:
    """The metrics of each bundle over the whole frame, then those of the scores in `baseline`."""
    rows = by_position(
        frame, [*map(column, names), label.cast("float"), baseline, F.lit(0) if list_key is None else list_key]
    )
    if list_key is not None:
        rows = rows.repartition(rows.columns[-1]).sortWithinPartitions(rows.columns[-1])

    def add_up(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = np.zeros((len(bundles) + 1, metrics.size))
        for batch, lengths in whole_lists(batches) if in_lists else ((batch, None) for batch in large_batches(batches)):
            labels, trivial = (values.to_numpy() for values in batch.columns[-3:-1])
            scores = [_scorer(bundle, Runtime()).logits(columns_of(batch, names)) for bundle in bundles]
            for own_totals, own_scores in zip(totals, [*scores, trivial], strict=True):
                metrics.add(own_totals, own_scores, labels, lengths)
        yield totals_batch(totals.ravel())

    in_lists = list_key is not None
    totals = summed(rows.mapInArrow(add_up, TOTALS), (len(bundles) + 1) * metrics.size)
    return [metrics.summarize(own) for own in totals.reshape(-1, metrics.size)]


def _score(
    bundle: Bundle, runtime: Runtime, names: list[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in large_batches(batches):
        scores = _scorer(bundle, runtime).scores(columns_of(batch, names))
        kept = slice(len(names) + 1, None)
        scores = pc.if_else(batch.columns[len(names)], pa.scalar(None, pa.float64()), scores)
        yield pa.record_batch([*batch.columns[kept], scores], [*batch.schema.names[kept], "score"])


def _scorer(bundle: Bundle, runtime: Runtime) -> "Scorer":
    # Only workers pay for importing torch.
    import torch

    from rec_spark.serving.scorer import shared_scorer

    task = TaskContext.get()
    granted = task.resources().get("gpu") if task else None
    if granted and runtime.device in ("auto", "cuda") and torch.cuda.device_count() > 1:
        runtime = replace(runtime, device=f"cuda:{granted.addresses[0]}")
    return shared_scorer(bundle, runtime)
