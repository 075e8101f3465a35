"""A frame's rows, parsed: typed, filtered by their typed values, and counted with their faults."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import RequiredColumn
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, rows_where
from rec_spark.lake.faults import root_cause
from rec_spark.lake.tasks import ArrowRows, batch_of, named_columns
from rec_spark.lake.zones import session_zone
from rec_spark.sources.origins import Origins
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.rejects import RejectCounts, audit
from rec_spark.sources.spark_values import parse_expression, with_vector_lengths
from rec_spark.sources.values import UNPARSED_KINDS, ValueFormat, parse_batch, typed_as

_RAW_ROW = "_rec_spark_raw"
_REASON = "_rec_spark_why"
_IS_MALFORMED = "_rec_spark_unparsed"


@dataclass(frozen=True)
class ParsedRows:
    frame: DataFrame
    """The rows as they were read, including the unreadable ones."""
    required_columns: Sequence[RequiredColumn]
    value_format: ValueFormat
    is_checked: bool = False
    """Whether these very rows are known to have no fault, so that none is looked for."""
    in_tasks: ArrowRows | None = None
    """The frame's rows, if tasks can read them without the JVM."""

    @property
    def values(self) -> dict[str, Column]:
        """The typed value of each required column that needs typing. Ids and text need none."""
        values, _ = self._parsed
        return values

    @property
    def fault(self) -> Column:
        """The first reason to reject a row. It is null for a readable row."""
        _, fault = self._parsed
        return fault

    @property
    def can_have_faults(self) -> bool:
        """False if no row could be rejected, since the frame was not parsed and has only ids and typed features."""
        types = dict(self.frame.dtypes)
        return FAULT in types or not all(
            each.kind in ("id", "ids", "text") or (each.kind == "number" and types[each.name] != "string")
            for each in self.required_columns
        )

    def readable(self) -> DataFrame:
        """Return the rows that have no fault, with their columns typed."""
        if self.in_tasks:
            return self._readable_in_tasks(self.in_tasks)
        if self.is_checked:
            return self.typed()
        return rows_where(self.frame, self.fault.isNull()).select(*self._typed_columns())

    def typed(self) -> DataFrame:
        """Return every row with its columns typed. Where none has a fault, this spares parsing each value twice."""
        return self.frame.select(*self._typed_columns())

    def where(self, condition: str | None) -> "ParsedRows":
        """Keep the rows whose typed values meet an SQL condition. The rows themselves stay untyped."""
        if not condition:
            return self
        is_malformed = column(FAULT).isNotNull() if FAULT in self.frame.columns else F.lit(False)
        typed_and_raw = self.frame.select(
            *self._typed_columns(),
            F.struct("*").alias(_RAW_ROW),
            self.fault.alias(_REASON),
            is_malformed.alias(_IS_MALFORMED),
        )
        kept = meeting(typed_and_raw, condition, F.col(_REASON), F.col(_IS_MALFORMED))
        return replace(self, frame=kept.select(f"{_RAW_ROW}.*"), in_tasks=None)

    def reject_counts(self, *, source: str, origins: Origins | None = None) -> RejectCounts:
        """Count all the rows and the unreadable ones."""
        if self.in_tasks:
            faults = self.in_tasks.each(self._typing).results(_rows_and_faults)
            if not any(count for _, count in faults):
                return RejectCounts(source, sum(count for count, _ in faults), 0, None)
        return audit(self.frame, self.fault, source=source, origins=origins)

    @cached_property
    def _parsed(self) -> tuple[dict[str, Column], Column]:
        values, faults = {}, [column(FAULT) if FAULT in self.frame.columns else F.lit(None).cast("string")]
        required_columns = self.required_columns
        for required in required_columns if self.is_checked else with_vector_lengths(self.frame, required_columns):
            if required.kind in ("id", "ids", "text"):
                continue
            value, fault = parse_expression(self.frame, required, self.value_format)
            if required.kind not in UNPARSED_KINDS:
                values[required.name] = value
            faults.append(fault)
        return values, faults[0] if self.is_checked else F.coalesce(*faults)

    @cached_property
    def _typing(self) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
        required_columns = with_vector_lengths(self.frame, self.required_columns)
        return partial(_typed_batch, required_columns, self.value_format, session_zone(self.frame.sparkSession))

    def _readable_in_tasks(self, rows: ArrowRows) -> DataFrame:
        types = {each.name: data_type for each in self.required_columns if (data_type := typed_as(each))}
        fields = [
            T.StructField(each.name, types.get(each.name, each.dataType))
            for each in self.frame.schema
            if each.name != FAULT
        ]
        readable = rows.each(self._typing).each(
            lambda batch: batch.filter(batch[FAULT].is_null()).select(range(len(fields)))
        )
        return readable.frame(T.StructType(fields))

    def _typed_columns(self) -> list[Column]:
        return [self.values.get(name, column(name)).alias(name) for name in self.frame.columns if name != FAULT]


def meeting(typed: DataFrame, condition: str, reason: Column, is_malformed: Column) -> DataFrame:
    """Apply `data.where`. An unreadable row that it cannot judge is kept, to be counted among the rejected rows."""
    is_kept = F.when(is_malformed, True).otherwise(F.coalesce(F.expr(condition), reason.isNotNull()))
    try:
        kept = rows_where(typed, is_kept)
        # Over Spark Connect, nothing is checked until the schema is asked for.
        _ = kept.schema
    except AnalysisException as error:
        raise RecSparkError(f"data.where cannot be applied: {root_cause(str(error))}") from None
    return kept


def _typed_batch(
    required_columns: Sequence[RequiredColumn], value_format: ValueFormat, zone: str, batch: pa.RecordBatch
) -> pa.RecordBatch:
    typed, faults = parse_batch(named_columns(batch), required_columns, value_format, zone)
    return batch_of({**typed, FAULT: faults})


def _rows_and_faults(batches: Iterable[pa.RecordBatch]) -> tuple[int, int]:
    counts = [(batch.num_rows, batch.num_rows - batch[FAULT].null_count) for batch in batches]
    return sum(rows for rows, _ in counts), sum(faults for _, faults in counts)
