"""Read delimited text as a frame of strings. No type is inferred, so `007` stays `007`."""

import itertools
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from io import TextIOWrapper
from typing import IO

from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from rec_spark import storage
from rec_spark.config.data import ReadOptions
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, normalized_name, rows_where
from rec_spark.sources.decimal_marks import POINT_SEPARATORS, DecimalEvidence, shared_mark
from rec_spark.sources.downloads import Cache
from rec_spark.sources.files import COMPRESSED, File, load, partition_columns
from rec_spark.sources.identity import with_file_position
from rec_spark.sources.parsing import FAULT, FIELD_TOO_LONG, MAX_FIELD, UNCLOSED_QUOTE, not_text_in, wrong_field_count
from rec_spark.sources.sniffing import FileLayout, not_in_encoding, open_text, sniff
from rec_spark.sources.unquoted import WHITE_SPACE, split_lines, text_schema

# Spark's multi-line mode allows line breaks in quoted fields, but reads each file in a single task. A file below this
# size loses nothing by that, so it is not worth a scan to find out whether it needs the mode.
_SMALL_FILE = 32 * 2**20


@dataclass(frozen=True)
class DelimitedRows:
    frame: DataFrame
    """The files' rows, with the columns `FAULT` and `POSITION`."""
    decimal: str | None
    is_point_in_doubt: bool
    """Whether neither the first rows nor the delimiter tell what a later `4.500` would mean."""
    paths: dict[str, str]
    """Each file's path by the path that Spark reads."""


def read_delimited(
    spark: SparkSession,
    folder: str,
    files: list[File],
    data: ReadOptions,
    *,
    wanted: Collection[str],
    numbers: Collection[str],
    used: Collection[str],
    cache: Cache,
    is_preview: bool = False,
) -> DelimitedRows:
    """Read files, which may differ in the order of their columns, and in those that are not `used`."""
    with ThreadPoolExecutor(16) as pool:
        sniffed = pool.map(lambda file: sniff(file.path, data, wanted=wanted, numbers=numbers, used=used), files)
        layouts = {file: layout for file, layout in zip(files, sniffed, strict=True) if layout}
    if not layouts:
        raise RecSparkError(f"{files[0].path} is empty.")
    _require_same_columns(layouts)
    decimal = shared_mark({file.path: layout.decimal for file, layout in layouts.items()})

    frames = []
    spark_paths = {file: _path_for_spark(file, layout, data, cache) for file, layout in layouts.items()}
    groups = _group_by_layout(folder, layouts, spark_paths, data)
    is_large = not is_preview and sum(file.size for file in files) >= _SMALL_FILE
    # Spark's text reader calls its own column `value`.
    has_clash = any("value" in map(normalized_name, partitions) for _, partitions in groups)
    is_unquoted = (
        is_large
        and not has_clash
        and not any(_has_quotes(spark, files, paths, data.quote, cache) for paths in groups.values() if data.quote)
    )
    for (layout, partitions), paths in groups.items():
        if is_unquoted:
            lines = load(_text_reader(spark, layout, data.quote).schema(text_schema(partitions)), folder, paths)
            frames.append(split_lines(lines, layout, encoding=data.encoding))
            continue
        if data.quote and not layout.is_multiline:
            is_multiline = is_preview or _needs_multiline(spark, files, paths, layout, data.quote, cache)
            layout = replace(layout, is_multiline=is_multiline)
        frames.append(_read(spark, folder, paths, layout, partitions, data))
    rows = reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), frames)
    is_point_in_doubt = not decimal and any(layout.separator not in POINT_SEPARATORS for layout in layouts.values())
    return DelimitedRows(rows, decimal, is_point_in_doubt, {path: file.path for file, path in spark_paths.items()})


def _require_same_columns(layouts: dict[File, FileLayout]) -> None:
    used_names = {
        file: {normalized_name(layout.names[index]): layout.names[index] for index in layout.checked}
        for file, layout in layouts.items()
    }
    holders = {key: file for file, names in used_names.items() for key in names}
    for file, names in used_names.items():
        if key := min(holders.keys() - names.keys(), default=None):
            name = used_names[holders[key]][key]
            raise RecSparkError(f"{file.path} lacks the column {name!r}, which {holders[key].path} has.")


