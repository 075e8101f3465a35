"""Settle the form of a source's times, from its first values or from all of them."""

from collections import Counter

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.features import time_forms
from rec_spark.features.time_forms import TimeForm
from rec_spark.features.time_parsing import time_text
from rec_spark.features.time_patterns import regex_of
from rec_spark.lake.columns import column
from rec_spark.lake.tasks import ArrowRows, batch_of

TIME_TYPES = (T.TimestampType, T.TimestampNTZType, T.DateType)
_VALUES_TO_SETTLE = 10_000


def settled_form(
    frame: DataFrame,
    name: str,
    declared: TimeForm,
    *,
    earlier: TimeForm | None = None,
    is_delta: bool = False,
    rows: ArrowRows | None = None,
) -> TimeForm:
    """Settle a column's form. `rows` are those of the frame, if they can be read without Spark."""
    data_type = frame.schema[name].dataType
    if isinstance(data_type, TIME_TYPES):
        return declared
    if declared.pattern:
        regex_of(declared.pattern)
        return declared
    if is_delta and isinstance(data_type, T.IntegralType):
        # Delta answers this from its log, so the files outside `data.window` stay unread.
        ends = frame.agg(F.min(column(name)), F.max(column(name))).collect()[0]
        if time_forms.is_conclusive({str(ends[0] or 0): 1}):
            return time_forms.settle(declared, Counter(map(str, ends)), column=name, earlier=earlier)
    rows = rows or ArrowRows.of_frame(frame, {name: name})
    texts = rows.each(lambda batch: batch_of({"text": _text(batch[name])}))
    first_rows = [text for batch in texts.head(_VALUES_TO_SETTLE) for text in batch["text"].to_pylist()]
    counts: dict[str, int] = Counter(filter(None, first_rows))
    if len(first_rows) == _VALUES_TO_SETTLE and not time_forms.is_conclusive(counts):
        if earlier and earlier == time_forms.settle(declared, counts, column=name, earlier=earlier) != declared:
            return earlier
        # Without their clocks, the dates are few enough that all of them are among these.
        dates = texts.frame("text string").groupBy(F.substring_index("text", " ", 1).alias("text")).count()
        counts = dict(map(tuple, dates.where(F.col("text") != "").orderBy(F.xxhash64("text")).take(_VALUES_TO_SETTLE)))
    return time_forms.settle(declared, counts, column=name, earlier=earlier)


def typed_time(raw: Column, data_type: T.DataType, form: TimeForm) -> Column:
    """Convert a column that has one of `TIME_TYPES`, in a way that lets Spark skip files by a filter on the result."""
    if isinstance(data_type, T.TimestampType):
        return raw
    if not form.zone:
        return raw.cast("timestamp")
    local_seconds = (raw.cast("timestamp_ntz") - F.expr("TIMESTAMP_NTZ '1970-01-01 00:00:00'")).cast("decimal(18, 6)")
    return F.to_utc_timestamp(F.timestamp_seconds(local_seconds), form.zone)


def _text(values: pa.Array) -> pa.Array:
    """A column of lists has no times, and `require` says so."""
    return pa.nulls(len(values), pa.string()) if pa.types.is_nested(values.type) else time_text(values)
