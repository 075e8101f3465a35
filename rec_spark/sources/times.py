"""Parse dates and times in the formats that people write."""

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

_CLOCK_REGEX = r"( \d\d?:\d\d(:\d\d)?)?$"
_CLOCK_PATTERN = "[ H:mm[:ss]]"
# The unambiguous formats besides ISO 8601: a regular expression that recognises each, and its Spark pattern.
_PATTERNS = {
    r"^\d{4}/\d\d?/\d\d?": "yyyy/M/d",
    r"^\d{4}\.\d\d?\.\d\d?": "yyyy.M.d",
    r"^\d\d?\.\d\d?\.\d{4}": "d.M.yyyy",
    r"^\d\d? \p{Alpha}{3} \d{4}": "d MMM yyyy",
    r"^\d\d?-\p{Alpha}{3}-\d{4}": "d-MMM-yyyy",
    r"^\d\d? \p{Alpha}{4,} \d{4}": "d MMMM yyyy",
    r"^\p{Alpha}{3} \d\d?, \d{4}": "MMM d, yyyy",
    r"^\p{Alpha}{4,} \d\d?, \d{4}": "MMMM d, yyyy",
}
_DAY_OR_MONTH_FIRST = r"^\d\d?[/-]\d\d?[/-]\d{2,4}"


def parse_time(raw: Column, data_type: T.DataType, pattern: str | None) -> tuple[Column, list[tuple[Column, str]]]:
    """Return a column as timestamps, and each condition under which a value is rejected, with its reason."""
    if isinstance(data_type, T.TimestampType | T.TimestampNTZType | T.DateType):
        return raw.cast("timestamp"), []
    text = F.trim(raw.cast("string"))
    if pattern:
        time = F.try_to_timestamp(text, F.lit(pattern))
        return time, [(time.isNull(), f"does not match data.time_format, {pattern}")]

    number = text.try_cast("decimal(30, 6)")
    time = F.when(text.rlike(r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$"), F.try_to_timestamp(text, F.lit("yyyyMMdd")))
    time = time.when(number.isNotNull(), _since_epoch(number))
    for date_regex, date_pattern in _PATTERNS.items():
        matches = text.rlike(date_regex + _CLOCK_REGEX)
        time = time.when(matches, F.try_to_timestamp(text, F.lit(date_pattern + _CLOCK_PATTERN)))
    time = time.when(text.rlike(r"^\d{4}-"), text.try_cast("timestamp"))
    return time, [
        (
            text.rlike(_DAY_OR_MONTH_FIRST),
            "may have its day or its month first; set data.time_format, such as to d/M/yyyy",
        ),
        (time.isNull(), "is not a time; set data.time_format"),
    ]


def _since_epoch(number: Column) -> Column:
    """Read seconds, milliseconds, microseconds or nanoseconds. Only one unit gives a date from 1973 to 5138."""
    size = F.abs(number)
    micros = F.when(size < 1e11, number * 10**6).when(size < 1e14, number * 1000).when(size < 1e17, number)
    return F.timestamp_micros(micros.otherwise(number / 1000).try_cast("long"))
