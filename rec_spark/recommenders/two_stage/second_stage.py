"""A two-stage model's lists on Spark: its ranker orders each query's proposed rows."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import FirstStage
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted_candidates import IS_FILLER
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.lake.arrow import task_count, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, try_cast
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.candidate_generation import Stages
from rec_spark.serving.rules import Rules, is_query_column
from rec_spark.serving.runtime import Runtime


def ranked(
    proposed: DataFrame,
    stored: StoredRecommender,
    stage: FirstStage,
    runtime: Runtime,
    *,
    top: int,
    rules: Rules | None = None,
) -> DataFrame:
    """Return the query, the item, `rank` and `score` of each query's `top` best rows."""
    candidates = Stages.of(stored).candidates
    query, item = candidates.query, candidates.item
    names = list(dict.fromkeys([query, item, IS_FILLER, *stored.features.columns]))
    names += [name for name in proposed.columns if name in (NEW_EVENTS, EVENT_KINDS) or is_query_column(name)]
    model = stored.with_folders(carried=stage.carried).on_workers(runtime)

    def rank(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, lengths in whole_lists(batches):
            pairs = columns_of(batch, names)
            results = model().rank_candidates(np.repeat(np.arange(len(lengths)), lengths), pairs, top, rules)
            queries = pairs[query].take((np.cumsum(lengths) - lengths)[results.queries])
            yield pa.record_batch(
                [queries, results.ids, results.ranks.astype(np.int32), results.scores],
                ["query", "item", "rank", "score"],
            )

    rows = with_positional_names(proposed, [*names, F.xxhash64(as_text(proposed, query))])
    key = rows.columns[-1]
    by_query = rows.repartition(task_count(rows), key).sortWithinPartitions(key)
    schema = f"query {proposed.schema[query].dataType.simpleString()}, item string, rank int, score double"
    lists = model.workers(rows.sparkSession).map(by_query, rank, schema)
    return lists.withColumn("item", try_cast("item", candidates.item_type)).toDF(query, item, "rank", "score")
