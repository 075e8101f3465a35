"""Delimited text as a frame of strings. Nothing is inferred, so `007` stays `007`."""

import itertools
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from io import TextIOWrapper
from typing import IO

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from rec_spark.config.data import ReadOptions
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, normalized_name, refuse_repeated_names, rows_where
from rec_spark.sources.downloads import Cache
from rec_spark.sources.files import COMPRESSED, File, load, partition_columns
from rec_spark.sources.identity import with_file_position
from rec_spark.sources.parsing import FAULT, UNCLOSED_QUOTE
from rec_spark.sources.sniffing import FileLayout, not_in_encoding, open_text, sniff

# A file in which a quoted field may hold a line break cannot be read in parallel. Below this size that costs nothing.
_SMALL_FILE = 32 * 2**20
MAX_FIELD = 10_000_000


def read_delimited(
    spark: SparkSession,
    folder: str,
    files: list[File],
    data: ReadOptions,
    *,
    wanted: Collection[str],
    numbers: Collection[str],
    cache: Cache,
    with_position: bool = False,
) -> tuple[DataFrame, str | None]:
    """The files' rows with a `FAULT` column, and their decimal mark. Each file may order its columns its own way."""
    with ThreadPoolExecutor(16) as pool:
        sniffed = pool.map(lambda file: sniff(file.path, data, wanted=wanted, numbers=numbers), files)
        layouts = {file: layout for file, layout in zip(files, sniffed, strict=True) if layout}
    if not layouts:
        raise RecSparkError(f"{files[0].path} is empty.")
    marks = {layout.decimal for layout in layouts.values()} - {None}
    if len(marks) > 1:
        raise RecSparkError(f"Some files of {folder} have decimal commas and some have points. Ingest them apart.")

    groups: dict[tuple[FileLayout, tuple[str, ...]], list[str]] = {}
    first, first_layout = next(iter(layouts.items()))
    for file, layout in layouts.items():
        refuse_repeated_names(layout.names, file.path)
        if differing := set(map(normalized_name, layout.names)) ^ set(map(normalized_name, first_layout.names)):
            raise RecSparkError(f"{first.path} and {file.path} differ in the column {min(differing)!r}.")
        multiline = bool(data.quote) and (layout.has_line_breaks or file.size < _SMALL_FILE)
        key = replace(layout, lines_above=0, decimal=None, has_line_breaks=multiline)
        path = _readable(file, layout, data, cache)
        if path != file.path and partition_columns(folder, file.path):
            raise RecSparkError(f"{file.path} is in a partitioned folder, so it must be UTF-8 and start at its header.")
        groups.setdefault((key, tuple(partition_columns(folder, path))), []).append(path)
    frames = [
        _read(spark, folder, paths, layout, partitions, data, with_position=with_position)
        for (layout, partitions), paths in groups.items()
    ]
    return reduce(lambda left, right: left.unionByName(right), frames), marks.pop() if marks else None


def _readable(file: File, layout: FileLayout, data: ReadOptions, cache: Cache) -> str:
    """The file itself, or a copy in UTF-8 and with no title, where Spark needs one."""
    if data.encoding == "utf-8" and not layout.lines_above and file.name[0] not in "._" and ":" not in file.name:
        return file.path

    def write(copy: IO[bytes]) -> None:
        target = TextIOWrapper(copy, encoding="utf-8")
        try:
            with open_text(file.path, data) as source:
                for _ in itertools.islice(source, layout.lines_above):
                    pass
                shutil.copyfileobj(source, target)
        except UnicodeError:
            raise not_in_encoding(file.path, data) from None
        target.detach()

    return cache.staged((file, data.encoding, layout.lines_above), COMPRESSED.sub("", file.name), write)


def _read(
    spark: SparkSession,
    folder: str,
    paths: list[str],
    layout: FileLayout,
    partitions: tuple[str, ...],
    data: ReadOptions,
    *,
    with_position: bool,
) -> DataFrame:
    schema = StructType([StructField(name, StringType()) for name in (*layout.names, FAULT, *partitions)])
    reader = (
        spark.read.format("csv")
        .schema(schema)
        .options(sep=layout.separator.replace("\\", "\\\\"), quote=data.quote, escape=data.quote or "\0")
        .options(header=layout.has_header, multiLine=layout.has_line_breaks)
        .options(ignoreLeadingWhiteSpace=True, ignoreTrailingWhiteSpace=True)
        # A row with too few or too many fields is noticed only if all of them are parsed.
        .options(columnNameOfCorruptRecord=FAULT, columnPruning=False)
    )
    if layout.has_line_breaks and layout.has_line_feeds:
        # Spark would expect every line to end as the first does. A carriage return before this is trimmed as space.
        reader = reader.option("lineSep", "\n")
    rows = load(reader, folder, paths)
    rows = with_file_position(rows) if with_position else rows
    text = F.concat_ws("", *map(column, layout.names))
    is_too_long = (F.octet_length(text) > MAX_FIELD) & (
        F.greatest(F.lit(0), *map(F.length, map(column, layout.names))) > MAX_FIELD
    )
    fault = (
        F.when(column(FAULT).isNotNull() & text.contains("\n"), F.lit(UNCLOSED_QUOTE))
        .when(
            column(FAULT).isNotNull(),
            F.concat(F.lit(f"it does not have {len(layout.names)} fields: "), F.btrim(column(FAULT), F.lit("\r\n"))),
        )
        .when(is_too_long, F.lit(f"a field has more than the limit of {MAX_FIELD:,} characters"))
        .when(text.contains("\ufffd"), F.lit(f"it is not text in {data.encoding}; set data.encoding"))
    )
    return rows_where(rows, text != "").withColumn(FAULT, fault)