def _group_by_layout(
    folder: str, layouts: dict[File, FileLayout], spark_paths: dict[File, str], data: ReadOptions
) -> dict[tuple[FileLayout, tuple[str, ...]], list[str]]:
    """Group the paths that Spark can read in one call, because they share a layout and partition columns."""
    groups: dict[tuple[FileLayout, tuple[str, ...]], list[str]] = {}
    for file, layout in layouts.items():
        path = spark_paths[file]
        if path != file.path and partition_columns(folder, file.path):
            raise RecSparkError(f"{file.path} is in a partitioned folder, so it must be UTF-8 and start at its header.")
        # Spark cannot split a gzip file in any mode.
        needs_only_one_task = file.size < _SMALL_FILE or path.endswith(".gz")
        is_multiline = bool(data.quote) and (layout.is_multiline or needs_only_one_task)
        shared_layout = replace(layout, lines_above=0, decimal=DecimalEvidence(), is_multiline=is_multiline)
        groups.setdefault((shared_layout, tuple(partition_columns(folder, path))), []).append(path)
    return groups


def _has_quotes(spark: SparkSession, files: list[File], paths: list[str], quote: str, cache: Cache) -> bool:
    """Scan the paths up to the first quote, or read the answer of an earlier scan."""

    def write_answer(answer: IO[bytes]) -> None:
        quoted_lines = load(spark.read.format("text"), "", paths).where(F.col("value").contains(quote))
        answer.write(b"no" if quoted_lines.isEmpty() else b"yes")

    return storage.read_bytes(cache.staged((files, paths, quote), "has_quotes", write_answer)) == b"yes"


def _text_reader(spark: SparkSession, layout: FileLayout, quote: str) -> DataFrameReader:
    """Return a reader that ends lines where `_read` does."""
    reader = spark.read.format("text")
    return reader.option("lineSep", "\n") if quote and layout.has_line_feeds else reader


def _needs_multiline(
    spark: SparkSession, files: list[File], paths: list[str], layout: FileLayout, quote: str, cache: Cache
) -> bool:
    """Scan the paths, or read the answer that an earlier scan of the same unchanged files has left in the cache."""

    def write_answer(answer: IO[bytes]) -> None:
        answer.write(b"yes" if _any_line_leaves_quote_open(spark, paths, layout, quote) else b"no")

    return storage.read_bytes(cache.staged((files, paths, layout, quote), "is_multiline", write_answer)) == b"yes"


def _any_line_leaves_quote_open(spark: SparkSession, paths: list[str], layout: FileLayout, quote: str) -> bool:
    """Scan the files in parallel as plain text, and stop at the first line that ends inside a quoted field."""
    line = F.col("value")
    # Most lines have no quote at all, and never reach the regular expression.
    ends_in_quotes = line.contains(quote) & line.rlike(_open_quote_pattern(layout.separator, quote))
    return not load(_text_reader(spark, layout, quote), "", paths).where(ends_in_quotes).isEmpty()


def _open_quote_pattern(separator: str, quote: str) -> str:
    """Return a Java regular expression for a line whose last field opens a quote and does not close it.

    Counting quotes would not do: one opens a field only at the field's start, so `12" single` is plain text.
    The quantifiers are possessive, so matching takes linear time and a long line cannot overflow the stack.
    """

    def literal(text: str) -> str:
        return "".join(rf"\x{{{ord(character):x}}}" for character in text)

    delimiter, delimiter_start, mark = literal(separator), literal(separator[0]), literal(quote)
    opening = rf"(?:(?!{delimiter})[\x00-\x20])*+{mark}"
    quoted_text = f"(?:[^{mark}]++|{mark}{mark})*+"
    rest_of_field = f"(?:[^{delimiter_start}]++|(?!{delimiter}){delimiter_start})*+"
    closed_field = f"(?:{opening}{quoted_text}{mark}|(?!{opening})){rest_of_field}"
    return rf"^(?:{closed_field}{delimiter})*+{opening}{quoted_text}\z"


def _path_for_spark(file: File, layout: FileLayout, data: ReadOptions, cache: Cache) -> str:
    """Return the file's path or, if Spark cannot read it as it is, that of a UTF-8 copy that starts at the header."""
    has_usable_name = file.name[0] not in "._" and ":" not in file.name
    if data.encoding == "utf-8" and not layout.lines_above and has_usable_name:
        return file.path

    def write(copy: IO[bytes]) -> None:
        # Bytes that are not in the file's encoding stay as they are, so that their rows are rejected.
        target = TextIOWrapper(copy, encoding="utf-8", errors="surrogateescape")
        try:
            with open_text(file.path, data) as source:
                for _ in itertools.islice(source, layout.lines_above):
                    pass
                shutil.copyfileobj(source, target)
        except UnicodeError:
            raise not_in_encoding(file.path, data) from None
        target.detach()

    identity = (file, data.encoding, layout.lines_above, "surrogateescape")
    return cache.staged(identity, COMPRESSED.sub("", file.name), write)


