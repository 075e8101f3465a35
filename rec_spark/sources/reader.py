"""Open any source as a Spark frame: files, a URL, a zip archive, a Delta path, a table or a DataFrame."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from rec_spark import storage
from rec_spark.config.data import Format, ReadOptions
from rec_spark.errors import RecSparkError
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake import tables
from rec_spark.lake.names import with_implied_columns, with_names_spelled_as
from rec_spark.lake.tables import Snapshot, VersionGoneError
from rec_spark.lake.tasks import ArrowRows, renamed
from rec_spark.sources import downloads
from rec_spark.sources.delimited import read_delimited
from rec_spark.sources.files import (
    WORKBOOK_SUFFIXES,
    File,
    format_of,
    is_catalog_table,
    list_files,
    refuse_table_files,
)
from rec_spark.sources.json_files import read_json_files
from rec_spark.sources.origins import Origins
from rec_spark.sources.parquet_files import read_parquet_files
from rec_spark.sources.svmlight import holds_group_sizes, read_svmlight, with_sizes_stamp
from rec_spark.sources.times import settled_form
from rec_spark.sources.values import ValueFormat
from rec_spark.terminal import say

_TABLE_FORMATS = ("delta", "table")


@dataclass(frozen=True)
class Source:
    name: str
    """The name to show in messages. It has no secrets in it."""
    frame: DataFrame
    """Rows that could not be parsed have the reason in a `FAULT` column. The rows of files have a `POSITION`."""
    value_format: ValueFormat
    identity: object = None
    """A value that changes when the rows do. A DataFrame or a view has none."""
    snapshot: Snapshot | None = None
    """The pinned version, if the source is a Delta table."""
    format: Format | None = None
    """The file format, if the source is files."""
    origins: Origins | None = None
    """The files that were read, if the source is files."""
    rows: ArrowRows | None = None
    """The frame's rows under its names, if tasks can read them without the JVM."""

    def with_frame(self, frame: DataFrame) -> "Source":
        """Return the source with other rows or columns, which only Spark can compute."""
        return replace(self, frame=frame, rows=None)

    def with_names(self, wanted: Collection[str], implied: Mapping[str, str] | None = None) -> "Source":
        """Give the source each of the `wanted` names that it has in some way, and the `implied` columns it lacks."""
        frame = with_implied_columns(with_names_spelled_as(self.frame, wanted, source=self.name), implied or {})
        if self.rows is None or len(frame.columns) > len(self.frame.columns):
            return self.with_frame(frame)
        return replace(self, frame=frame, rows=self.rows.each(partial(renamed, names=frame.columns)))

    def in_tasks(self, names: Sequence[str]) -> ArrowRows:
        if self.rows is None:
            return ArrowRows.of_frame(self.frame, {name: name for name in names})
        return self.rows.each(lambda batch: batch.select(list(names)))

    @property
    def name_for_columns(self) -> str:
        """The name under which to report a missing column. The files that were not read this time may have it."""
        if self.origins is None or self.origins.is_one_file:
            return self.name
        return storage.without_secrets(next(iter(self.origins.paths.values())))

    @property
    def is_files(self) -> bool:
        """Whether the rows are read from plain files, and not from a table or a DataFrame."""
        return self.format is not None

    @property
    def is_delimited(self) -> bool:
        return self.format == "csv"

    def with_time_settled(self, name: str | None, *, earlier: TimeForm | None) -> "Source":
        """Settle the form of the time column, if the source has it. If its values fit several, `earlier` decides."""
        if name is None or name not in self.frame.columns:
            return self
        form = settled_form(
            self.frame,
            name,
            self.value_format.time,
            earlier=earlier,
            is_delta=self.snapshot is not None,
            rows=self.rows,
        )
        return replace(self, value_format=replace(self.value_format, time=form))


@dataclass(frozen=True)
class SourceFiles:
    """The files of a source, located but not yet read."""

    name: str
    path: str
    """The file, folder or glob, after any download or unpacking."""
    format: Format
    files: list[File]
    """The files that hold rows."""
    identity: list[File]
    """All of the source's files, including those that hold SVMlight group sizes."""


