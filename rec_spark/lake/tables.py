"""Read and write Delta tables, by path or by name.

Only SQL and the DataFrame API are used, so this works over Spark Connect.
"""

import math
import posixpath
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.faults import PIN_AGAIN
from rec_spark.records import Record

# Training reads the encoded table's files directly, so they must hold exactly the table's rows and names. That rules
# out deletion vectors and column mapping. Compaction would undo the files' order and size.
PLAIN_FILES = {
    "delta.enableDeletionVectors": "false",
    "delta.columnMapping.mode": "none",
    "delta.autoOptimize.autoCompact": "false",
    "delta.autoOptimize.optimizeWrite": "false",
    "delta.dataSkippingNumIndexedCols": "0",
}
_COLUMN_MAPPING = "delta.columnMapping.mode"
_MILLIS_PER_HOUR = 3_600_000
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NO_SUCH_VERSION = re.compile(
    "NOT_FOUND|DOES_NOT_EXIST|MISSING_DELTA_TABLE|NO_COMMITS|NO_RECREATABLE_HISTORY|Cannot time travel|TIME_TRAVEL"
    "|FileNotFoundException"
)


class Snapshot(Record):
    """A Delta table as it was at one version."""

    location: str
    version: int
    in_catalog: bool = False

    def read(self, spark: SparkSession) -> DataFrame:
        reader = spark.read.format("delta").option("versionAsOf", self.version)
        try:
            frame = reader.table(table_name(self.location)) if self.in_catalog else reader.load(self.location)
            # Over Spark Connect, nothing is looked up until the schema is asked for.
            _ = frame.schema
        except (AnalysisException, Py4JJavaError) as error:
            if not _NO_SUCH_VERSION.search(str(error)):
                raise
            raise RecSparkError(
                f"Version {self.version} of the Delta table {storage.without_secrets(self.location)} is gone. "
                f"{PIN_AGAIN}"
            ) from error
        return frame


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def name_parts(name: str) -> list[str]:
    return [part.strip("`") for part in re.findall(r"`[^`]*`|[^.]+", name)]


def table_name(name: str) -> str:
    """Quote each identifier of `catalog.schema.table`, so that the name cannot inject SQL."""
    return ".".join(map(quoted, name_parts(name)))


def is_delta(path: str) -> bool:
    return storage.exists(storage.join(path, "_delta_log"))


def exists(spark: SparkSession, location: str, *, in_catalog: bool = False) -> bool:
    if in_catalog:
        return spark.catalog.tableExists(table_name(location))
    # A first write that failed leaves a log with nothing in it.
    return any(name.endswith(".json") for name in storage.children(storage.join(location, "_delta_log")))


def latest(spark: SparkSession, location: str, *, in_catalog: bool = False) -> Snapshot:
    newest = spark.sql(f"DESCRIBE HISTORY {_identifier(location, in_catalog)} LIMIT 1").collect()[0]
    return Snapshot(location=location, version=newest["version"], in_catalog=in_catalog)


def table_id(spark: SparkSession, table: Snapshot) -> str:
    """Return the table's unique id. A table that is removed and written again restarts at version 0 with a new id."""
    return spark.sql(f"DESCRIBE DETAIL {_identifier(table.location, table.in_catalog)}").collect()[0]["id"]


