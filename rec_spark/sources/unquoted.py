"""Read large delimited files that have no quotes. Spark reads the lines, and Arrow splits them into fields.

That is several times as fast as Spark's CSV reader, and gives the same rows and the same faults.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.features.keys import offsets_of
from rec_spark.lake.arrow import map_batches, with_positional_names
from rec_spark.sources.identity import POSITION
from rec_spark.sources.parsing import FAULT, FIELD_TOO_LONG, MAX_FIELD, not_text_in, wrong_field_count
from rec_spark.sources.sniffing import FileLayout

# Spark's CSV reader trims every character up to the space.
WHITE_SPACE = "".join(map(chr, range(ord(" ") + 1)))
_POSITION_TYPE = "struct<file_path: string, file_block_start: long, line: long>"


def split_lines(lines: DataFrame, layout: FileLayout, *, encoding: str) -> DataFrame:
    """Split what Spark's text reader gives: the column `value`, and any columns of partitions."""
    partitions = lines.columns[1:]
    sent = [F.col("value").cast("binary"), F.col("_metadata.file_path"), F.col("_metadata.file_block_start")]
    names = [*layout.names, FAULT, *partitions, POSITION]
    types = ["string"] * (len(names) - 1) + [_POSITION_TYPE]
    schema = ", ".join(f"r{index} {sql_type}" for index, sql_type in enumerate(types))
    splitter = _LineSplitter(layout, encoding)
    return map_batches(with_positional_names(lines, [*sent, *partitions]), splitter.split, schema).toDF(*names)


def text_schema(partitions: Iterable[str]) -> T.StructType:
    """Return the schema for Spark's text reader, which would otherwise infer the types of partitions."""
    return T.StructType([T.StructField(name, T.StringType()) for name in ("value", *partitions)])


@dataclass(frozen=True)
class _LineSplitter:
    layout: FileLayout
    encoding: str

    def split(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        numbering = _LineNumbering()
        for batch in batches:
            lines, paths, block_starts, *partitions = batch.columns
            line_numbers = numbering.of(paths, block_starts.to_numpy())
            fields, faults, is_row = self._fields(lines)
            if self.layout.has_header:
                is_row &= (line_numbers > 0) | (block_starts.to_numpy() > 0)
            names = ["file_path", "file_block_start", "line"]
            position = pa.StructArray.from_arrays([paths, block_starts, pa.array(line_numbers)], names)
            arrays = [*fields, faults, *partitions, position]
            rows = pa.record_batch(arrays, [f"r{index}" for index in range(len(arrays))])
            yield rows if is_row.all() else rows.filter(pa.array(is_row))

    def _fields(self, raw_lines: pa.BinaryArray) -> tuple[list[pa.Array], pa.Array, np.ndarray]:
        """Return each column, each line's fault, and whether the line has any text in those columns."""
        column_count = len(self.layout.names)
        is_undecoded = None
        try:
            lines = raw_lines.cast(pa.string())
        except pa.ArrowInvalid:
            lines = pa.array([line.decode(errors="replace") for line in raw_lines.to_pylist()], pa.string())
            is_undecoded = pa.array(map(self._has_invalid_bytes, raw_lines.to_pylist()), pa.bool_())
        lists = pc.split_pattern(lines, self.layout.separator)
        values = lists.flatten()
        text = values.buffers()[2].to_pybytes()[: offsets_of(values)[-1]] if len(values) else b""
        if text and np.frombuffer(text, np.uint8).min() <= ord(" "):
            values = pc.ascii_trim(values, WHITE_SPACE)

        field_counts = np.diff(lists.offsets.to_numpy())
        # These have the shape [columns, lines]. A line with too few fields points past its end.
        positions = np.arange(column_count)[:, None] + (np.cumsum(field_counts) - field_counts)
        sizes = np.diff(offsets_of(values)).take(positions, mode="clip")
        has_wrong_count = field_counts != column_count
        if has_wrong_count.any():
            sizes[np.arange(column_count)[:, None] >= field_counts] = 0
        is_empty = sizes == 0
        fields = [
            pc.take(values, pa.array(column_positions, mask=is_null), boundscheck=False)
            for column_positions, is_null in zip(positions, is_empty, strict=True)
        ]

        # A later fault replaces an earlier one.
        faults = pa.nulls(len(lines), pa.string())
        checked = [fields[index] for index in self.layout.checked]
        if is_undecoded is not None:
            faults = pc.if_else(is_undecoded, not_text_in(self.encoding), faults)
        if checked and sizes.max(initial=0) > MAX_FIELD:
            longest = pc.max_element_wise(*map(pc.utf8_length, checked)).fill_null(0)
            faults = pc.if_else(pc.greater(longest, MAX_FIELD), FIELD_TOO_LONG, faults)
        if has_wrong_count.any():
            reasons = pc.binary_join_element_wise(wrong_field_count(column_count), pc.ascii_trim(lines, "\r\n"), "")
            faults = pc.if_else(has_wrong_count, reasons, faults)
        return fields, faults, ~is_empty.all(axis=0)

    def _has_invalid_bytes(self, line: bytes) -> bool:
        """Whether a field that is used is not UTF-8."""
        fields = line.split(self.layout.separator.encode())
        try:
            b" ".join(fields[index] for index in self.layout.checked if index < len(fields)).decode()
        except UnicodeDecodeError:
            return True
        return False


class _LineNumbering:
    """Numbers the lines within each block of a file. A task reads its blocks one after another."""

    def __init__(self) -> None:
        self._block: tuple[str, int] | None = None
        self._next_number = 0

    def of(self, paths: pa.StringArray, block_starts: np.ndarray) -> np.ndarray:
        changes = pc.not_equal(paths[1:], paths[:-1]).to_numpy(zero_copy_only=False) | (np.diff(block_starts) != 0)
        rows = np.arange(len(paths))
        continues = (paths[0].as_py(), int(block_starts[0])) == self._block
        first_rows = np.concatenate([[-self._next_number if continues else 0], np.where(changes, rows[1:], -(2**62))])
        numbers = rows - np.maximum.accumulate(first_rows)
        self._block = (paths[-1].as_py(), int(block_starts[-1]))
        self._next_number = int(numbers[-1]) + 1
        return numbers
