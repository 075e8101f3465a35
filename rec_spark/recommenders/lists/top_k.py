"""Finding each query's top k items on Spark."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import repartition_evenly, with_positional_names
from rec_spark.lake.workers import ALL_WORKERS, Workers
from rec_spark.serving.items import Catalogue, SearchResults

# A worker holds at most this many results at once, along with the vectors of their queries.
_RESULTS_PER_CHUNK = 200_000
REASON, REASON_ITEM = "reason", "reason_item"


def top_k_frame(
    queries: DataFrame,
    find: Callable[[Columns], SearchResults],
    catalogue: Catalogue,
    *,
    top: int,
    keep: Sequence[str],
    workers: Workers = ALL_WORKERS,
    with_reasons: bool = False,
) -> DataFrame:
    """Return a row for each item that `find` gives a query: the columns `keep`, the item's id, `rank` and `score`."""
    names = queries.columns
    queries_per_chunk = max(_RESULTS_PER_CHUNK // top, 1)
    types = [queries.schema[name].dataType.simpleString() for name in keep] + [catalogue.id_type, "int", "double"]
    added = [REASON, REASON_ITEM] if with_reasons else []
    types += ["string"] * len(added)
    result_names = [f"r{index}" for index in range(len(types))]

    def search(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for start in range(0, batch.num_rows, queries_per_chunk):
                columns = columns_of(batch.slice(start, queries_per_chunk), names)
                results = find(columns)
                kept = [columns[name].take(results.queries) for name in keep]
                found = [results.ids, results.ranks.astype(np.int32), results.scores.astype(float)]
                reasons = [results.reasons, results.reason_items] if with_reasons else []
                yield pa.record_batch([*kept, *found, *reasons], result_names)

    partitioned = repartition_evenly(with_positional_names(queries, names))
    schema = ", ".join(f"{name} {sql_type}" for name, sql_type in zip(result_names, types, strict=True))
    return workers.map(partitioned, search, schema).toDF(*keep, catalogue.column, "rank", "score", *added)