def overwrite(
    frame: DataFrame,
    location: str,
    *,
    in_catalog: bool = False,
    partition_by: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Snapshot:
    """Replace a table's rows in one commit. Its earlier versions stay readable."""
    writer = frame.write.format("delta").mode("overwrite").option("overwriteSchema", True).options(**(options or {}))
    writer = writer.options(**_allow_column_names(frame, location, in_catalog=in_catalog))
    if partition_by:
        writer = writer.partitionBy(partition_by).option("partitionOverwriteMode", "static")
    if in_catalog:
        writer.saveAsTable(table_name(location))
    else:
        writer.save(location)
    return latest(frame.sparkSession, location, in_catalog=in_catalog)


def append(frame: DataFrame, location: str) -> Snapshot:
    _allow_column_names(frame, location, in_catalog=False)
    frame.write.format("delta").mode("append").option("mergeSchema", True).save(location)
    return latest(frame.sparkSession, location)


def replace_partition(frame: DataFrame, location: str, *, in_catalog: bool, column: str, value: str) -> None:
    """Replace an existing table's rows that have this value. Its other rows get nulls in any new column."""
    reader = frame.sparkSession.read.format("delta")
    table = reader.table(table_name(location)) if in_catalog else reader.load(location)
    if column.lower() not in map(str.lower, table.columns):
        raise RecSparkError(
            f"{storage.without_secrets(location)} has no column {column!r} for --partition. Choose another output."
        )
    _allow_column_names(frame, location, in_catalog=in_catalog)
    # Written in hexadecimal, the value cannot inject SQL.
    condition = f"{quoted(column)} = CAST(X'{value.encode().hex()}' AS STRING)"
    writer = frame.write.format("delta").mode("overwrite").options(replaceWhere=condition, mergeSchema=True)
    if in_catalog:
        writer.saveAsTable(table_name(location))
    else:
        writer.save(location)


def vacuum(spark: SparkSession, location: str, *, keep: int, needed: Collection[int]) -> None:
    """Delete the files of the versions that are older than both the last `keep` writes and every `needed` version."""
    history = spark.sql(f"DESCRIBE HISTORY {_identifier(location, False)}").where("operation NOT LIKE 'VACUUM%'")
    commit_millis = dict(map(tuple, history.selectExpr("version", "unix_millis(timestamp)").collect()))
    versions = sorted(commit_millis)
    oldest_kept = min([*versions[-keep:], *(version for version in needed if version in commit_millis)])
    # A vacuum goes by the time at which a file left the table, and its retention is in whole hours.
    hours = 0
    if oldest_kept < versions[-1]:
        hours = math.ceil((time.time() * 1000 - commit_millis[oldest_kept]) / _MILLIS_PER_HOUR)
    check = "spark.databricks.delta.retentionDurationCheck.enabled"
    previous_setting = spark.conf.get(check, "true") or "true"
    spark.conf.set(check, "false")
    try:
        spark.sql(f"VACUUM {_identifier(location, False)} RETAIN {hours} HOURS").collect()
    finally:
        spark.conf.set(check, previous_setting)


def partition_files(spark: SparkSession, table: Snapshot, column: str, value: str) -> list[str]:
    """Return a partition's files as Delta lists them, since the folder also holds the files of other versions."""
    frame = table.read(spark)
    paths = []
    for uri in frame.where(frame[column] == value).inputFiles():
        # Spark may spell the table's path differently, such as `dbfs:/Volumes/...`, so only the end is taken from it.
        *_, partition_folder, file_name = uri.split("/")
        paths.append(storage.join(table.location, partition_folder, file_name))
    # Without their UUIDs, the file names give the same order each time that the same rows are written.
    return sorted(paths, key=lambda path: _UUID.sub("", posixpath.basename(path)))


def _allow_column_names(frame: DataFrame, location: str, *, in_catalog: bool) -> dict[str, str]:
    """Turn on column mapping in an existing table if the frame needs it, and return the options for a new one."""
    if not _needs_column_mapping(frame.schema):
        return {}
    spark = frame.sparkSession
    mode = None
    if exists(spark, location, in_catalog=in_catalog):
        # A writer's option counts only when it creates the table.
        table = _identifier(location, in_catalog)
        detail = spark.sql(f"DESCRIBE DETAIL {table}").collect()[0]
        mode = detail["properties"].get(_COLUMN_MAPPING)
        if detail["format"] == "delta" and mode in (None, "none"):
            spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('{_COLUMN_MAPPING}' = 'name')")
    return {_COLUMN_MAPPING: "id" if mode == "id" else "name"}


def _needs_column_mapping(data_type: DataType) -> bool:
    """Whether the name of a field, at any depth, has a character that Delta otherwise refuses."""
    if isinstance(data_type, StructType):
        return any(
            re.search(r"[ ,;{}()\n\t=]", field.name) or _needs_column_mapping(field.dataType) for field in data_type
        )
    if isinstance(data_type, MapType):
        return _needs_column_mapping(data_type.keyType) or _needs_column_mapping(data_type.valueType)
    return isinstance(data_type, ArrayType) and _needs_column_mapping(data_type.elementType)


def _identifier(location: str, in_catalog: bool) -> str:
    return table_name(location) if in_catalog else f"delta.{quoted(location)}"


def glob_escaped(path: str) -> str:
    """Escape a path for Spark, which treats every path that it reads as a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def materialized(frame: DataFrame, path: str) -> DataFrame:
    """Write the frame and read it back, so that it is computed only once. Serverless Spark cannot cache a frame."""
    # Parquet would refuse some of the names that users give their columns.
    renamed = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))
    renamed.write.parquet(path)
    return frame.sparkSession.read.schema(renamed.schema).parquet(glob_escaped(path)).toDF(*frame.columns)
