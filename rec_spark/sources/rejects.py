"""Count the rows that cannot be read, and refuse a source that has too many."""

from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, is_internal, rows_where
from rec_spark.lake.names import own_columns
from rec_spark.sources.origins import Origins
from rec_spark.sources.parsing import FAULT, POSITION, UNCLOSED_QUOTE


@dataclass(frozen=True)
class RejectCounts:
    source: str
    rows: int
    rejected: int
    example: str | None
    """Why one of the rows is rejected, and where it is. It never has the text of a malformed line."""

    has_empty_rows: bool = False
    """Whether some rows have no value at all. They are neither read nor counted."""

    def require_at_most(self, share: float, *, advice: str = "") -> None:
        found = f"{self.rejected:,} of the {self.rows:,} rows of {self.source} cannot be read"
        # A row with an unclosed quote may have swallowed any number of others, so even one is too many.
        if (self.example or "").startswith(UNCLOSED_QUOTE.partition(";")[0]):
            raise RecSparkError(f"{found}. In one, {self.example}.{advice}")
        if self.rejected > share * self.rows:
            raise RecSparkError(
                f"{found}, and data.max_rejected allows {f'{share * 100:g}%' if share else 'none'}. "
                f"In one, {self.example}.{advice} Mend them, or raise data.max_rejected to leave them out."
            )


def audit(frame: DataFrame, fault: Column, *, source: str, origins: Origins | None = None) -> RejectCounts:
    """Count the rows and the faults. Where there is no fault, that is one pass."""
    counts = _count(frame, fault, source, origins)
    # A reader that reports faults has left the empty rows out. Otherwise finding them means reading every column.
    if not counts.rejected or FAULT in frame.columns:
        return counts
    filled = _count(rows_where(frame, ~(fault.isNotNull() & is_empty(frame))), fault, source, origins)
    return replace(filled, has_empty_rows=filled.rows < counts.rows)


def is_empty(frame: DataFrame) -> Column:
    """Whether a row has no value at all, and is no malformed line either."""
    names = [name for name in own_columns(frame) if name == FAULT or not is_internal(name)]
    return F.coalesce(*(F.when(column(name).isNotNull(), False) for name in names), F.lit(True))


def _count(frame: DataFrame, fault: Column, source: str, origins: Origins | None) -> RejectCounts:
    block = [F.lit(""), F.lit(0)]
    if POSITION in frame.columns:
        block = [F.col(POSITION).file_path, F.col(POSITION).file_block_start]
    faults = frame.select(fault, *block).toDF("fault", "uri", "start")
    # The example is an unclosed quote if there is one, and otherwise a fault of the first block that has any.
    order = F.struct((~F.col("fault").startswith(UNCLOSED_QUOTE)).alias("is_closed"), "uri", "start", "fault")
    row_count, rejected_count, first = faults.agg(
        F.count("*"), F.count("fault"), F.min(F.when(F.col("fault").isNotNull(), order))
    ).collect()[0]
    example = None
    if first:
        # A malformed line may hold personal data, even from columns that are not used.
        reason, _, line = first.fault.partition(": ") if first.fault.startswith("it ") else (first.fault, "", "")
        place = origins.place(first.uri, first.start, line) if origins and first.uri else ""
        example = f"{reason[:300]} ({place})" if place else reason[:300]
        if reason.startswith("it does not have") and rejected_count > max(row_count / 10, 2):
            example += "; check data.separator and data.quote"
    return RejectCounts(source, row_count, rejected_count, example)


def digest_of(frame: DataFrame) -> str:
    """Return a checksum of all the rows. `xxhash64` skips a null, so each value follows a flag that holds its place."""
    inputs = [part for field in frame.schema for part in (column(field.name).isNull(), _exact_text(field))]
    return str(tuple(frame.agg(F.count("*"), F.sum(F.xxhash64(*inputs).cast("decimal(38, 0)"))).collect()[0]))


def _exact_text(field: T.StructField) -> Column:
    """Return text that differs wherever the values do.

    A plain cast would spell `["a, b"]` like `["a", "b"]`, and would drop a time's offset.
    """
    value = column(field.name)
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        micros = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
        return F.to_json(value, {"timestampFormat": f"{micros}XXX", "timestampNTZFormat": micros})
    if isinstance(field.dataType, T.TimestampType):
        return F.unix_micros(value).cast("string")
    return value.cast("string")


def rejected_rows(frame: DataFrame, fault: Column, *, source: str) -> DataFrame:
    """Return the rows with a fault, as the columns `source`, `reason` and `row`. The last has the fields as JSON."""
    fields = F.to_json(F.struct(*(column(name) for name in frame.columns if not is_internal(name))))
    return rows_where(frame, fault.isNotNull() & ~is_empty(frame)).select(
        F.lit(source).alias("source"), fault.alias("reason"), fields.alias("row")
    )
