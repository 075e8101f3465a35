"""What differs between the versions of Spark, from 3.5 on. No other module knows which is running."""

from collections.abc import Iterable, Iterator
from inspect import signature
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameWriter, SparkSession
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_schema
from pyspark.sql.types import ArrayType, DataType, MapType, StructField, StructType

from rec_spark.lake.arrow_ipc import from_block, to_block

AnyType = TypeVar("AnyType", bound=DataType)

IS_SPARK_4 = hasattr(DataFrame, "toArrow")
"""Whether this PySpark, which may be a client of another version than its server, is 4.0 or later."""
CLASS_PATH_SETTING = "spark.driver.defaultExtraClassPath" if IS_SPARK_4 else None
"""The setting that adds to a driver's class path, and replaces none of the user's own."""
_ROWS_PER_MESSAGE = 10_000


def scala_version(spark_release: str) -> str:
    return "2.12" if spark_release == "3.5" else "2.13"


def to_arrow_table(frame: DataFrame) -> pa.Table:
    if IS_SPARK_4:
        return frame.toArrow()
    old_frame: Any = frame
    if ".connect." in type(frame).__module__:
        return old_frame._to_table()[0]
    batches = old_frame._collect_as_arrow()
    return pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()


def from_arrow_table(spark: SparkSession, table: pa.Table, schema: StructType | None = None) -> DataFrame:
    """Make a frame of the rows. Without a schema, a time with no zone is in the session's."""
    if IS_SPARK_4:
        return spark.createDataFrame(table, schema)
    if schema is None:
        schema = StructType([StructField(field.name, spark_type_of(field.type)) for field in table.schema])
        zone = spark.conf.get("spark.sql.session.timeZone")
        for index, field in enumerate(table.schema):
            if pa.types.is_timestamp(field.type) and field.type.tz is None:
                instants = pc.assume_timezone(table[index], zone, ambiguous="latest", nonexistent="latest")
                table = table.set_column(index, field.name, instants)
    # Spark 3.5 takes Arrow only through pandas, which would round long ids. So its tasks unpack the batches.
    batches = table.cast(to_arrow_schema(schema), safe=False).to_batches(_ROWS_PER_MESSAGE)
    messages = spark.createDataFrame(
        [(to_block(pa.Table.from_batches([batch])).to_pybytes(),) for batch in batches], "message binary"
    )
    return messages.mapInArrow(_unpacked, schema)


def overwrite_table(spark: SparkSession, writer: DataFrameWriter, name: str) -> None:
    """Save a Delta table by name, with a writer whose mode is `overwrite`."""
    try:
        writer.saveAsTable(name)
    except AnalysisException as error:
        # From 3.5.6 on, Spark 3.5 asks Delta 3.3.2 for a way of replacing a table that it lacks. Nothing was written.
        if IS_SPARK_4 or "does not support truncate" not in str(error):
            raise
        if spark.catalog.tableExists(name):
            writer.save(spark.sql(f"DESCRIBE DETAIL {name}").collect()[0]["location"])
            spark.catalog.refreshTable(name)
        else:
            writer.mode("errorifexists").saveAsTable(name)


def arrow_schema_of(schema: StructType) -> pa.Schema:
    """Return the schema of a frame's batches, with its times in UTC. Spark 4.2 must be told that zone."""
    options: dict[str, Any] = {"timezone": "UTC"} if "timezone" in signature(to_arrow_schema).parameters else {}
    return to_arrow_schema(schema, **options)


def spark_type_of(arrow_type: pa.DataType, *, prefer_timestamp_ntz: bool = False) -> DataType:
    """Raise a TypeError if Spark has no such type."""
    if pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
        return ArrayType(spark_type_of(arrow_type.value_type, prefer_timestamp_ntz=prefer_timestamp_ntz))
    return from_arrow_type(arrow_type, prefer_timestamp_ntz)


def nullable(data_type: AnyType) -> AnyType:
    """Allow nulls at every depth."""
    result: Any = data_type
    if isinstance(data_type, StructType):
        result = StructType(
            [StructField(each.name, nullable(each.dataType), True, each.metadata) for each in data_type]
        )
    elif isinstance(data_type, ArrayType):
        result = ArrayType(nullable(data_type.elementType))
    elif isinstance(data_type, MapType):
        result = MapType(nullable(data_type.keyType), nullable(data_type.valueType))
    return result


def _unpacked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for message in batch["message"]:
            yield from from_block(message.as_py()).to_batches()
