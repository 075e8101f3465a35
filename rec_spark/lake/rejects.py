"""Counting the rows that cannot be read, and refusing a source with too many."""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import FAULT, UNCLOSED_QUOTE, column, rows_where


@dataclass(frozen=True)
class Audit:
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


def audit(frame: DataFrame, fault: Column, *, source: str, with_digest: bool = False) -> Audit:
    contents = F.xxhash64(*(column(name).cast("string") for name in frame.columns)) if with_digest else F.lit(None)
    faults = frame.select(fault.alias("fault"), contents.cast("decimal(38, 0)").alias("contents"))
    rows, rejected, example, unclosed, digest = faults.agg(
        F.count("*"), F.count("fault"), F.min("fault"), F.count_if(F.col("fault") == UNCLOSED_QUOTE), F.sum("contents")
    ).collect()[0]
    reason = UNCLOSED_QUOTE if unclosed else example and example[:300]
    return Audit(source, rows, rejected, reason, digest and str(digest), digest and str(digest))


def rejected_rows(frame: DataFrame, fault: Column, *, source: str) -> DataFrame:
    """The rows with a fault, as `source`, `reason`, and `row`: its fields in JSON."""
    fields = F.to_json(F.struct(*(column(name) for name in frame.columns if name != FAULT)))
    return rows_where(frame, fault.isNotNull()).select(
        F.lit(source).alias("source"), fault.alias("reason"), fields.alias("row")
    )
