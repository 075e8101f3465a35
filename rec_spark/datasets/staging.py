"""Ingest's one pass over a source. Tasks type the rows, find their faults and keys, and write the table's files.

Nothing is committed here. Where every row is kept, as is usual, those files become the table as they are.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.config.columns import RequiredColumn
from rec_spark.datasets.occurrences import numbered_across, numbers_within
from rec_spark.datasets.opening import OpenedSource
from rec_spark.features.time_parsing import as_mask
from rec_spark.lake.columns import column, is_internal
from rec_spark.lake.data_files import DataFile, frame_of_files, in_tables, write_file, write_files
from rec_spark.lake.names import own_columns
from rec_spark.lake.own_tables import plainly_typed
from rec_spark.lake.spark_versions import nullable
from rec_spark.lake.tasks import ArrowRows, batch_of, named_columns, task_number
from rec_spark.lake.zones import session_zone
from rec_spark.sources.file_rows import POSITION_FIELD
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE, SOURCE_ORDER, KeyColumn, RowKey, hash_rows, present_in
from rec_spark.sources.parsed_rows import meeting
from rec_spark.sources.parsing import FAULT, POSITION
from rec_spark.sources.rejects import RejectCounts, audit
from rec_spark.sources.spark_values import with_vector_lengths
from rec_spark.sources.values import ValueFormat, parse_batch, typed_as

_REASON, _RAW_ROW = "_rec_spark_why", "_rec_spark_raw"
# As in Spark's `monotonically_increasing_id`, the task's number has the bits above these.
_ORDER_BITS = 33


def copy_schema(opened: OpenedSource, key: RowKey | None, *, with_order: bool) -> T.StructType:
    """Return the columns of a source's copy."""
    typed = {each.name: data_type for each in opened.required_columns if (data_type := typed_as(each))}
    own = plainly_typed(opened.frame.drop(FAULT, POSITION)).schema
    added = [*([SOURCE_ORDER] if with_order else []), KEY_HASH, OCCURRENCE] if key else []
    fields = [T.StructField(field.name, typed.get(field.name, field.dataType)) for field in own]
    return nullable(T.StructType([*fields, *(T.StructField(name, T.LongType()) for name in added)]))


@dataclass(frozen=True)
class StagedCopy:
    """A source's rows in files that no table has yet, the unreadable ones among them."""

    opened: OpenedSource
    schema: T.StructType
    files: list[DataFile]
    fault_count: int
    folder: str
    time: str | None

    @classmethod
    def write(
        cls,
        opened: OpenedSource,
        folder: str,
        key: RowKey | None,
        *,
        time: str | None,
        with_order: bool = False,
        earlier: Sequence[DataFile] = (),
    ) -> "StagedCopy":
        """Rows are numbered before `data.where` or a fault leaves any out, so their identities depend on neither."""
        # A condition that cannot be applied is refused here, before the pass.
        frame, spark = opened.rows, opened.frame.sparkSession
        key_columns = present_in(frame, key.columns) if key else []
        rows = opened.in_tasks(frame.columns, key_columns)
        schema = copy_schema(opened, key, with_order=with_order)
        typing = _Typing(
            with_vector_lengths(opened.frame, opened.required_columns),
            opened.source.value_format,
            session_zone(spark),
            [name for name in own_columns(frame) if not is_internal(name)],
            key_columns,
            schema.names,
        )
        is_numbered = key is not None and not key.is_explicit
        # Spark packs the files that it reads into tasks by their sizes, and not in their order.
        needs_sorting = is_numbered and isinstance(rows.inputs, DataFrame) and opened.source.rows is None
        results = rows.then(typing.typed).results(partial(_write, folder, time, is_numbered, needs_sorting))
        written = sorted((each for result in results for each in result), key=lambda each: each[0])
        files = [DataFile(*fields) for _, fields, _ in written]
        if key and is_numbered:
            has_time = any(each.kind == "time" and each.name == time for each in key_columns)
            files = numbered_across(
                spark, files, earlier=_overlapping(earlier, files) if has_time else earlier, time=time
            )
        return cls(opened, schema, files, sum(faults for *_, faults in written), folder, time)

    @cached_property
    def audit(self) -> RejectCounts:
        source = self.opened.source
        if not (self.fault_count or self._condition):
            return RejectCounts(source.name, sum(file.rows for file in self.files), 0, None)
        return self.opened.advised(audit(self._selected, F.col(_REASON), source=source.name, origins=source.origins))

    @property
    def readable(self) -> DataFrame:
        return self._selected.where(F.col(_REASON).isNull()).select(*map(column, self.schema.names))

    @property
    def rejected(self) -> DataFrame:
        """The rows with a fault, in the columns of the rejects table."""
        rows = self._selected.where(F.col(_REASON).isNotNull())
        return rows.select(F.lit(self.opened.source.name), _REASON, _RAW_ROW).toDF("source", "reason", "row")

    def kept_files(self, select: Callable[[DataFrame], DataFrame] | None) -> list[DataFile]:
        """Return files with just the readable rows that meet `data.where`, and of those what `select` keeps."""
        if not (self.fault_count or self._condition or select):
            return self.files
        rows = select(self.readable) if select else self.readable
        files = write_files(
            ArrowRows.of_frame(rows, dict(zip(self.schema.names, self.schema.names, strict=True))),
            self.folder,
            time=self.time,
        )
        for file in self.files:
            storage.remove(file.path)
        return files

    @property
    def _condition(self) -> str | None:
        return None if self.opened.limit else self.opened.condition

    @cached_property
    def _selected(self) -> DataFrame:
        of_faults = [*(T.StructField(name, T.StringType()) for name in (FAULT, _REASON, _RAW_ROW)), POSITION_FIELD]
        rows = frame_of_files(self.opened.frame.sparkSession, self.files, T.StructType([*self.schema, *of_faults]))
        return meeting(rows, self._condition, F.col(_REASON), F.col(FAULT).isNotNull()) if self._condition else rows


