"""Read and write the user's Delta tables through Spark, by path or by name.

Only SQL and the DataFrame API are used, so this works over Spark Connect.
"""

import re
from collections.abc import Mapping
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, DataFrameReader, DataFrameWriter, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, MapType, NumericType, StructType, UserDefinedType

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.faults import PIN_AGAIN
from rec_spark.lake.spark_versions import overwrite_table
from rec_spark.records import Record

_CHANGES_ROWS = "operation NOT LIKE 'VACUUM%' AND operation NOT LIKE '%SET TBLPROPERTIES' AND operation != 'OPTIMIZE'"
_COLUMN_MAPPING = "delta.columnMapping.mode"
_STORABLE_TYPES = ("string", "binary", "boolean", "date", "timestamp", "timestamp_ntz", "variant", "char", "varchar")
_COMMIT = re.compile(r"\d{20}\.json")
_TOO_OLD = "TIME_TRAVEL_BEYOND_DELETED_FILE_RETENTION"
_NO_SUCH_VERSION = re.compile(
    "NOT_FOUND|DOES_NOT_EXIST|MISSING_DELTA_TABLE|NO_COMMITS|NO_RECREATABLE_HISTORY|Cannot time travel|TIME_TRAVEL"
    "|FileNotFoundException"
)


class VersionGoneError(RecSparkError):
    """Delta can no longer read a version of a table, or will not."""


class Snapshot(Record):
    """A Delta table as it was at one version."""

    location: str
    version: int
    in_catalog: bool = False

    def read(self, spark: SparkSession) -> DataFrame:
        try:
            frame = _load(spark.read.option("versionAsOf", self.version), self.location, in_catalog=self.in_catalog)
            # Over Spark Connect, nothing is looked up until the schema is asked for.
            _ = frame.schema
        except (PySparkException, Py4JJavaError) as error:
            if not _NO_SUCH_VERSION.search(str(error)):
                raise
            # A vacuum's own commits make a version an old one, though it has the rows of the latest.
            if _TOO_OLD in str(error) and self.has_latest_rows(spark):
                return latest(spark, self.location, in_catalog=self.in_catalog).read(spark)
            raise self.gone_error() from error
        return frame

    def gone_error(self) -> VersionGoneError:
        location = storage.without_secrets(self.location)
        return VersionGoneError(f"Version {self.version} of the Delta table {location} is gone. {PIN_AGAIN}")

    def has_latest_rows(self, spark: SparkSession) -> bool:
        """Whether the table has this version, and no later commit has changed its rows. A vacuum changes none."""
        history = _history(spark, self.location, in_catalog=self.in_catalog).where(F.col("version") >= self.version)
        changes_rows = dict(map(tuple, history.selectExpr("version", _CHANGES_ROWS).collect()))
        return changes_rows.pop(self.version, None) is not None and not any(changes_rows.values())


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def sql_name(name: str) -> str:
    """Return a name as a person would write it in SQL, with backticks only if it needs them."""
    return name if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) else quoted(name)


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
    if not in_catalog and storage.is_on_disk(location):
        # Listing the log saves a Spark job. A mounted store may list a folder as it was a moment ago.
        commits = filter(_COMMIT.fullmatch, storage.children(storage.join(location, "_delta_log")))
        if newest_commit := max(commits, default=None):
            return Snapshot(location=location, version=int(newest_commit.removesuffix(".json")))
    newest = spark.sql(f"DESCRIBE HISTORY {identifier(location, in_catalog)} LIMIT 1").collect()[0]
    return Snapshot(location=location, version=newest["version"], in_catalog=in_catalog)


def table_id(spark: SparkSession, table: Snapshot) -> str:
    """Return the table's unique id. A table that is removed and written again restarts at version 0 with a new id."""
    return _detail(spark, table.location, in_catalog=table.in_catalog)["id"]


