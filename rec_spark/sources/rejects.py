"""Counting the rows that cannot be read, and refusing a source with too many."""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, is_internal, rows_where
from rec_spark.sources.parsing import UNCLOSED_QUOTE


@dataclass(frozen=True)
class RejectCounts:
    source: str
    rows: int
    rejected: int
    example: str | None
    """The reason for one of the rejected rows."""
    digest: str | None
    """Of all the rows, where it was asked for."""
    format_1_digest: str | None
    """The digest that an ingest manifest in format 1 holds. It misses a value that moves into a null's column."""

    def require_at_most(self, share: float, *, advice: str = "") -> None:
        # Such a row stands for any number of others, so no share of them is safe.
        if self.rejected > share * self.rows or self.example == UNCLOSED_QUOTE:
            raise RecSparkError(
                f"{self.rejected:,} of the {self.rows:,} rows of {self.source} cannot be read, and data.max_rejected "
                f"allows {share:.1%}. In one, {self.example}.{advice}"
            )


def audit(frame: DataFrame, fault: Column, *, source: str, with_digest: bool = False) -> RejectCounts:
    hashes = [F.lit(None), F.lit(None)]
    if with_digest:
        hashes = [_row_hash(frame), F.xxhash64(*(column(name).cast("string") for name in frame.columns))]
    faults = frame.select(fault, *(value.cast("decimal(38, 0)") for value in hashes)).toDF("fault", "hash", "format_1")
    rows, rejected, example, unclosed, digest, format_1_digest = faults.agg(
        F.count("*"),
        F.count("fault"),
        F.min("fault"),
        F.count_if(F.col("fault") == UNCLOSED_QUOTE),
        F.sum("hash"),
        F.sum("format_1"),
    ).collect()[0]
    reason = UNCLOSED_QUOTE if unclosed else example and example[:300]
    return RejectCounts(
        source, rows, rejected, reason, digest and str(digest), format_1_digest and str(format_1_digest)
    )


def _row_hash(frame: DataFrame) -> Column:
    """`xxhash64` passes over a null, so each value follows a flag that holds its position."""
    parts = [part for field in frame.schema for part in (column(field.name).isNull(), _exact_text(field))]
    return F.xxhash64(*parts)


def _exact_text(field: T.StructField) -> Column:
    """Text that differs wherever values do. A cast spells `["a, b"]` like `["a", "b"]`, and drops a time's offset."""
    value = column(field.name)
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        micros = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
        return F.to_json(value, {"timestampFormat": f"{micros}XXX", "timestampNTZFormat": micros})
    return (F.unix_micros(value) if isinstance(field.dataType, T.TimestampType) else value).cast("string")


def rejected_rows(frame: DataFrame, fault: Column, *, source: str) -> DataFrame:
    """The rows with a fault, as `source`, `reason`, and `row`: its fields in JSON."""
    fields = F.to_json(F.struct(*(column(name) for name in frame.columns if not is_internal(name))))
    return rows_where(frame, fault.isNotNull()).select(
        F.lit(source).alias("source"), fault.alias("reason"), fields.alias("row")
    )
