"""Read Parquet files that may have nanoseconds, types that Spark lacks, or schemas that differ."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from rec_spark import storage
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import as_text, normalized_name, with_columns
from rec_spark.lake.names import distinct_names, matches
from rec_spark.lake.session import with_settings
from rec_spark.lake.tables import is_storable, quoted
from rec_spark.sources.files import load
from rec_spark.sources.identity import with_file_position
from rec_spark.terminal import warn

_NANOSECONDS_AS_INTEGERS = {"spark.sql.legacy.parquet.nanosAsLong": "true"}


def read_parquet_files(
    spark: SparkSession,
    folder: str,
    paths: list[str],
    *,
    used: Collection[str],
    numbers: Collection[str],
) -> DataFrame:
    def read(group: list[str], schema: T.StructType | None, nanoseconds: list[str]) -> DataFrame:
        reader = spark.read.format("parquet").option("mergeSchema", True)
        if nanoseconds and schema is None:
            # Spark needs this only to infer the schema, so the lazy frame does without it.
            with with_settings(spark, _NANOSECONDS_AS_INTEGERS):
                schema = load(reader, folder, group).schema
        frame = load(reader if schema is None else reader.schema(schema), folder, group)
        types = dict(frame.dtypes)
        frame = with_file_position(frame)
        times = [name for name in nanoseconds if types.get(name) == "bigint" and name not in numbers]
        return with_columns(frame, {name: F.timestamp_micros(F.expr(f"{quoted(name)} div 1000")) for name in times})

    with suppress(PySparkException, Py4JJavaError):
        return read(paths, None, _nanosecond_columns(paths[0]))

    # Spark cannot give the files one schema, so those that share one are read together.
    with ThreadPoolExecutor(16) as pool:
        schemas = list(pool.map(_schema_of, paths))
    groups: dict[pa.Schema, list[str]] = {}
    for path, schema in zip(paths, schemas, strict=True):
        groups.setdefault(schema, []).append(path)
    frames = [
        read(group, _spark_schema(schema, used, source=group[0]), _nanosecond_columns(group[0]))
        for schema, group in groups.items()
    ]
    return _union(frames)


def _footer(path: str) -> pq.ParquetSchema:
    try:
        with storage.open_file(path) as file:
            return pq.read_metadata(file).schema
    except pa.ArrowException:
        raise RecSparkError(f"{path} is damaged, or is not a Parquet file. If it is text, set data.format.") from None


def _schema_of(path: str) -> pa.Schema:
    return _footer(path).to_arrow_schema().remove_metadata()


def _nanosecond_columns(path: str) -> list[str]:
    """Return the columns of times in nanoseconds, which pandas writes, and Spark can read only as integers."""
    return [
        leaf.path
        for leaf in _footer(path)
        if leaf.logical_type.type == "TIMESTAMP" and "nano" in str(leaf.logical_type)
    ]


def _spark_schema(schema: pa.Schema, used: Collection[str], *, source: str) -> T.StructType:
    """Return the columns that Spark can read. It lacks some types, and cannot tell names apart by letter case."""
    distinct_names(schema.names, used, source=source)
    names = [normalized_name(name) for name in schema.names]
    fields, left_out = [], []
    for field in schema:
        spark_type = _spark_type(field.type)
        if spark_type and names.count(normalized_name(field.name)) == 1:
            fields.append(T.StructField(field.name, spark_type))
        elif field.type != pa.null():
            if matches(field.name, used):
                raise RecSparkError(
                    f"{source} has {field.name} as {field.type}, which Spark cannot read. Save it as text."
                )
            left_out.append(field.name)
    if left_out:
        warn(
            f"Spark cannot read {listing(left_out)} from {source}. The config does not use them, so they are left out."
        )
    return T.StructType(fields)


def _spark_type(arrow_type: pa.DataType) -> T.DataType | None:
    if pa.types.is_dictionary(arrow_type):
        return _spark_type(arrow_type.value_type)
    if pa.types.is_unsigned_integer(arrow_type):
        return {8: T.ShortType(), 16: T.IntegerType(), 32: T.LongType()}.get(arrow_type.bit_width, T.DecimalType(20))
    if pa.types.is_duration(arrow_type) or (pa.types.is_timestamp(arrow_type) and arrow_type.unit == "ns"):
        return T.LongType()
    try:
        spark_type = from_arrow_type(arrow_type, prefer_timestamp_ntz=True)
    except TypeError:
        return None
    return spark_type if is_storable(spark_type) and "timestamp[ns" not in str(arrow_type) else None


def _union(frames: list[DataFrame]) -> DataFrame:
    """Unite frames by name. A column whose type differs among them becomes text, in which 7 and 7.0 are alike."""
    types: dict[str, set[str]] = {}
    for frame in frames:
        for name, type_name in frame.dtypes:
            types.setdefault(normalized_name(name), set()).add(type_name)
    aligned = []
    for frame in frames:
        as_texts = {}
        for name in frame.columns:
            if len(column_types := types[normalized_name(name)]) > 1:
                are_lists = all(type_name.startswith("array") for type_name in column_types)
                text = as_text(frame, name)
                as_texts[name] = text if are_lists else text.cast("string")
        aligned.append(with_columns(frame, as_texts))
    return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), aligned)
