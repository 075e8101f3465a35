"""Count the rows that cannot be read, and refuse a source that has too many."""

from dataclasses import dataclass
from decimal import Decimal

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
    """A checksum of all the rows, if one was asked for."""
    format_1_digest: str | None
    """The digest that an ingest manifest in format 1 holds. It misses a value that moves into a null's column."""

    def require_at_most(self, share: float, *, advice: str = "") -> None:
        # A row with an unclosed quote may have swallowed any number of others, so even one is too many.
        if self.rejected > share * self.rows or (self.example or "").startswith(UNCLOSED_QUOTE.partition(";")[0]):
            raise RecSparkError(
                f"{self.rejected:,} of the {self.rows:,} rows of {self.source} cannot be read, and data.max_rejected "
                f"allows {share:.1%}. In one, {self.example}.{advice}"
            )


def audit(frame: DataFrame, fault: Column, *, source: str, with_digest: bool = False) -> RejectCounts:
    """Count the rows and the faults in one pass, which also computes the digests if asked."""
    hashes = [F.lit(None), F.lit(None)]
    if with_digest:
        hashes = [_row_hash(frame), F.xxhash64(*(column(name).cast("string") for name in frame.columns))]
    faults = frame.select(fault, *(value.cast("decimal(38, 0)") for value in hashes)).toDF("fault", "hash", "format_1")
    row_count, rejected_count, example, unclosed_count, hash_sum, format_1_sum = faults.agg(
        F.count("*"),
        F.count("fault"),
        F.min("fault"),
        F.count_if(F.col("fault") == UNCLOSED_QUOTE),
        F.sum("hash"),
        F.sum("format_1"),
    ).collect()[0]
    if unclosed_count:
        example = UNCLOSED_QUOTE
    elif example:
        example = example[:300]
    return RejectCounts(source, row_count, rejected_count, example, _digest_text(hash_sum), _digest_text(format_1_sum))


def _digest_text(hash_sum: Decimal | None) -> str | None:
    return None if hash_sum is None else str(hash_sum)


def _row_hash(frame: DataFrame) -> Column:
    """Hash a whole row. `xxhash64` skips a null, so each value follows a null flag that holds its position."""
    inputs = []
    for field in frame.schema:
        inputs += [column(field.name).isNull(), _exact_text(field)]
    return F.xxhash64(*inputs)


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
    return rows_where(frame, fault.isNotNull()).select(
        F.lit(source).alias("source"), fault.alias("reason"), fields.alias("row")
    )
