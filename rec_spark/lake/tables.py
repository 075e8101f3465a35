"""Delta tables, by path or by name. Only SQL and the DataFrame API are used, so this works over Spark Connect."""

import math
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from rec_spark import storage
from rec_spark.records import Record

# Training reads the encoded table's files directly, so they must be the table: no deleted rows, no other column names,
# and no compaction to undo their order and size.
PLAIN_FILES = {
    "delta.enableDeletionVectors": "false",
    "delta.columnMapping.mode": "none",
    "delta.autoOptimize.autoCompact": "false",
    "delta.autoOptimize.optimizeWrite": "false",
    "delta.dataSkippingNumIndexedCols": "0",
}


class Snapshot(Record):
    """A Delta table as it was at one version."""

    location: str
    version: int
    in_catalog: bool = False

    def read(self, spark: SparkSession) -> DataFrame:
        reader = spark.read.format("delta").option("versionAsOf", self.version)
        return reader.table(table_name(self.location)) if self.in_catalog else reader.load(self.location)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def table_name(name: str) -> str:
    """`catalog.schema.table` with each part quoted, so that it is only ever a name."""
    return ".".join(quoted(part.strip("`")) for part in re.findall(r"`[^`]*`|[^.]+", name))


def is_delta(path: str) -> bool:
    return storage.exists(storage.join(path, "_delta_log"))


def latest(spark: SparkSession, location: str, *, in_catalog: bool = False) -> Snapshot:
    newest = spark.sql(f"DESCRIBE HISTORY {_identifier(location, in_catalog)} LIMIT 1").collect()[0]
    return Snapshot(location=location, version=newest["version"], in_catalog=in_catalog)


def table_id(spark: SparkSession, table: Snapshot) -> str:
    """A table that is removed and written again starts at version 0, but under a new id."""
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
    if any(re.search(r"[ ,;{}()\n\t=]", name) for name in frame.columns):
        writer = writer.option("delta.columnMapping.mode", "name")
    if partition_by:
        writer = writer.partitionBy(partition_by).option("partitionOverwriteMode", "static")
    if in_catalog:
        writer.saveAsTable(table_name(location))
    else:
        writer.save(location)
    return latest(frame.sparkSession, location, in_catalog=in_catalog)


def append(frame: DataFrame, location: str) -> Snapshot:
    frame.write.format("delta").mode("append").save(location)
    return latest(frame.sparkSession, location)


def replace_partition(frame: DataFrame, location: str, *, in_catalog: bool, column: str, value: str) -> None:
    """Replace the rows of an existing table that have this value, and leave its others."""
    # In hexadecimal, the value is only ever a value.
    condition = f"{quoted(column)} = CAST(X'{value.encode().hex()}' AS STRING)"
    writer = frame.write.format("delta").mode("overwrite").option("replaceWhere", condition)
    if in_catalog:
        writer.saveAsTable(table_name(location))
    else:
        writer.save(location)


def vacuum(spark: SparkSession, location: str, *, keep: int, needed: Collection[int]) -> None:
    """Delete the files of the versions before both the last `keep` writes and all those `needed`."""
    history = spark.sql(f"DESCRIBE HISTORY {_identifier(location, False)}").where("operation NOT LIKE 'VACUUM%'")
    times = dict(map(tuple, history.selectExpr("version", "unix_millis(timestamp)").collect()))
    oldest = min([*sorted(times)[-keep:], *(version for version in needed if version in times)])
    # A vacuum goes by when a file left the table, and takes only whole hours.
    hours = math.ceil((time.time() * 1000 - times[oldest]) / 3.6e6) if oldest < max(times) else 0
    check = "spark.databricks.delta.retentionDurationCheck.enabled"
    before = spark.conf.get(check, "true") or "true"
    spark.conf.set(check, "false")
    try:
        spark.sql(f"VACUUM {_identifier(location, False)} RETAIN {hours} HOURS").collect()
    finally:
        spark.conf.set(check, before)


def partition_files(spark: SparkSession, table: Snapshot, column: str, value: str) -> list[str]:
    """A partition's files, as Delta lists them: the folder also holds those of other versions."""
    frame = table.read(spark)
    # Spark spells the table's own path in its own way, as `dbfs:/Volumes/...`, so only the end is taken from it.
    names = [uri.split("/")[-2:] for uri in frame.where(frame[column] == value).inputFiles()]
    # Without their random parts, the names give the same order each time that the same rows are written.
    names.sort(key=lambda name: re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "", name[1]))
    return [storage.join(table.location, *name) for name in names]


def _identifier(location: str, in_catalog: bool) -> str:
    return table_name(location) if in_catalog else f"delta.{quoted(location)}"
