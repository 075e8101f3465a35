"""From a source's name to its files and their format."""

import glob
import posixpath
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, DataFrameReader

from rec_spark import storage
from rec_spark.config.data import Format
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.lake.tables import glob_escaped
from rec_spark.sources.downloads import RATINGS_FILES

_FORMATS: dict[str, Format] = {
    r"u\.data|u[1-5ab]\.(base|test)|ratings\.dat": "movielens",
    r".*\.(csv|tsv|tab|psv)": "csv",
    r".*\.(parquet|pq)": "parquet",
    r".*\.(json|jsonl|ndjson)": "json",
    r".*\.(svm|svmlight|libsvm|letor)": "svmlight",
}
COMPRESSED = re.compile(r"\.(gz|bz2)$")


@dataclass(frozen=True)
class File:
    path: str
    size: int
    changed: str

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


def format_by_name(name: str) -> Format | None:
    name = COMPRESSED.sub("", name.lower())
    return next((found for pattern, found in _FORMATS.items() if re.fullmatch(pattern, name)), None)


def looks_like_table(source: str) -> bool:
    """Whether this reads as `schema.table` or `catalog.schema.table`, and not as a file's name."""
    part = r"([\w-]+|`[^`]+`)"
    is_file = format_by_name(source) or re.search(r"\.(zip|txt|dat|gz|bz2|delta|xlsx?)$", source.lower())
    return bool(re.fullmatch(rf"{part}(\.{part}){{1,2}}", source)) and not is_file


def list_files(path: str, *, movielens: bool = False) -> list[File]:
    """The file at `path`, or the visible files under that folder or matching that glob."""
    filesystem, name = storage.locate(path)
    if filesystem.isfile(name):
        return [_file(path, filesystem.info(name))]
    found = {}
    roots = [name] if filesystem.exists(name) or not glob.has_magic(name) else filesystem.glob(name)
    for root in roots:
        for child, info in filesystem.find(root, detail=True).items():
            if not any(part[:1] in "._" and "=" not in part for part in child[len(root) :].split("/") if part):
                found[path.removesuffix(name) + child] = info
    files = [_file(child, info) for child, info in sorted(found.items())]
    if movielens:
        files = [file for file in files if file.name in RATINGS_FILES] or files
    if not files:
        beside = storage.children(posixpath.dirname(path))
        raise RecSparkError(
            f"There is no file at {storage.without_secrets(path)}.{suggestion(posixpath.basename(path), beside)}"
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


def partition_columns(folder: str, path: str) -> dict[str, str]:
    """The columns that `key=value` folders between `folder` and a file stand for, and the file's values."""
    steps = path.removeprefix(folder).split("/")[1:-1] if path.startswith(f"{folder}/") else []
    pairs = [step.partition("=") for step in steps]
    return {key: unquote(value) for key, _, value in pairs} if all(equals for _, equals, _ in pairs) else {}


def load(reader: DataFrameReader, folder: str, paths: list[str]) -> DataFrame:
    """Read exactly these files, with the columns of any `key=value` folders under `folder`."""
    if partition_columns(folder, paths[0]):
        reader = reader.option("basePath", folder)
    return reader.load([glob_escaped(path) for path in paths])


def _file(path: str, info: dict[str, Any]) -> File:
    changed = next((info[key] for key in ("ETag", "etag", "mtime", "LastModified", "last_modified") if key in info), "")
    return File(path, info["size"], str(changed))
