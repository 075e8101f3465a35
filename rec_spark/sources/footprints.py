"""Whether a write to one path or table would change the rows of another, however each is spelt."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from rec_spark import storage
from rec_spark.lake.tables import name_parts, table_name


@dataclass(frozen=True)
class Footprint:
    """Where some rows are kept."""

    paths: set[str] = field(default_factory=set)
    """Files and folders, each in its canonical spelling."""
    globs: set[str] = field(default_factory=set)
    """A regular expression for each glob, which files that are written later may match."""
    table: tuple[str, ...] | None = None
    """The parts of a table's full name, in lower case."""

    def is_changed_by(self, output: "Footprint", *, new_files: list[str]) -> bool:
        """`new_files` are examples of what the output puts in its folder."""
        if self.table is not None and self.table == output.table:
            return True
        if any(is_within(path, target) or is_within(target, path) for path in self.paths for target in output.paths):
            return True
        written = [*output.paths, *(storage.join(target, name) for target in output.paths for name in new_files)]
        # A folder that matches a glob is read with all that is in it.
        return any(
            re.match(pattern, ancestor) for pattern in self.globs for path in written for ancestor in _lineage(path)
        )


def canonical(path: str) -> str:
    """One spelling for an absolute path or a URL, be it the user's or Spark's."""
    path = re.sub(r"^file:/+|^dbfs:/+(?=Volumes/)", "/", path)
    path = re.sub(r"^dbfs:/+", "/dbfs/", path)
    if not storage.is_url(path):
        return os.path.realpath(path)
    scheme, _, rest = path.partition("://")
    return f"{re.sub('^s3[an]$', 's3', scheme.lower())}://{posixpath.normpath(rest)}"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def footprint_of_file(path: str) -> Footprint:
    """Of one file or folder. A link counts both where it is and where it leads."""
    folder, name = posixpath.split(path)
    if storage.is_url(path):
        return Footprint({canonical(path)})
    return Footprint({canonical(path), os.path.normpath(storage.join(canonical(folder), name))})


def footprint_of_files(path: str) -> Footprint:
    """Of a source that is a file, a folder or a glob."""
    paths, globs, roots = footprint_of_file(path).paths, set(), [path]
    if glob.has_magic(path) and (storage.is_url(path) or not os.path.exists(path)):
        parts = path.split("/")
        first_pattern = next(position for position, part in enumerate(parts) if glob.has_magic(part))
        folder = canonical("/".join(parts[:first_pattern]) or "/").rstrip("/")
        globs.add(re.escape(f"{folder}/") + glob_translate("/".join(parts[first_pattern:])))
        roots = glob.glob(path, recursive=True)
    if storage.is_on_disk(path):
        paths.update(map(canonical, [*roots, *(link for root in roots for link in _links_under(root))]))
    return Footprint(paths, globs)


def footprint_of_table(spark: SparkSession, name: str) -> Footprint:
    """Of a table or a view, which need not exist."""
    parts = name_parts(name)
    if len(parts) == 2 and parts[0].lower() == "delta" and "/" in parts[1]:
        return footprint_of_file(parts[1])
    defaults = [spark.catalog.currentCatalog(), spark.catalog.currentDatabase()]
    full_name = tuple(part.lower() for part in [*defaults[: max(3 - len(parts), 0)], *parts])
    paths = set()
    # A job that only scores may be unable to see the table that the model was trained on.
    with suppress(PySparkException):
        if spark.catalog.tableExists(table_name(name)):
            described = spark.sql(f"DESCRIBE TABLE EXTENDED {table_name(name)}").collect()
            locations = [row[1] for row in described if row[0] == "Location" and "/" in row[1]]
            paths = _paths_of(locations) or footprint_of_frame(spark.table(table_name(name))).paths
    return Footprint(paths, table=full_name)


def footprint_of_frame(frame: DataFrame) -> Footprint:
    return Footprint(_paths_of(frame.inputFiles()))


def _paths_of(uris: list[str]) -> set[str]:
    # Spark percent-encodes the paths of some formats, and not those of others.
    return {canonical(spelling) for uri in uris for spelling in {uri, unquote(uri)}}


def _lineage(path: str) -> list[str]:
    """The path, and each folder above it."""
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(2, len(parts) + 1)]


def _links_under(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        yield from filter(os.path.islink, (os.path.join(parent, name) for name in (*folders, *files)))
