"""Write, read and thin out the Delta tables in a pipeline's folder. A write counts only once it is committed."""

import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from rec_spark import storage
from rec_spark.lake import delta_log, tables
from rec_spark.lake.columns import column, with_columns
from rec_spark.lake.data_files import DataFile, frame_of_files, write_files
from rec_spark.lake.delta_log import TableFiles
from rec_spark.lake.spark_versions import nullable
from rec_spark.lake.tables import Snapshot
from rec_spark.lake.tasks import ArrowRows

_LOG_ENTRY = re.compile(r"\.?(\d{20})\..*")


@contextmanager
def new_files(location: str) -> Iterator[str]:
    """Yield a folder for the files of one write. They are removed if the block fails, or else by `vacuum`."""
    folder = storage.join(location, uuid.uuid4().hex[:12])
    try:
        yield folder
    except BaseException:
        # An interruption may have come just after the commit.
        with suppress(Exception):
            if not (versions := delta_log.versions(location)) or not _adds_from(location, versions[-1], folder):
                storage.remove(folder)
        raise


def read(spark: SparkSession, snapshot: Snapshot, *, keep: Callable[[DataFile], bool] | None = None) -> DataFrame:
    """Read a version as its Parquet files, or of those the ones to `keep`, which spares Spark the replay of a log."""
    table = delta_log.table_files(snapshot.location, snapshot.version)
    if table is None:
        return snapshot.read(spark)
    files = list(filter(keep, table.files))
    try:
        if not (name := table.partition_column) or not files:
            return frame_of_files(spark, files, table.schema)
        schema = StructType([field for field in table.schema if field.name != name])
        frames = [
            frame_of_files(spark, [file for file in files if file.partition == value], schema).withColumn(
                name, F.lit(value)
            )
            for value in dict.fromkeys(file.partition for file in files)
        ]
        return reduce(lambda left, right: left.union(right), frames)
    except AnalysisException as error:
        if "PATH_NOT_FOUND" not in str(error):
            raise
        raise snapshot.gone_error() from error


def overwrite(frame: DataFrame, location: str, *, time: str | None = None) -> Snapshot:
    """Replace a table's rows in one commit. Its earlier versions stay readable."""
    frame = plainly_typed(frame)
    with new_files(location) as folder:
        files = write_files(ArrowRows.of_frame(frame), folder, time=time)
        return commit(frame.sparkSession, location, TableFiles(frame.schema, files))


def commit(spark: SparkSession, location: str, table: TableFiles) -> Snapshot:
    """Make these files the table."""
    schema = nullable(StructType([StructField(field.name, field.dataType) for field in table.schema]))
    table, version, removed = replace(table, schema=schema), 0, []
    if versions := delta_log.versions(location):
        if last := delta_log.table_files(location, versions[-1]):
            table, removed = replace(table, id=last.id), list(last.files)
        else:
            # Only Delta itself knows which files another writer's version has.
            foreign = Snapshot(location=location, version=versions[-1])
            table = replace(table, id=tables.table_id(spark, foreign))
            tables.replace_rows(spark.createDataFrame([], "empty int"), location, in_catalog=False)
        version = delta_log.versions(location)[-1] + 1
    delta_log.commit_overwrite(location, version, table, removed=removed)
    return Snapshot(location=location, version=version)


def appendable(snapshot: Snapshot) -> TableFiles | None:
    """Return a version if it is ours and the latest. A killed run may have left a later one that no manifest names."""
    is_latest = delta_log.versions(snapshot.location)[-1:] == [snapshot.version]
    return delta_log.table_files(snapshot.location, snapshot.version) if is_latest else None


def append(snapshot: Snapshot, files: Sequence[DataFile]) -> Snapshot:
    """Add files to a version that is `appendable`."""
    delta_log.commit_append(snapshot.location, snapshot.version + 1, files)
    return Snapshot(location=snapshot.location, version=snapshot.version + 1)


def empty(spark: SparkSession, location: str) -> Snapshot:
    """Leave the table with its columns and no rows."""
    schema = read(spark, Snapshot(location=location, version=delta_log.versions(location)[-1])).schema
    return commit(spark, location, TableFiles(schema, []))


def plainly_typed(frame: DataFrame) -> DataFrame:
    """Turn each column into text that a table with no special features could not store."""
    variants = [name for name, type_name in frame.dtypes if re.search(r"\bvariant\b(?!:)", type_name)]
    return tables.storable(with_columns(frame, {name: column(name).cast("string") for name in variants}))


def vacuum(spark: SparkSession, location: str, *, keep: int, needed: Collection[int]) -> None:
    """Delete every file that no version has from the oldest of the last `keep` and the `needed` ones on."""
    versions = delta_log.versions(location)
    oldest = min([*versions[-keep:], *(version for version in needed if version in versions)], default=None)
    names: set[str] = set()
    if oldest is not None:
        # Delta may refuse to list an old version. Each of its files is still in the table, or has since been removed.
        later = [action for version in versions if version > oldest for action in delta_log.actions(location, version)]
        paths = [
            *_paths_in(spark, location, versions[-1]),
            *(each["remove"]["path"] for each in later if "remove" in each),
        ]
        names = {posixpath.basename(unquote(path)) for path in paths}
    filesystem, root = storage.locate(location)
    for path in filesystem.find(root):
        name = posixpath.basename(path).removeprefix(".").removesuffix(".crc")
        if name.endswith(".parquet") and name not in names and "_delta_log" not in posixpath.relpath(path, root):
            filesystem.rm_file(path)


def erase_before(spark: SparkSession, emptied: Snapshot) -> None:
    """Delete the files and the log of every version before one that `empty` made. An old log's statistics hold ids."""
    location, version = emptied.location, emptied.version
    table = delta_log.table_files(location, version)
    assert table is not None and not table.files
    delta_log.write_empty_checkpoint(location, version, table)
    filesystem, log = storage.locate(storage.join(location, "_delta_log"))
    for path in filesystem.find(log):
        if (entry := _LOG_ENTRY.fullmatch(posixpath.basename(path))) and int(entry[1]) < version:
            filesystem.rm_file(path)
    vacuum(spark, location, keep=1, needed=[version])


def _paths_in(spark: SparkSession, location: str, version: int) -> list[str]:
    if table := delta_log.table_files(location, version):
        return [file.path for file in table.files]
    return Snapshot(location=location, version=version).read(spark).inputFiles()


def _adds_from(location: str, version: int, folder: str) -> bool:
    table = delta_log.table_files(location, version)
    return table is not None and any(file.path.startswith(folder) for file in table.files)
