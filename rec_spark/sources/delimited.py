"""Read delimited text files as columns of strings. Each task reads its own byte ranges."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from rec_spark.config.data import ReadOptions
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import normalized_name
from rec_spark.lake.spark_versions import arrow_schema_of
from rec_spark.lake.tasks import ArrowRows, Read
from rec_spark.sources.decimal_marks import POINT_SEPARATORS, shared_mark
from rec_spark.sources.fields import FieldSplitter
from rec_spark.sources.file_rows import POSITION_FIELD, FilePiece, FileRows, file_key, united_names
from rec_spark.sources.files import COMPRESSED, File, partition_columns
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.quoting import Dialect
from rec_spark.sources.sniffing import FileLayout, sniff
from rec_spark.sources.text_blocks import TextFile
from rec_spark.sources.values import ValueFormat

# A compressed file takes about this many times its size once it is read.
_COMPRESSION = 5


def read_delimited(
    spark: SparkSession,
    folder: str,
    files: list[File],
    data: ReadOptions,
    *,
    wanted: Collection[str],
    numbers: Collection[str],
) -> tuple[FileRows, ValueFormat]:
    """Read files, which may differ in the order of their columns, and in those that are not used."""
    used = [*wanted, *numbers]
    with ThreadPoolExecutor(16) as pool:
        sniffed = pool.map(lambda file: sniff(file.path, data, wanted=wanted, numbers=numbers, used=used), files)
        layouts = {file: layout for file, layout in zip(files, sniffed, strict=True) if layout}
    if not layouts:
        raise RecSparkError(f"{files[0].path} is empty.")
    _require_same_columns(layouts)
    decimal = shared_mark({file.path: layout.decimal for file, layout in layouts.items()})
    is_point_in_doubt = not decimal and any(layout.separator not in POINT_SEPARATORS for layout in layouts.values())

    partitions = {file: partition_columns(folder, file.path) for file in layouts}
    names = united_names(name for file, layout in layouts.items() for name in (*layout.names, *partitions[file]))
    schema = T.StructType([*(T.StructField(name, T.StringType()) for name in (*names, FAULT)), POSITION_FIELD])
    arrow_schema = arrow_schema_of(schema)
    pieces: list[tuple[Read, int]] = []
    for number, (file, layout) in enumerate(layouts.items()):
        dialect = Dialect(layout.separator, data.quote)
        text = TextFile(file.path, file.size, data.encoding, dialect, layout.lines_above, layout.has_line_feeds)
        splitter = FieldSplitter(
            dialect, len(layout.names), layout.checked, data.encoding, "quote" in data.model_fields_set
        )
        for start, stop in text.ranges():
            piece = FilePiece(number, start, partitions[file], arrow_schema)
            size = ((stop or file.size) - start) * (_COMPRESSION if COMPRESSED.search(file.path) else 1)
            pieces.append((partial(_read_range, text, stop, splitter, layout.names, piece), size))
    paths = {file_key(number): file.path for number, file in enumerate(layouts)}
    value_format = replace(ValueFormat.declared_in(data), decimal=decimal, is_point_in_doubt=is_point_in_doubt)
    return FileRows(ArrowRows.of_pieces(spark, pieces), schema, paths), value_format


def _read_range(
    file: TextFile, stop: int | None, splitter: FieldSplitter, names: Sequence[str], piece: FilePiece
) -> Iterator[pa.RecordBatch]:
    for text in file.blocks(piece.start, stop):
        columns, faults = splitter.split(text)
        if len(faults):
            yield piece.batch({**dict(zip(names, columns, strict=True)), FAULT: faults})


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
