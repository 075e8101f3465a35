"""Plain Parquet folders, which hold a stage's intermediate rows."""

import re

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from rec_spark import storage


def path_to_read(path: str) -> str:
    """Spell a path for one of Spark's file readers, which treat every path as a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", storage.for_spark(path))


def read_parquet(spark: SparkSession, folder: str, *, schema: StructType | None = None) -> DataFrame:
    reader = spark.read if schema is None else spark.read.schema(schema)
    return reader.parquet(path_to_read(folder))


def stored(frame: DataFrame, folder: str) -> DataFrame:
    """Write the frame under its own column names, and read it back."""
    frame.write.mode("overwrite").parquet(storage.for_spark(folder))
    return read_parquet(frame.sparkSession, folder, schema=frame.schema)


def materialized(frame: DataFrame, folder: str) -> DataFrame:
    """Write the frame and read it back, so that it is computed only once."""
    # Parquet would refuse some of the names that users give their columns.
    renamed = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))
    return stored(renamed, folder).toDF(*frame.columns)