@dataclass(frozen=True)
class _Typing:
    required_columns: list[RequiredColumn]
    value_format: ValueFormat
    zone: str
    own_names: list[str]
    key_columns: list[KeyColumn]
    stored_names: list[str]

    def typed(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the stored columns but for `OCCURRENCE`, and those that describe a fault."""
        order = task_number() << _ORDER_BITS
        for batch in (batch for batch in batches if batch.num_rows):
            raw, count = named_columns(batch), batch.num_rows
            typed, reasons = parse_batch(raw, self.required_columns, self.value_format, self.zone)
            typed[SOURCE_ORDER], order = pa.array(np.arange(order, order + count)), order + count
            if KEY_HASH in self.stored_names:
                typed[KEY_HASH] = pa.array(hash_rows(raw, typed, self.key_columns, self.value_format, self.zone))
            columns = {name: typed[name] for name in self.stored_names if name != OCCURRENCE}
            columns |= {FAULT: raw.get(FAULT, pa.nulls(count, pa.string())), _REASON: reasons}
            columns |= {
                _RAW_ROW: self._as_json(batch, reasons),
                **({POSITION: raw[POSITION]} if POSITION in raw else {}),
            }
            rows = batch_of(columns)
            is_empty = pc.and_(pc.equal(columns[_RAW_ROW], "{}"), columns[FAULT].is_null())
            yield rows.filter(~as_mask(is_empty)) if pc.any(is_empty).as_py() else rows

    def _as_json(self, batch: pa.RecordBatch, reasons: pa.Array) -> pa.Array:
        """Return the fields of each row that has a fault, as they were read."""
        texts = pa.nulls(batch.num_rows, pa.string())
        if reasons.null_count == batch.num_rows:
            return texts
        rows = batch.select(self.own_names).filter(reasons.is_valid()).to_pylist()
        filled = ({name: value for name, value in row.items() if value is not None} for row in rows)
        encoded = [json.dumps(row, default=str, ensure_ascii=False, separators=(",", ":")) for row in filled]
        return pc.replace_with_mask(texts, reasons.is_valid(), pa.array(encoded, pa.string()))


def _write(
    folder: str, time: str | None, is_numbered: bool, needs_sorting: bool, batches: Iterable[pa.RecordBatch]
) -> list[tuple[list[Any], DataFile, int]]:
    """Write a task's files, and return each with its place in the source and its number of faults."""
    written = []
    placed = _by_block(batches) if needs_sorting else (([], batch) for batch in batches)
    for place, pairs in groupby(placed, key=lambda pair: pair[0]):
        for table in in_tables(batch for _, batch in pairs):
            if KEY_HASH in table.column_names:
                keys = table[KEY_HASH].to_numpy()
                table = table.append_column(OCCURRENCE, [numbers_within(keys) if is_numbered else np.zeros_like(keys)])
            fault_count = table.num_rows - table[_REASON].null_count
            stored = (
                table
                if fault_count
                else table.drop_columns([*{FAULT, _REASON, _RAW_ROW, POSITION} & {*table.column_names}])
            )
            written.append((place, write_file(folder, stored, time=time), fault_count))
    return written


def _by_block(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[list[Any], pa.RecordBatch]]:
    """Cut batches where the block of their `POSITION` changes."""
    for batch in batches:
        if POSITION not in batch.schema.names:
            yield [], batch
            continue
        fields = batch[POSITION].flatten()
        changes = np.any([as_mask(pc.not_equal(values[1:], values[:-1])) for values in fields], axis=0)
        for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), batch.num_rows]):
            if stop > start:
                yield [values[start].as_py() for values in fields], batch.slice(start, stop - start)


def _overlapping(earlier: Sequence[DataFile], files: Sequence[DataFile]) -> list[DataFile]:
    """Rows with equal keys have equal times, so a night's rows need only the files that reach into their times."""
    oldest = min((file.oldest for file in files if file.oldest is not None), default=0)
    return [file for file in earlier if file.newest is None or file.newest >= oldest]
