"""Store each distinct vector of a feature once. A text's encoder thereby runs once for each distinct text."""

import math

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.bundle.sentence_encoder import embed_texts, store_encoder
from rec_spark.config.features import Text, Vector
from rec_spark.errors import RecSparkError
from rec_spark.features import vectors
from rec_spark.features.fitted import IdFeature
from rec_spark.features.keyed_store import vector_column, write_keyed_rows
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.installation import is_serverless
from rec_spark.lake.arrow import task_count
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.parquet import materialized
from rec_spark.lake.shards import write_shards
from rec_spark.lake.workers import Workers

_FLOATS_PER_SHARD = 2**24
_TEXTS_WORTH_A_TASK = 1000


def store_vectors(rows: DataFrame, entry: Text | Vector, position: int, *, folder: str, scratch: str) -> IdFeature:
    """Store the vectors of all the rows, held-out ones too. Nothing is fitted on them."""
    pretrained = entry.pretrained if isinstance(entry, Text) else None
    value = F.nullif(as_text(rows, entry.name), F.lit("")) if pretrained else column(entry.name)
    counted = materialized(rows.groupBy(value.alias("value")).count(), storage.join(scratch, f"values{position}"))
    is_null = F.col("value").isNull()
    count, null_share, length = counted.agg(
        F.count("value"),
        F.sum(F.when(is_null, F.col("count")).otherwise(0)) / F.sum("count"),
        F.lit(0) if pretrained else F.max(F.array_size("value")),
    ).collect()[0]
    encoder_folder = storage.join(folder, vectors.encoder_folder_name(position))
    if pretrained:
        length = store_encoder(pretrained, encoder_folder)
    if not count or not length:
        raise RecSparkError(f"{entry.name} is empty in every row, so it cannot be a feature.")
    feature = IdFeature(
        name=entry.name,
        kind="vector",
        columns=entry.sources,
        rows=FIRST_INDEX + count,
        dim=entry.dim,
        length=length,
        pretrained=pretrained,
        null_share=null_share,
    )

    def store_shard(number: int, shard: pa.Table) -> None:
        values = shard["value"].chunk(0)
        matrix = embed_texts(encoder_folder, values.to_pylist()) if pretrained else vectors.as_matrix(values, feature)
        hashes, _ = vectors.content_hashes(values, feature)
        path = storage.join(folder, vectors.shard_file_name(position, number))
        write_keyed_rows(path, pa.record_batch([pa.array(hashes), vector_column(matrix)], ["hash", "vector"]))

    shard_count = math.ceil(count * length / _FLOATS_PER_SHARD)
    if pretrained:
        shard_count = max(shard_count, min(task_count(rows), math.ceil(count / _TEXTS_WORTH_A_TASK)))
    sharded = counted.where(~is_null).select("value", F.pmod(F.xxhash64("value"), F.lit(shard_count)).alias("part"))
    workers = Workers(on_driver=bool(pretrained) and is_serverless())
    return feature.model_copy(update={"parts": write_shards(sharded, store_shard, tasks=shard_count, workers=workers)})
