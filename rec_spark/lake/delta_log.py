"""The Delta log of our own tables, which is written and read without the JVM.

A commit is one JSON file, put in place atomically through fsspec, so it works wherever the workspace does and with the
same credentials. It needs no arbitration between writers, since only the holder of the pipeline's lock writes.
"""

import json
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql.types import StructType

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.data_files import DataFile

_ENGINE = "rec_spark"
_COMMIT = re.compile(r"\d{20}\.json")
_PROPERTIES = {
    # Manifests and models pin versions. By default Delta forgets a version's files after a week, and from 4.1 on it
    # then refuses to read the version. It is `clean` that decides what is deleted.
    "delta.deletedFileRetentionDuration": "interval 366 days",
    "delta.logRetentionDuration": "interval 366 days",
}
_PLAIN_PROTOCOL = {"minReaderVersion": 1, "minWriterVersion": 2}
_NTZ_FEATURES = {"readerFeatures": ["timestampNtz"], "writerFeatures": ["timestampNtz"]}
Action = dict[str, Any]


@dataclass(frozen=True)
class TableFiles:
    """One version of a table."""

    schema: StructType
    files: Sequence[DataFile]
    partition_column: str | None = None
    """The files do not hold this column."""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


def commit_path(location: str, version: int) -> str:
    return storage.join(location, "_delta_log", f"{version:020d}.json")


def versions(location: str) -> list[int]:
    """Return the versions whose commits the log has, in order."""
    names = filter(_COMMIT.fullmatch, storage.children(storage.join(location, "_delta_log")))
    found = [int(name.removesuffix(".json")) for name in names]
    # A mounted store may list a folder as it was a moment ago.
    while storage.exists(commit_path(location, following := found[-1] + 1 if found else 0)):
        found.append(following)
    return found


def actions(location: str, version: int) -> list[Action]:
    return [json.loads(line) for line in storage.read_bytes(commit_path(location, version)).splitlines() if line]


def table_files(location: str, version: int) -> TableFiles | None:
    """Return a version, or None if it is gone or another program wrote it, in which case Spark has to read it."""
    try:
        return _table_files(location, version, storage.read_bytes(commit_path(location, version)))
    except FileNotFoundError:
        return None


@lru_cache(maxsize=16)
def _table_files(location: str, version: int, _commit: bytes) -> TableFiles | None:
    """The commit is in the cache's key, since a table may be removed and written again."""
    files: list[DataFile] = []
    for earlier in range(version, -1, -1):
        commit = actions(location, earlier)
        if commit[0].get("commitInfo", {}).get("engineInfo") != _ENGINE:
            return None
        files[:0] = [_file_of(location, action["add"]) for action in commit if "add" in action]
        # An overwrite describes the whole table, and an append only its own files.
        if metadata := next((action["metaData"] for action in commit if "metaData" in action), None):
            schema = StructType.fromJson(json.loads(metadata["schemaString"]))
            return TableFiles(schema, files, next(iter(metadata["partitionColumns"]), None), metadata["id"])
    return None


def commit_overwrite(location: str, version: int, table: TableFiles, *, removed: Sequence[DataFile]) -> None:
    now = _now()
    removals = [
        {"remove": {"path": _relative(location, each), "deletionTimestamp": now, "dataChange": True}}
        for each in removed
    ]
    additions = [_addition(location, file, table.partition_column) for file in table.files]
    _commit(location, version, "Overwrite", [*_description(table), *removals, *additions], table.files)


def commit_append(location: str, version: int, files: Sequence[DataFile]) -> None:
    _commit(location, version, "Append", [_addition(location, file, None) for file in files], files)


def write_empty_checkpoint(location: str, version: int, table: TableFiles) -> None:
    """Write the checkpoint of a version that has no files, so that no reader needs the log before it."""
    text, texts, mapping = pa.string(), pa.list_(pa.string()), pa.map_(pa.string(), pa.string())
    protocol = dict.fromkeys(_PLAIN_PROTOCOL, pa.int32()) | dict.fromkeys(_NTZ_FEATURES, texts)
    metadata = {"id": text, "format": pa.struct({"provider": text, "options": mapping}), "schemaString": text}
    metadata |= {"partitionColumns": texts, "configuration": mapping, "createdTime": pa.int64()}
    # Delta 4.4 looks for the columns of the files, even where there are none.
    shared = {"path": text, "partitionValues": mapping, "size": pa.int64(), "dataChange": pa.bool_()}
    added = shared | {"modificationTime": pa.int64(), "stats": text, "tags": mapping}
    removed = shared | {"deletionTimestamp": pa.int64()}
    columns = {"protocol": protocol, "metaData": metadata, "add": added, "remove": removed}
    schema = pa.schema({name: pa.struct(fields) for name, fields in columns.items()})
    with storage.atomic_write(commit_path(location, version).replace(".json", ".checkpoint.parquet")) as file:
        pq.write_table(pa.Table.from_pylist(_description(table), schema), file)
    with storage.atomic_write(storage.join(location, "_delta_log", "_last_checkpoint")) as file:
        file.write(json.dumps({"version": version, "size": 2}).encode())


def _description(table: TableFiles) -> list[Action]:
    schema = table.schema.json()
    protocol = (
        {"minReaderVersion": 3, "minWriterVersion": 7, **_NTZ_FEATURES}
        if '"timestamp_ntz"' in schema
        else _PLAIN_PROTOCOL
    )
    metadata = {
        "id": table.id,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": schema,
        "partitionColumns": [table.partition_column] if table.partition_column else [],
        "configuration": _PROPERTIES,
        "createdTime": _now(),
    }
    return [{"protocol": protocol}, {"metaData": metadata}]


def _addition(location: str, file: DataFile, partition_column: str | None) -> Action:
    tags = {"size": file.size, "oldest": file.oldest, "newest": file.newest}
    fields = {
        "path": _relative(location, file),
        "partitionValues": {partition_column: file.partition} if partition_column else {},
        "size": file.stored_size,
        "modificationTime": _now(),
        "dataChange": True,
        "stats": json.dumps({"numRecords": file.rows}),
        "tags": {name: str(value) for name, value in tags.items() if value is not None},
    }
    return {"add": fields}


def _file_of(location: str, addition: Action) -> DataFile:
    return DataFile(
        storage.join(location, addition["path"]),
        rows=json.loads(addition["stats"])["numRecords"],
        stored_size=addition["size"],
        partition=next(iter(addition["partitionValues"].values()), None),
        **{name: int(value) for name, value in addition["tags"].items()},
    )


def _commit(location: str, version: int, mode: str, changes: list[Action], added: Sequence[DataFile]) -> None:
    info: Action = {
        "timestamp": _now(),
        "operation": "WRITE",
        "operationParameters": {"mode": mode},
        "engineInfo": _ENGINE,
    }
    info["operationMetrics"] = {"numFiles": str(len(added)), "numOutputRows": str(sum(file.rows for file in added))}
    path = commit_path(location, version)
    if storage.exists(path):
        raise RecSparkError(f"Another program has just written to {storage.without_secrets(location)}. Run again.")
    with storage.atomic_write(path) as file:
        file.write("".join(f"{json.dumps(action)}\n" for action in ({"commitInfo": info}, *changes)).encode())


def _relative(location: str, file: DataFile) -> str:
    return file.path.removeprefix(f"{location}/")


def _now() -> int:
    return int(time.time() * 1000)
