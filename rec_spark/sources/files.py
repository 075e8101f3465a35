"""Find a source's files and their format, and tell a path from the name of a table."""

import glob
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, DataFrameReader

from rec_spark import storage
from rec_spark.config.data import Format
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.lake.parquet import path_to_read
from rec_spark.lake.tables import is_delta
from rec_spark.sources.downloads import RATINGS_FILES

_FORMATS: dict[str, Format] = {
    r"u\.data|u[1-5ab]\.(base|test)|ratings\.dat": "movielens",
    r".*\.(csv|tsv|tab|psv|inter)": "csv",
    r".*\.(parquet|pq)": "parquet",
    r".*\.(json|jsonl|ndjson)": "json",
    r".*\.(svm|svmlight|libsvm|letor)": "svmlight",
}
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMPRESSED = re.compile(r"\.(gz|bz2)$")


@dataclass(frozen=True)
class File:
    path: str
    size: int
    changed: str
    """The ETag or the modification time."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


def format_by_name(name: str) -> Format | None:
    name = COMPRESSED.sub("", name.lower())
    return next((file_format for pattern, file_format in _FORMATS.items() if re.fullmatch(pattern, name)), None)


def is_catalog_table(name: str, declared_format: Format | None = None) -> bool:
    """Whether a source or an output is a table in the catalog, and not a path. A path that exists always wins."""
    could_be_table = declared_format == "table" or looks_like_table(name)
    return could_be_table and not storage.exists(storage.absolute(name))


def looks_like_table(source: str) -> bool:
    """Whether the name has the form `schema.table` or `catalog.schema.table`, and no known file suffix."""
    identifier = r"([\w-]+|`[^`]+`)"
    has_file_suffix = format_by_name(source) or re.search(r"\.(zip|txt|dat|gz|bz2|delta|xlsx?)$", source.lower())
    return bool(re.fullmatch(rf"{identifier}(\.{identifier}){{1,2}}", source)) and not has_file_suffix


def list_files(path: str, *, movielens: bool = False) -> list[File]:
    """Return the file at `path`, or the visible files that are under that folder or match that glob."""
    filesystem, name = storage.locate(path)
    if filesystem.isfile(name):
        return [_file(path, filesystem.info(name))]
    is_glob = glob.has_magic(name) and not filesystem.exists(name)
    roots = filesystem.glob(name, detail=True) if is_glob else {name: {"type": "directory"}}
    info_by_path = {}
    for root, root_info in roots.items():
        # adlfs cannot give the details of a single file through `find`.
        found = {root: root_info} if root_info["type"] == "file" else filesystem.find(root, detail=True)
        for child, info in found.items():
            if not _is_hidden(child[len(root) :]):
                info_by_path[child] = info
    files = [_file(storage.path_of(child, beside=path), info) for child, info in sorted(info_by_path.items())]
    if movielens:
        files = [file for file in files if file.name in RATINGS_FILES] or files
    if not files:
        siblings = storage.children(posixpath.dirname(path))
        raise RecSparkError(
            f"There is no file at {storage.without_secrets(path)}.{suggestion(posixpath.basename(path), siblings)}"
        )
    return files


def format_of(files: list[File]) -> Format | None:
    formats = {format_by_name(file.name) for file in files}
    if len(formats) > 1:
        raise RecSparkError(
            f"The source holds files of several kinds: {listing((file.name for file in files), most=8)}. "
            "Name one file, or use a glob such as folder/*.csv."
        )
    return formats.pop()


def refuse_table_files(source: str, files: list[File]) -> None:
    """Refuse a folder or a glob of a table's Parquet files, among which are those that the table has replaced."""
    path = next((file.path for file in files if format_by_name(file.name) == "parquet"), source)
    if path == source:
        return
    folder = posixpath.dirname(path)
    subfolders: list[str] = []
    while posixpath.basename(folder) and not folder.endswith(":"):
        # The user may have no access to the folders above the source.
        with suppress(Exception):
            advice = _table_advice(folder, subfolders)
            if advice:
                break
        subfolders.insert(0, posixpath.basename(folder))
        folder = posixpath.dirname(folder)
    else:
        return
    raise RecSparkError(
        f"{storage.without_secrets(source)} has files of {advice} Read as plain Parquet, they would include rows "
        "that have been replaced or deleted."
    )


def _table_advice(folder: str, subfolders: list[str]) -> str | None:
    """Say how to read the table in `folder`, if the files under these subfolders belong to one."""
    name = storage.without_secrets(folder)
    by_name = "Name it as a table of the catalog, or pass it as a DataFrame."
    # Delta keeps its files in partitions, or in folders with random names of two characters. Ours have twelve.
    if all("=" in subfolder or len(subfolder) in (2, 12) for subfolder in subfolders) and is_delta(folder):
        return f"the Delta table {name}. Name that as the source, and choose its rows with data.where."
    if storage.exists(storage.join(folder, ".hoodie")):
        return f"the Hudi table {name}. {by_name}"
    if subfolders[:1] == ["data"]:
        metadata = storage.children(storage.join(folder, "metadata"))
        if any(file_name.endswith(".metadata.json") for file_name in metadata):
            return f"the Iceberg table {name}. {by_name}"
    return None


def partition_columns(folder: str, path: str) -> dict[str, str]:
    """Return a file's partition values by column, if all folders between `folder` and it are named `key=value`."""
    if not path.startswith(f"{folder}/"):
        return {}
    *subfolders, _ = path.removeprefix(f"{folder}/").split("/")
    if not all("=" in subfolder for subfolder in subfolders):
        return {}
    pairs = (subfolder.split("=", 1) for subfolder in subfolders)
    return {key: unquote(value) for key, value in pairs}


def load(reader: DataFrameReader, folder: str, paths: list[str]) -> DataFrame:
    """Read exactly these files, with the columns of any `key=value` folders under `folder`."""
    if partition_columns(folder, paths[0]):
        reader = reader.option("basePath", storage.for_spark(folder))
    return reader.load([path_to_read(path) for path in paths])


def _is_hidden(relative_path: str) -> bool:
    """Whether a name on the path starts with a dot or an underscore, and is not that of a partition."""
    return any(name.startswith((".", "_")) and "=" not in name for name in relative_path.split("/"))


def _file(path: str, info: dict[str, Any]) -> File:
    changed = next((info[key] for key in ("ETag", "etag", "mtime", "LastModified", "last_modified") if key in info), "")
    return File(path, info["size"], str(changed))
