"""Decide whether writing to one path or table would change the rows of another, however each is spelt."""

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
    """The paths and the table in which a source or an output keeps its rows."""

    paths: set[str] = field(default_factory=set)
    """Files and folders, each in its canonical spelling."""
    globs: set[str] = field(default_factory=set)
    """Each glob as a regular expression, since files that are written later may match it."""
    table: tuple[str, ...] | None = None
    """The parts of a table's full name, in lower case."""

    def is_changed_by(self, output: "Footprint", *, new_files: list[str]) -> bool:
        """Whether writing `output` changes these rows. `new_files` are examples of what it puts in its folder."""
        if self.table is not None and self.table == output.table:
            return True
        if any(is_within(path, target) or is_within(target, path) for path in self.paths for target in output.paths):
            return True
        written = [*output.paths, *(storage.join(target, name) for target in output.paths for name in new_files)]
        # A folder that matches a glob is read with all that is in it.
        affected = [ancestor for path in written for ancestor in _path_and_parents(path)]
        return any(re.match(pattern, path) for pattern in self.globs for path in affected)


def canonical(path: str) -> str:
    """Return the one canonical spelling of an absolute path or a URL, whether the user or Spark wrote it."""
    if not path.startswith("/"):
        path = storage.absolute(path)
    if not storage.is_url(path):
        return os.path.realpath(path)
    scheme, _, rest = path.partition("://")
    return f"{re.sub('^s3[an]$', 's3', scheme.lower())}://{posixpath.normpath(rest)}"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def footprint_of_file(path: str) -> Footprint:
    """Return the footprint of one file or folder. That of a symbolic link has both the link and its target."""
    folder, name = posixpath.split(path)
    if storage.is_url(path):
        return Footprint({canonical(path)})
    return Footprint({canonical(path), os.path.normpath(storage.join(canonical(folder), name))})


def footprint_of_files(path: str) -> Footprint:
    """Return the footprint of a source that is a file, a folder or a glob."""
    paths = footprint_of_file(path).paths
    globs = set()
    roots = [path]
    if glob.has_magic(path) and (storage.is_url(path) or not os.path.exists(path)):
        segments = path.split("/")
        first_pattern = next(position for position, segment in enumerate(segments) if glob.has_magic(segment))
        folder = canonical("/".join(segments[:first_pattern]) or "/").rstrip("/")
        globs.add(re.escape(f"{folder}/") + glob_translate("/".join(segments[first_pattern:])))
        roots = glob.glob(path, recursive=True)
    if storage.is_on_disk(path):
        links = [link for root in roots for link in _links_under(root)]
        paths.update(map(canonical, [*roots, *links]))
    return Footprint(paths, globs)


def footprint_of_table(spark: SparkSession, name: str) -> Footprint:
    """Return the footprint of a table or a view, which need not exist."""
    parts = name_parts(name)
    if len(parts) == 2 and parts[0].lower() == "delta" and "/" in parts[1]:
        return footprint_of_file(parts[1])
    defaults = [spark.catalog.currentCatalog(), spark.catalog.currentDatabase()]
    omitted_count = max(3 - len(parts), 0)
    full_name = tuple(identifier.lower() for identifier in [*defaults[:omitted_count], *parts])
    paths = set()
    # A job that only scores may be unable to see the table that the model was trained on.
    with suppress(PySparkException):
        if spark.catalog.tableExists(table_name(name)):
            described = spark.sql(f"DESCRIBE TABLE EXTENDED {table_name(name)}").collect()
            locations = [value for key, value, *_ in described if key == "Location" and "/" in value]
            paths = _paths_of(locations) or footprint_of_frame(spark.table(table_name(name))).paths
    return Footprint(paths, table=full_name)


def footprint_of_frame(frame: DataFrame) -> Footprint:
    return Footprint(_paths_of(frame.inputFiles()))


def _paths_of(uris: list[str]) -> set[str]:
    # Spark percent-encodes the paths of some formats, and not those of others.
    return {canonical(spelling) for uri in uris for spelling in {uri, unquote(uri)}}


def _path_and_parents(path: str) -> list[str]:
    segments = path.split("/")
    return ["/".join(segments[:length]) for length in range(2, len(segments) + 1)]


def _links_under(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        yield from filter(os.path.islink, (os.path.join(parent, name) for name in (*folders, *files)))