@dataclass(frozen=True)
class SourceReader:
    """Opens sources with the options of a `data` section."""

    get_spark: Callable[[], SparkSession]
    """Files are listed without it, so that finding them unchanged starts no Spark."""
    data: ReadOptions
    cache: str
    wanted: Collection[str] = ()
    """The columns to look for, whatever their letter case."""
    numbers: Collection[str] = ()
    """Names or globs of the numeric columns, from which the decimal mark is detected."""
    fallback_format: Format | None = None
    """The format of files whose names do not tell it, where `data.format` is not set."""
    refresh: bool = False
    """Whether to fetch a URL again, and to make every other cached copy of a file again."""
    fresh_copies: set[str] = field(default_factory=set)
    """The copies refreshed so far. Readers that are derived from this one share it, so each is refreshed once."""

    @property
    def spark(self) -> SparkSession:
        return self.get_spark()

    def for_other_source(self) -> "SourceReader":
        """Return a reader for a source that borrows the main source's options, such as a test set or a file to score.

        `data.version` and `data.format` describe the main source alone. The version is therefore dropped, and the
        format becomes a fallback that a file's name overrules.
        """
        fallback_format = None if self.data.format in _TABLE_FORMATS else self.data.format
        data = self.data.model_copy(update={"version": None, "format": None})
        return replace(self, data=data, fallback_format=fallback_format)

    def open(self, source: "str | DataFrame") -> Source:
        """Open the whole of a source."""
        located = self.locate(source)
        if isinstance(located, SourceFiles):
            return self.read(located, located.files)
        return located

    def is_files(self, source: str) -> bool:
        """Whether a source is known to be plain files, without asking Spark."""
        # Only Spark may be able to open a URL, and `locate` explains any error.
        with suppress(Exception):
            is_download = downloads.is_download(source)
            return is_download or not (
                is_catalog_table(source, self.data.format) or tables.is_delta(storage.absolute(source))
            )
        return False

    def locate(self, source: "str | DataFrame") -> Source | SourceFiles:
        """List a source's files, so that the caller can choose which to `read`. Any other source is opened at once."""
        if not isinstance(source, str):
            return self._source("the DataFrame", source)
        if downloads.is_download(source):
            path = downloads.download(source, self._cache)
        elif is_catalog_table(source, self.data.format):
            return self._table(source)
        else:
            path = storage.absolute(source)

        name = storage.without_secrets(source)
        if path.lower().endswith(".zip") and storage.exists(path):
            path = downloads.extract(path, self.data.member, self._cache)
        if self._is_delta(path):
            return self._delta(name, tables.latest(self.spark, path))
        if self.data.format == "delta":
            raise RecSparkError(f"data.format is delta, but {name} is not a Delta table: it has no _delta_log.")
        if self.data.version is not None:
            raise RecSparkError(f"data.version is for a Delta source, and {name} is not one.")
        return self._list_files(name, path)

    def read(self, located: SourceFiles, files: list[File]) -> Source:
        """Read some or all of a source's files. The result has the identity of the whole source."""
        spark, folder, paths = self.spark, located.path, {file.path: file.path for file in files}
        value_format, rows = ValueFormat.declared_in(self.data), None
        if located.format == "json":
            frame = read_json_files(spark, folder, list(paths), encoding=self.data.encoding, used=self._used)
        elif located.format == "svmlight":
            frame, paths = read_svmlight(spark, files, wanted=self.wanted, cache=self._cache)
        else:
            if located.format == "parquet":
                read = read_parquet_files(spark, folder, list(paths), used=self._used, numbers=self.numbers)
            else:
                quote = {"quote": ""} if located.format == "criteo" else {}
                data = self.data.model_copy(update={"format": located.format, **quote})
                read, value_format = read_delimited(
                    spark, folder, files, data, wanted=self.wanted, numbers=self.numbers
                )
            frame, rows, paths = read.rows.frame(read.schema), read.rows, read.paths
        origins = Origins(paths, self.data.encoding, is_one_file=files[0].path == folder)
        source = Source(located.name, frame, value_format, located.identity, None, located.format, origins, rows)
        return source.with_names(self.wanted)

    def _is_delta(self, path: str) -> bool:
        """Ask fsspec, or else Spark, which may have a client or credentials for the URL that fsspec lacks."""
        try:
            return tables.is_delta(path)
        except Exception:
            # Each store's library has errors of its own.
            with suppress(PySparkException, Py4JJavaError):
                if storage.is_url(path) and tables.latest(self.spark, path):
                    return True
            raise

    @property
    def _used(self) -> list[str]:
        """The names and globs of the columns whose faults matter."""
        return [*self.wanted, *self.numbers]

    @property
    def _cache(self) -> downloads.Cache:
        return downloads.Cache(self.cache, self.refresh, self.fresh_copies)

    def _source(
        self, name: str, frame: DataFrame, identity: object = None, *, snapshot: Snapshot | None = None
    ) -> Source:
        return Source(name, frame, ValueFormat.declared_in(self.data), identity, snapshot).with_names(self.wanted)

    def _table(self, name: str) -> Source:
        if not self.spark.catalog.tableExists(tables.table_name(name)):
            raise RecSparkError(f"There is no file or table named {name}.")
        described = self.spark.sql(f"DESCRIBE TABLE EXTENDED {tables.table_name(name)}").collect()
        if any(key == "Provider" and value.lower() == "delta" for key, value, *_ in described):
            try:
                return self._delta(name, tables.latest(self.spark, name, in_catalog=True))
            except (VersionGoneError, PySparkException, Py4JJavaError):
                # On Databricks a materialized view has no history, and a table that has row filters or column masks
                # allows no time travel.
                if self.data.version is not None:
                    raise
                say(f"No version of {name} can be pinned, so it is read as it is now.")
        return self._source(name, self.spark.table(tables.table_name(name)))

    def _delta(self, name: str, snapshot: Snapshot) -> Source:
        if self.data.version is not None:
            if self.data.version > snapshot.version:
                raise RecSparkError(
                    f"data.version is {self.data.version}, but {name} ends at version {snapshot.version}."
                )
            snapshot = snapshot.model_copy(update={"version": self.data.version})
        identity = (tables.table_id(self.spark, snapshot), snapshot.version)
        return self._source(name, snapshot.read(self.spark), identity, snapshot=snapshot)

    def _list_files(self, name: str, path: str) -> SourceFiles:
        files = list_files(path, movielens="movielens" in (self.data.format, self.fallback_format))
        refuse_table_files(path, files)
        file_format = self._file_format(files)
        if file_format != "svmlight":
            return SourceFiles(name, path, file_format, files, identity=files)
        stamped_files = [with_sizes_stamp(file) for file in files]
        row_files = [file for file in stamped_files if not holds_group_sizes(file)]
        if not row_files:
            raise RecSparkError(f"{name} has only the sizes of groups. Name the file that has the rows.")
        return SourceFiles(name, path, file_format, row_files, identity=stamped_files)

    def _file_format(self, files: list[File]) -> Format:
        """Go by `data.format`, then by the files' names, then by `fallback_format`. The default is CSV."""
        if workbook := next((file for file in files if file.name.lower().endswith(WORKBOOK_SUFFIXES)), None):
            raise RecSparkError(
                f"{workbook.path} is a spreadsheet's workbook. Save the sheet as CSV, and name that file."
            )
        if self.data.format and self.data.format not in _TABLE_FORMATS:
            return self.data.format
        by_name = format_of(files)
        # Criteo's files are delimited text, so a suffix such as `.tsv` does not contradict that format.
        if by_name == "csv" and self.fallback_format == "criteo":
            return "criteo"
        return by_name or self.fallback_format or "csv"
