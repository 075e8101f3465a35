"""Any source, as a frame."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.data import Format, ReadOptions
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.columns import column
from rec_spark.lake.tables import Snapshot
from rec_spark.sources import downloads
from rec_spark.sources.delimited import read_delimited
from rec_spark.sources.files import File, format_of, list_files, load, looks_like_table
from rec_spark.sources.identity import with_file_position
from rec_spark.sources.parsing import FAULT, ValueFormat, with_names_spelled_as
from rec_spark.sources.svmlight import holds_group_sizes, read_svmlight, with_sizes_stamp


@dataclass(frozen=True)
class Source:
    name: str
    """As a message may show it."""
    frame: DataFrame
    """Rows that could not be parsed have the reason in a `FAULT` column."""
    value_format: ValueFormat
    identity: object = None
    """Changes when the rows do. A DataFrame or a view has none."""
    snapshot: Snapshot | None = None
    """Where the source is a Delta table."""
    format: Format | None = None
    """Where the source is files."""


@dataclass(frozen=True)
class SourceReader:
    """Opens sources in the way that a `data` section says."""

    spark: SparkSession
    data: ReadOptions
    cache: str
    wanted: Collection[str] = ()
    """The columns to look for, whatever their letter case."""
    numbers: Collection[str] = ()
    trust_names: bool = False
    """Let a file's name overrule `data.format`, which was written for another source."""
    choose: Callable[[str, list[File]], list[File]] | None = None
    """Given a source's folder and its files, those to read."""
    with_position: bool = False
    """Give the rows of files a `POSITION` column."""
    refresh: bool = False
    """Fetch a URL again, and make each other copy of a file again."""
    fresh_copies: set[str] = field(default_factory=set)
    """Shared with the readers that are made from this one, so that each copy is refreshed once."""

    def open(self, source: "str | DataFrame") -> Source:
        if not isinstance(source, str):
            return self._source("the DataFrame", source)
        name = storage.without_secrets(source)
        path = downloads.download(source, self._cache) if downloads.is_download(source) else storage.absolute(source)
        if not storage.exists(path) and (looks_like_table(source) or self._declared("table")):
            return self._table(source)
        if path.lower().endswith(".zip") and storage.exists(path):
            path = downloads.extract(path, self.data.member, self._cache)
        if tables.is_delta(path):
            return self._delta(name, tables.latest(self.spark, path))
        if self._declared("delta"):
            raise RecSparkError(f"data.format is delta, but {name} is not a Delta table: it has no _delta_log.")
        if self.data.version is not None:
            raise RecSparkError(f"data.version is for a Delta source, and {name} is not one.")
        return self._files(name, path, list_files(path, movielens=self.data.format == "movielens"))

    @property
    def _cache(self) -> downloads.Cache:
        return downloads.Cache(self.cache, self.refresh, self.fresh_copies)

    def _declared(self, kind: Format) -> bool:
        return self.data.format == kind and not self.trust_names

    def _source(
        self,
        name: str,
        frame: DataFrame,
        identity: object = None,
        *,
        decimal: str | None = None,
        snapshot: Snapshot | None = None,
    ) -> Source:
        value_format = ValueFormat(decimal or self.data.decimal, self.data.time_format)
        return Source(name, with_names_spelled_as(frame, self.wanted, source=name), value_format, identity, snapshot)

    def _table(self, name: str) -> Source:
        if not self.spark.catalog.tableExists(tables.table_name(name)):
            raise RecSparkError(f"There is no file or table named {name}.")
        described = self.spark.sql(f"DESCRIBE TABLE EXTENDED {tables.table_name(name)}").collect()
        if any(row[0] == "Provider" and row[1].lower() == "delta" for row in described):
            return self._delta(name, tables.latest(self.spark, name, in_catalog=True))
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

    def _files(self, name: str, path: str, files: list[File]) -> Source:
        kind: Format | None = self.data.format if self.data.format not in ("delta", "table") else None
        if kind is None or (self.trust_names and format_of(files) and (kind, format_of(files)) != ("criteo", "csv")):
            kind = format_of(files) or "csv"
        if kind == "svmlight":
            files = [with_sizes_stamp(file, self._cache) for file in files]
        identity = files
        if kind == "svmlight":
            files = [file for file in files if not holds_group_sizes(file)]
            if not files:
                raise RecSparkError(f"{name} has only the sizes of groups. Name the file that has the rows.")
        files = self.choose(path, files) if self.choose else files
        paths, decimal = [file.path for file in files], None
        if kind == "parquet":
            frame = load(self.spark.read.format("parquet").option("mergeSchema", True), path, paths)
            frame = with_file_position(frame) if self.with_position else frame
        elif kind == "json":
            frame = self._json(path, paths)
        elif kind == "svmlight":
            frame = read_svmlight(self.spark, files, wanted=self.wanted, cache=self._cache)
        else:
            data = self.data.model_copy(update={"format": kind} | ({"quote": ""} if kind == "criteo" else {}))
            frame, decimal = read_delimited(
                self.spark,
                path,
                files,
                data,
                wanted=self.wanted,
                numbers=self.numbers,
                cache=self._cache,
                with_position=self.with_position,
            )
        return replace(self._source(name, frame, identity, decimal=decimal), format=kind)

    def _json(self, folder: str, paths: list[str]) -> DataFrame:
        """One object on each line, or one array of them in each file."""
        with storage.open_file(paths[0], compression="infer") as file:
            is_array = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
        reader = self.spark.read.format("json").options(multiLine=is_array, columnNameOfCorruptRecord=FAULT)
        frame = load(reader, folder, paths)
        if frame.columns == [FAULT]:
            raise RecSparkError(f"{paths[0]} is neither an array of JSON objects, nor one object on each line.")
        frame = with_file_position(frame) if self.with_position else frame
        if FAULT not in frame.columns:
            return frame
        # Spark refuses a query that reads only the column of faults, so this reads another too.
        other = next(name for name in frame.columns if name != FAULT)
        note = F.when(column(other).isNull(), "it is not valid JSON: ").otherwise("it is not a whole JSON object: ")
        return frame.withColumn(FAULT, F.concat(note, column(FAULT)))
