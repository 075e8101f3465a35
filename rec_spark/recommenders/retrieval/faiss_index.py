"""Building a FAISS index of a catalogue on Spark, and tuning its number of probes."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.shards import map_groups
from rec_spark.lake.workers import Workers
from rec_spark.recommenders.stored import read_catalogue
from rec_spark.serving.items import FaissIndex, ItemShard, SearchResults

if TYPE_CHECKING:
    from rec_spark.serving.retrieval import CatalogueScorer

# The number of probes is tuned on a sample of the queries, so the target has a margin over the intended recall of 95%.
_TARGET_RECALL = 0.97
_SAMPLE_SIZE = 500
_INITIAL_PROBES = 4
# A shard has about 500 inverted lists. Once all are probed, only ties can differ from the exact search.
_MAX_PROBES = 512
# The suffix of a small file beside the items' folder, which names the folder of their finished index.
_INDEX_POINTER = "-faiss.current"


def faiss_index(queries: DataFrame, model: WorkerModel, *, top: int) -> tuple[FaissIndex, float]:
    """Return an index of the model's items with the fewest probes that reach the target recall, and its recall.

    The index is built on first use and then reused. The number of probes is tuned on every call.
    """
    if find_spec("faiss") is None:
        raise RecSparkError("--index faiss needs FAISS. Install rec_spark's `faiss` extra.")
    items_folder = str(model.bundle.items)
    names = queries.columns
    # Grouping by a constant brings the whole sample to one task.
    rows = with_positional_names(queries, [*names, F.lit(0)])
    sample = rows.orderBy(F.xxhash64(rows.columns[0])).limit(_SAMPLE_SIZE)
    workers = model.workers(queries.sparkSession)

    def columns_in(table: pa.Table) -> Columns:
        return columns_of(table.combine_chunks().to_batches()[0], names)

    def compute_weights(table: pa.Table) -> pa.Table:
        from rec_spark.serving.approximate import dimension_weights

        return pa.table({"weights": [dimension_weights(model().query_vectors(columns_in(table))).tolist()]})

    def tune_probes(folder: str, table: pa.Table) -> pa.Table:
        probes, recall = _fewest_probes(model(), columns_in(table), top, FaissIndex(folder, _INITIAL_PROBES))
        return pa.table({"probes": [probes], "recall": [recall]})

    folder = _published_index(items_folder)
    if folder is None:
        weight_rows = map_groups(sample, compute_weights, "weights array<double>", workers=workers).collect()
        if not weight_rows:
            # There are no queries, so no index is needed.
            return FaissIndex(items_folder, _INITIAL_PROBES), 1.0
        folder = _build_index(
            queries.sparkSession, items_folder, np.array(weight_rows[0]["weights"], np.float32), workers
        )
    tuned = map_groups(sample, partial(tune_probes, folder), "probes long, recall double", workers=workers).collect()
    probes, recall = tuned[0] if tuned else (_INITIAL_PROBES, 1.0)
    return FaissIndex(folder, probes), recall


def _build_index(spark: SparkSession, items_folder: str, weights: np.ndarray, workers: Workers) -> str:
    """Index each shard of the items in a task of its own, publish the result, and return the folder to use."""
    shard_numbers = read_catalogue(items_folder).parts
    # An index depends on the queries, so two commands must not mix their files in one folder.
    draft = f"{items_folder}-faiss-{uuid.uuid4().hex[:12]}"

    def index_shards(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from rec_spark.serving.approximate import write_index

        for batch in batches:
            for index in batch["id"].to_pylist():
                write_index(ItemShard(storage.local_copy(items_folder), shard_numbers[index]), draft, weights)
            yield batch

    task_per_shard = spark.range(len(shard_numbers), numPartitions=len(shard_numbers))
    try:
        workers.map(task_per_shard, index_shards, "id long").collect()
    except BaseException:
        storage.remove(draft)
        raise
    return _publish_index(items_folder, draft)


def _published_index(items_folder: str) -> str | None:
    """Return the folder of the items' finished index, or None if there is none."""
    pointer = items_folder + _INDEX_POINTER
    return items_folder + storage.read_bytes(pointer).decode() if storage.exists(pointer) else None


def _publish_index(items_folder: str, draft: str) -> str:
    """Make a finished draft the items' index, unless another command published first. Return the folder to use."""
    if published := _published_index(items_folder):
        storage.remove(draft)
        return published
    with storage.atomic_write(items_folder + _INDEX_POINTER) as file:
        file.write(draft.removeprefix(items_folder).encode())
    return draft


def _fewest_probes(model: "CatalogueScorer", columns: Columns, top: int, index: FaissIndex) -> tuple[int, float]:
    """Raise the number of probes until the search reaches the target recall. Return that number and the recall."""

    def query_item_pairs(results: SearchResults) -> set[tuple[int, object]]:
        return set(zip(results.queries.tolist(), results.ids.to_pylist(), strict=True))

    exact = query_item_pairs(model.best_items(columns, top))
    if not exact:
        return index.probes, 1.0
    while True:
        approximate = query_item_pairs(model.best_items(columns, top, approximate=index))
        recall = len(exact & approximate) / len(exact)
        if recall >= _TARGET_RECALL or index.probes > _MAX_PROBES:
            return index.probes, recall
        index = replace(index, probes=index.probes * 3 // 2)
