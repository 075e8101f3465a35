"""Read Parquet files that may have nanoseconds, types that Spark lacks, or schemas that differ."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from rec_spark.errors import RecSparkError, listing
from rec_spark.features.keys import id_text
from rec_spark.lake.columns import normalized_name
from rec_spark.lake.data_files import read_file
from rec_spark.lake.names import distinct_names, matches
from rec_spark.lake.spark_versions import arrow_schema_of, nullable, spark_type_of
from rec_spark.lake.tables import is_storable
from rec_spark.lake.tasks import ArrowRows, Read, named_columns
from rec_spark.readers.parquet import open_parquet
from rec_spark.sources.file_rows import POSITION_FIELD, FilePiece, FileRows, file_key, united_names
from rec_spark.sources.files import partition_columns
from rec_spark.terminal import warn


class _Footer(NamedTuple):
    schema: pa.Schema
    group_sizes: list[int]


def read_parquet_files(
    spark: SparkSession, folder: str, paths: list[str], *, used: Collection[str], numbers: Collection[str]
) -> FileRows:
    """Each task reads its own row groups. A column whose type differs among the files becomes text."""
    with ThreadPoolExecutor(16) as pool:
        footers = dict(zip(paths, pool.map(_footer, paths), strict=True))
    first_with_schema = {footer.schema: path for path, footer in reversed(footers.items())}
    readable = {
        schema: _spark_schema(schema, used, numbers, source=path)
        for schema, path in reversed(first_with_schema.items())
    }
    partitions = {path: partition_columns(folder, path) for path in paths}
    fields = _united([field for schema in readable.values() for field in schema])
    fields |= {normalized_name(field.name): field for field in _partition_fields(list(partitions.values()))}
    schema = T.StructType([*fields.values(), POSITION_FIELD])
    arrow_schema = arrow_schema_of(schema)
    pieces: list[tuple[Read, int]] = []
    for number, (path, footer) in enumerate(footers.items()):
        piece, names = FilePiece(number, 0, partitions[path], arrow_schema), readable[footer.schema].names
        pieces += [
            (partial(_read_group, path, group, names, piece), size) for group, size in enumerate(footer.group_sizes)
        ]
    return FileRows(
        ArrowRows.of_pieces(spark, pieces), schema, {file_key(number): path for number, path in enumerate(paths)}
    )


def _read_group(path: str, group: int, names: list[str], piece: FilePiece) -> Iterator[pa.RecordBatch]:
    types = {normalized_name(field.name): field.type for field in piece.schema}
    try:
        for batch in read_file(path, names, groups=[group]):
            columns = {
                name: _converted(values, types[normalized_name(name)]) for name, values in named_columns(batch).items()
            }
            yield piece.batch(columns)
    except (pa.ArrowException, OSError) as error:
        raise RecSparkError(f"The file {path} is damaged, or is not a Parquet file: {error}") from None


def _converted(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if values.type == data_type:
        return values
    if data_type == pa.string():
        is_nested = pa.types.is_nested(values.type)
        return (
            pa.array([None if each is None else str(each) for each in values.to_pylist()], data_type)
            if is_nested
            else id_text(values, "")
        )
    return values.cast(data_type, safe=False)


def _footer(path: str) -> _Footer:
    try:
        with open_parquet(path) as file:
            parquet = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
    except pa.ArrowException:
        raise RecSparkError(f"{path} is damaged, or is not a Parquet file. If it is text, set data.format.") from None
    footer = parquet.metadata
    # Spark's own times are instants, though their old type does not say so.
    instants = {leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"}
    fields = [
        each.with_type(pa.timestamp("us", "UTC")) if each.name in instants else each for each in parquet.schema_arrow
    ]
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    # Encoded values may be far smaller than they are in memory.
    sizes = [max(group.total_byte_size, 8 * group.num_rows * group.num_columns) for group in groups]
    return _Footer(pa.schema([each.remove_metadata() for each in fields]), sizes)


def _spark_schema(schema: pa.Schema, used: Collection[str], numbers: Collection[str], *, source: str) -> T.StructType:
    """Return the columns that Spark can read. It lacks some types, and cannot tell names apart by letter case."""
    distinct_names(schema.names, used, source=source)
    names = [normalized_name(name) for name in schema.names]
    fields, left_out = [], []
    for field in schema:
        spark_type = _spark_type(field.type)
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":
            spark_type = T.LongType() if field.name in numbers else T.TimestampType()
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
    if pa.types.is_duration(arrow_type):
        return T.LongType()
    if pa.types.is_list(arrow_type) and pa.types.is_null(arrow_type.value_type):
        return T.ArrayType(T.StringType())
    try:
        spark_type = spark_type_of(arrow_type, prefer_timestamp_ntz=True)
    except TypeError:
        return None
    return spark_type if is_storable(spark_type) else None


def _united(fields: Sequence[T.StructField]) -> dict[str, T.StructField]:
    """Return each column once. Where its types differ it is text, in which 7 and 7.0 are alike, or a list of texts."""
    united: dict[str, T.StructField] = {}
    for field in nullable(T.StructType(list(fields))):
        first = united.setdefault(normalized_name(field.name), field)
        if first.dataType != field.dataType:
            are_lists = all(
                isinstance(each, T.ArrayType) and isinstance(each.elementType, T.AtomicType)
                for each in (first.dataType, field.dataType)
            )
            data_type = T.ArrayType(T.StringType()) if are_lists else T.StringType()
            united[normalized_name(field.name)] = T.StructField(first.name, data_type)
    return united


def _partition_fields(partitions: Sequence[Mapping[str, str]]) -> list[T.StructField]:
    """As in Spark, a folder's value is an integer or a date if all its like are. But `007` stays text."""
    fields = []
    for name in united_names(name for values in partitions for name in values):
        texts = {values[name] for values in partitions if name in values}
        types = {r"0|-?[1-9]\d{0,17}": T.LongType(), r"\d{4}-\d\d-\d\d": T.DateType()}
        fitting = (each for pattern, each in types.items() if all(re.fullmatch(pattern, text) for text in texts))
        fields.append(T.StructField(name, next(fitting, T.StringType())))
    return fields