def is_storable(data_type: DataType) -> bool:
    """Whether a Delta table can have a column of this type. It cannot have intervals, or nulls with no type."""
    if isinstance(data_type, StructType):
        names = {field.name.casefold() for field in data_type} - {""}
        return 0 < len(names) == len(data_type) and all(is_storable(field.dataType) for field in data_type)
    if isinstance(data_type, MapType):
        return is_storable(data_type.keyType) and is_storable(data_type.valueType)
    if isinstance(data_type, ArrayType):
        return is_storable(data_type.elementType)
    return isinstance(data_type, NumericType | UserDefinedType) or data_type.typeName() in _STORABLE_TYPES


def storable(frame: DataFrame) -> DataFrame:
    """Turn each column that Delta could not store into text."""
    names = [field.name for field in frame.schema if not is_storable(field.dataType)]
    return frame.withColumns({name: F.col(quoted(name)).cast("string") for name in names}) if names else frame


def replace_rows(
    frame: DataFrame,
    location: str,
    *,
    in_catalog: bool,
    partition_by: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Create a table, or replace its rows and its schema, in one commit."""
    frame = storable(frame)
    writer = frame.write.mode("overwrite").option("overwriteSchema", True).options(**(options or {}))
    writer = writer.options(**_allow_columns(frame, location, in_catalog=in_catalog))
    if partition_by:
        writer = writer.partitionBy(partition_by).option("partitionOverwriteMode", "static")
    _save(frame.sparkSession, writer, location, in_catalog=in_catalog)


def replace_partition(
    frame: DataFrame, location: str, *, in_catalog: bool, column: str, value: str, options: Mapping[str, Any]
) -> None:
    """Replace an existing table's rows that have this value. Its other rows get nulls in any new column."""
    table = _load(frame.sparkSession.read, location, in_catalog=in_catalog)
    if column.lower() not in map(str.lower, table.columns):
        raise RecSparkError(
            f"{storage.without_secrets(location)} has no column {column!r} for --partition. Choose another output."
        )
    frame = storable(frame)
    _allow_columns(frame, location, in_catalog=in_catalog)
    # Written in hexadecimal, the value cannot inject SQL.
    condition = f"{quoted(column)} = CAST(X'{value.encode().hex()}' AS STRING)"
    writer = frame.write.mode("overwrite").options(replaceWhere=condition, mergeSchema=True, **options)
    _save(frame.sparkSession, writer, location, in_catalog=in_catalog)


def _load(reader: DataFrameReader, location: str, *, in_catalog: bool) -> DataFrame:
    reader = reader.format("delta")
    return reader.table(table_name(location)) if in_catalog else reader.load(storage.for_spark(location))


def _save(spark: SparkSession, writer: DataFrameWriter, location: str, *, in_catalog: bool) -> None:
    if in_catalog:
        overwrite_table(spark, writer.format("delta"), table_name(location))
    else:
        writer.format("delta").save(storage.for_spark(location))


def _history(spark: SparkSession, location: str, *, in_catalog: bool) -> DataFrame:
    return spark.sql(f"DESCRIBE HISTORY {identifier(location, in_catalog)}")


def _detail(spark: SparkSession, location: str, *, in_catalog: bool) -> Row:
    return spark.sql(f"DESCRIBE DETAIL {identifier(location, in_catalog)}").collect()[0]


def _allow_columns(frame: DataFrame, location: str, *, in_catalog: bool) -> dict[str, str]:
    """Turn on what the frame's names and types need in an existing table, and return the options for a new one."""
    spark = frame.sparkSession
    if "timestamp_ntz" in frame.schema.simpleString() and exists(spark, location, in_catalog=in_catalog):
        detail = _detail(spark, location, in_catalog=in_catalog)
        if detail["format"] == "delta" and "timestampNtz" not in detail["tableFeatures"]:
            feature = "'delta.feature.timestampNtz' = 'supported'"
            spark.sql(f"ALTER TABLE {identifier(location, in_catalog)} SET TBLPROPERTIES ({feature})")
    if not _needs_column_mapping(frame.schema):
        return {}
    mode = None
    if exists(spark, location, in_catalog=in_catalog):
        # A writer's option counts only when it creates the table.
        table = identifier(location, in_catalog)
        detail = _detail(spark, location, in_catalog=in_catalog)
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


def identifier(location: str, in_catalog: bool) -> str:
    return table_name(location) if in_catalog else f"delta.{quoted(storage.for_spark(location))}"
