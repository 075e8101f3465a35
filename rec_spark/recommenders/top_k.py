"""Each query's best items, on Spark."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import repartition_evenly, with_positional_names
from rec_spark.lake.inference import WorkerModel
from rec_spark.serving.items import FILE_NAME, Catalogue, FaissIndex, ItemShard, SearchResults

if TYPE_CHECKING:
    from rec_spark.serving.recommender import RecommenderPredictor

RECOMMENDER = "rec_spark.serving.recommender:Recommender"
# A worker holds this many results at once, and the vectors of their queries.
_RESULTS_AT_ONCE = 200_000
# The search is tuned on a sample, with a margin over the 95% that it is meant to keep.
_RECALL, _SAMPLE = 0.97, 500
_INDEX_POINTER = "-faiss.current"


def read_catalogue(folder: str) -> Catalogue:
    return Catalogue.read(storage.join(folder, FILE_NAME))


def top_k_frame(
    queries: DataFrame, find: Callable[[Columns], SearchResults], catalogue: Catalogue, *, top: int, keep: Sequence[str]
) -> DataFrame:
    """A row for each item that `find` gives a query: the query's columns `keep`, the item's id, `rank` and `score`."""
    names, step = queries.columns, max(_RESULTS_AT_ONCE // top, 1)
    types = [queries.schema[name].dataType.simpleString() for name in keep] + [catalogue.id_type, "int", "double"]
    results = [f"r{place}" for place in range(len(types))]

    def search(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for start in range(0, batch.num_rows, step):
                columns = columns_of(batch.slice(start, step), names)
                found = find(columns)
                kept = [columns[name].take(found.queries) for name in keep]
                yield pa.record_batch(
                    [*kept, found.ids, found.ranks.astype(np.int32), found.scores.astype(float)], results
                )

    spread = repartition_evenly(with_positional_names(queries, names))
    schema = ", ".join(f"{name} {kind}" for name, kind in zip(results, types, strict=True))
    return spread.mapInArrow(search, schema).toDF(*keep, catalogue.column, "rank", "score")


def faiss_index(queries: DataFrame, model: WorkerModel, *, top: int) -> tuple[FaissIndex, float]:
    """An index of the model's items, with as few probes as keep the recall, and that recall. It is built once."""
    if find_spec("faiss") is None:
        raise RecSparkError("--index faiss needs FAISS. Install rec_spark's `faiss` extra.")
    items, names = str(model.bundle.items), queries.columns
    catalogue = read_catalogue(items)
    rows = with_positional_names(queries, [*names, F.lit(0)])
    sample = rows.orderBy(F.xxhash64("c0")).limit(_SAMPLE).groupBy(rows.columns[-1])

    def columns_in(table: pa.Table) -> Columns:
        return columns_of(table.combine_chunks().to_batches()[0], names)

    def weigh(table: pa.Table) -> pa.Table:
        from rec_spark.serving.approximate import weights_in

        return pa.table({"weights": [weights_in(model().query_vectors(columns_in(table))).tolist()]})

    def build(folder: str, weights: np.ndarray, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from rec_spark.serving.approximate import write_index

        for batch in batches:
            for place in batch["id"].to_pylist():
                write_index(ItemShard(storage.local_copy(items), catalogue.parts[place]), folder, weights)
            yield batch

    def tune(folder: str, table: pa.Table) -> pa.Table:
        probes, recall = _fewest_probes(model(), columns_in(table), top, FaissIndex(folder, 4))
        return pa.table({"probes": [probes], "recall": [recall]})

    folder = _published_index(items)
    if folder is None:
        weights = sample.applyInArrow(weigh, "weights array<double>").collect()
        if not weights:
            # With no queries there is no need of an index.
            return FaissIndex(items, 4), 1.0
        parts = queries.sparkSession.range(len(catalogue.parts), numPartitions=len(catalogue.parts))
        # An index depends on the queries, so two commands must not mix their files in one folder.
        draft = f"{items}-faiss-{uuid.uuid4().hex[:12]}"
        try:
            parts.mapInArrow(partial(build, draft, np.array(weights[0][0], np.float32)), "id long").collect()
        except BaseException:
            storage.remove(draft)
            raise
        folder = _publish_index(items, draft)
    tuned = sample.applyInArrow(lambda table: tune(folder, table), "probes long, recall double").collect()
    probes, recall = tuned[0] if tuned else (4, 1.0)
    return FaissIndex(folder, probes), recall


def _published_index(items: str) -> str | None:
    """The folder of the items' finished index, which a small file beside them names."""
    if storage.exists(items + _INDEX_POINTER):
        return items + storage.read_bytes(items + _INDEX_POINTER).decode()
    # An earlier release built it in place, and wrote this file last.
    return f"{items}-faiss" if storage.exists(storage.join(f"{items}-faiss", FILE_NAME)) else None


def _publish_index(items: str, draft: str) -> str:
    """Make a finished draft the items' index, unless another command was first. The result is the folder to use."""
    if published := _published_index(items):
        storage.remove(draft)
        return published
    with storage.replacing(items + _INDEX_POINTER) as file:
        file.write(draft.removeprefix(items).encode())
    return draft


def _fewest_probes(model: "RecommenderPredictor", columns: Columns, top: int, index: FaissIndex) -> tuple[int, float]:
    def pairs(found: SearchResults) -> set[tuple[int, object]]:
        return set(zip(found.queries.tolist(), found.ids.to_pylist(), strict=True))

    exact = pairs(model.best_items(columns, top))
    while True:
        recall = len(exact & pairs(model.best_items(columns, top, approximate=index))) / len(exact) if exact else 1.0
        # A part has about 500 lists. With all of them probed, only ties can differ.
        if recall >= _RECALL or index.probes > 512:
            return index.probes, recall
        index = replace(index, probes=index.probes * 3 // 2)