def _read(
    spark: SparkSession,
    folder: str,
    paths: list[str],
    layout: FileLayout,
    partitions: tuple[str, ...],
    data: ReadOptions,
) -> DataFrame:
    # Spark's parser would turn invalid bytes into U+FFFD, which valid text may have too. In Latin-1 each byte is one
    # character, so it survives the parser. Only a quote of several bytes cannot be read like that.
    charset = "ISO-8859-1" if data.quote.isascii() else "UTF-8"
    separator = layout.separator.encode().decode(charset)
    schema = StructType([StructField(name, StringType()) for name in (*layout.names, FAULT, *partitions)])
    reader = (
        spark.read.format("csv")
        .schema(schema)
        .options(encoding=charset)
        .options(sep=separator.replace("\\", "\\\\"), quote=data.quote, escape=data.quote or "\0")
        .options(header=layout.has_header, multiLine=layout.is_multiline)
        .options(ignoreLeadingWhiteSpace=True, ignoreTrailingWhiteSpace=True)
        # A row with too few or too many fields is noticed only if all of them are parsed.
        .options(columnNameOfCorruptRecord=FAULT, columnPruning=False)
    )
    if data.quote and layout.has_line_feeds:
        # By default, multi-line mode expects every line to end as the first does, and the other mode also ends a line
        # at a lone carriage return. This makes them agree. The carriage return of a CRLF is trimmed as white space.
        reader = reader.option("lineSep", "\n")
    rows = with_file_position(load(reader, folder, paths))
    if len(separator) > 1:
        # With such a delimiter, Spark's parser leaves white space after a field, and so the carriage return of a CRLF.
        rows = rows.withColumns(
            {name: F.nullif(F.btrim(column(name), F.lit(WHITE_SPACE)), F.lit("")) for name in layout.names}
        )
    if not layout.has_header:
        rows = rows.withColumn(layout.names[0], _without_byte_order_mark(column(layout.names[0]), data.quote, charset))

    text = F.concat_ws("", *map(column, layout.names))
    checked = [column(layout.names[index]) for index in layout.checked]
    checked_text = F.concat_ws(" ", *checked)
    longest_field = F.greatest(F.lit(0), F.lit(0), *(F.length(_decoded(field, charset)) for field in checked))
    # Counting bytes is cheap, and spares nearly every row the count of its characters.
    is_too_long = (F.octet_length(checked_text) > MAX_FIELD) & (longest_field > MAX_FIELD)
    is_undecoded = ~F.is_valid_utf8(_as_in_file(checked_text, charset)) | checked_text.contains("\ufffd")
    line = F.btrim(_decoded(column(FAULT), charset), F.lit("\r\n"))
    fault = (
        F.when(
            column(FAULT).isNotNull() & text.contains("\n"),
            F.concat(F.lit(f"{UNCLOSED_QUOTE}: "), F.substring_index(line, "\n", 1)),
        )
        .when(column(FAULT).isNotNull(), F.concat(F.lit(wrong_field_count(len(layout.names))), line))
        .when(is_too_long, F.lit(FIELD_TOO_LONG))
        .when(_is_beyond_ascii(checked_text) & is_undecoded, F.lit(not_text_in(data.encoding)))
    )
    fields = {name: _decoded(column(name), charset) for name in layout.names}
    return rows_where(rows, text != "").withColumns({**fields, FAULT: fault})


def _without_byte_order_mark(field: Column, quote: str, charset: str) -> Column:
    """The parser takes the mark for the start of the first field, and so any quotes after it for text."""
    mark = "\ufeff".encode().decode(charset)
    rest = F.btrim(F.substr(field, F.lit(len(mark) + 1)), F.lit(f" {quote}"))
    return F.when(field.startswith(mark), F.nullif(rest, F.lit(""))).otherwise(field)


def _is_beyond_ascii(text: Column) -> Column:
    return F.octet_length(text) != F.length(text)


def _as_in_file(text: Column, charset: str) -> Column:
    """Return text that was read in `charset` as a string of the file's own bytes, which may not be valid."""
    return F.encode(text, charset).cast("string")


def _decoded(field: Column, charset: str) -> Column:
    return F.when(_is_beyond_ascii(field), F.make_valid_utf8(_as_in_file(field, charset))).otherwise(field)
