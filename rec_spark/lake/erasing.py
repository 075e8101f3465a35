"""Replacing one of our Delta tables so that nothing of its earlier versions remains, in its files or in its log."""

import posixpath
import re
import time
from collections.abc import Collection
from urllib.parse import unquote

from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.tables import Snapshot

_LOG_ENTRY = re.compile(r"\.?(\d{20})\..*")
# A checkpoint is one file, which may have a UUID in its name, or else numbered parts.
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[0-9a-f-]{36})?\.(?:parquet|json)")
CHECKPOINT_WAIT_SECONDS = 30.0


def start_afresh(spark: SparkSession, location: str) -> None:
    """Empty the table, and make the next commit a checkpoint. Pinned versions stay readable until `erase_before`.

    A commit repeats the statistics of the files that it removes, which may be ids. So the next one must remove none.
    """
    tables.overwrite(tables.latest(spark, location).read(spark).limit(0), location)
    spark.sql(f"ALTER TABLE {tables.identifier(location, False)} SET TBLPROPERTIES ('delta.checkpointInterval' = '1')")


def erase_before(spark: SparkSession, location: str, kept: Collection[int]) -> None:
    """Delete the log before the `kept` versions, and every file that none of them has.

    VACUUM cannot do this, since it goes by age, and leaves the log.
    """
    _require_checkpoint(location, min(kept))
    spark.sql(
        f"ALTER TABLE {tables.identifier(location, False)} UNSET TBLPROPERTIES IF EXISTS ('delta.checkpointInterval')"
    )
    frames = [Snapshot(location=location, version=version).read(spark) for version in kept]
    needed = {posixpath.basename(unquote(path)) for frame in frames for path in frame.inputFiles()}
    filesystem, root = storage.locate(location)
    for path in filesystem.find(root):
        name = posixpath.basename(path)
        if "_delta_log" in posixpath.relpath(path, root):
            is_old = (entry := _LOG_ENTRY.fullmatch(name)) is not None and int(entry[1]) < min(kept)
        else:
            is_old = name.removeprefix(".").removesuffix(".crc") not in needed
        if is_old:
            filesystem.rm_file(path)


def _require_checkpoint(location: str, version: int) -> None:
    """Delta commits even if it fails to write the checkpoint, without which the version needs the earlier log."""
    deadline = time.monotonic() + CHECKPOINT_WAIT_SECONDS
    while not has_checkpoint(storage.children(storage.join(location, "_delta_log")), version):
        if time.monotonic() >= deadline:
            raise RecSparkError(
                f"Delta has written no checkpoint of version {version} of {storage.without_secrets(location)}, so "
                "its earlier versions cannot be deleted safely, and still have the ids. Run the purge again."
            )
        time.sleep(1)


def has_checkpoint(log_files: Collection[str], version: int) -> bool:
    files = [file for file in map(_CHECKPOINT.fullmatch, log_files) if file and int(file[1]) == version]
    part_counts = [int(file[2] or 1) for file in files]
    return any(part_counts.count(count) >= count for count in part_counts)
