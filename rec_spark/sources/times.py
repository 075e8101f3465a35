"""Parse dates and times in the forms that people write."""

from collections import Counter
from collections.abc import Sequence

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.errors import RecSparkError
from rec_spark.features import time_forms
from rec_spark.features.time_forms import DAY_AND_MONTH, UNITS_PER_SECOND, TimeForm
from rec_spark.lake.columns import column

TIME_TYPES = (T.TimestampType, T.TimestampNTZType, T.DateType)

_VALUES_TO_SETTLE = 10_000
_OFFSET = r"Z|UTC|GMT|[-+]\d\d(?::?\d\d)?"
# The groups are the hour, the rest of the clock, AM or PM, and the offset.
_CLOCK = rf"(?i)[ T,]+(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?([AP]M)? ?({_OFFSET})?$"
# The unambiguous dates besides ISO 8601's: a regular expression that recognises each, and its Spark pattern.
_DATE_PATTERNS = {
    r"^\d{4}/\d\d?/\d": "yyyy/M/d",
    r"^\d{4}\.\d\d?\.\d": "yyyy.M.d",
    r"^\d\d?\.\d\d?\.\d{4}": "d.M.yyyy",
    r"^\d\d? \p{Alpha}{3} \d{4}": "d MMM yyyy",
    r"^\d\d?-\p{Alpha}{3}-\d{4}": "d-MMM-yyyy",
    r"^\d\d? \p{Alpha}{4,} \d{4}": "d MMMM yyyy",
    r"^\p{Alpha}{3} \d\d?, \d{4}": "MMM d, yyyy",
    r"^\p{Alpha}{4,} \d\d?, \d{4}": "MMMM d, yyyy",
}
_SECONDS_PER_DAY = 86_400
_LOCAL_1970 = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"
_YEARS_1_TO_9999 = (-62_135_596_800, 253_402_300_799)
_YEARS_1990_TO_2099 = (631_152_000, 4_102_444_800)


def settled_form(
    frame: DataFrame, name: str, declared: TimeForm, *, earlier: TimeForm | None = None, is_delta: bool = False
) -> TimeForm:
    """Settle a column's form from its first values or, if they leave it open, from all of them."""
    data_type = frame.schema[name].dataType
    if isinstance(data_type, TIME_TYPES):
        return declared
    if declared.pattern:
        _check_pattern(frame, declared.pattern)
        return declared
    if is_delta and isinstance(data_type, T.IntegralType):
        # Delta answers this from its log, so the files outside `data.window` stay unread.
        ends = frame.agg(F.min(column(name)), F.max(column(name))).collect()[0]
        if time_forms.is_conclusive({str(ends[0] or 0): 1}):
            return time_forms.settle(declared, Counter(map(str, ends)), column=name, earlier=earlier)
    texts = frame.select(_as_text(column(name), data_type).alias("text"))
    first_rows = texts.take(_VALUES_TO_SETTLE)
    counts: dict[str, int] = Counter(text for (text,) in first_rows if text)
    if len(first_rows) == _VALUES_TO_SETTLE and not time_forms.is_conclusive(counts):
        if earlier and earlier == time_forms.settle(declared, counts, column=name, earlier=earlier) != declared:
            return earlier
        # Without their clocks, the dates are few enough that all of them are among these.
        dates = texts.groupBy(F.substring_index("text", " ", 1).alias("text")).count().where(F.col("text") != "")
        counts = dict(map(tuple, dates.orderBy(F.xxhash64("text")).take(_VALUES_TO_SETTLE)))
    return time_forms.settle(declared, counts, column=name, earlier=earlier)


def parse_time(raw: Column, data_type: T.DataType, form: TimeForm) -> tuple[Column, list[tuple[Column, str]]]:
    """Return a column as timestamps, and each condition under which a value is rejected, with its reason."""
    if isinstance(data_type, T.TimestampType):
        return raw, []
    if isinstance(data_type, TIME_TYPES):
        return _in_zone(raw.cast("timestamp"), form), []
    text = _as_text(raw, data_type)
    if form.pattern:
        time = F.try_to_timestamp(text, F.lit(time_forms.spark_pattern(form.pattern)))
        return _in_zone(time, form, text), [(time.isNull(), f"does not match data.time_format, {form.pattern}")]

    time = _from_number(text, form)
    checks = []
    if not isinstance(data_type, T.NumericType):
        spelled = F.when(text.rlike(r"^\d{4}-"), text).otherwise(_as_iso(text, form)).try_cast("timestamp")
        time = F.when(text.try_cast("double").isNotNull(), time).otherwise(_in_zone(spelled, form, text))
        if not form.first:
            advice = "may have its day or its month first; set data.time_format, such as to d/M/yyyy"
            checks.append((text.rlike(DAY_AND_MONTH), advice))
    if form.unit or form.compact or form.first:
        reason = f"is not a time, in a column of {form.description}; set data.time_format or data.time_unit"
    else:
        reason = "is not a time; set data.time_format"
    return time, [*checks, (time.isNull(), reason)]


def _as_text(raw: Column, data_type: T.DataType) -> Column:
    if isinstance(data_type, T.FractionalType):
        # Spark would write a large double with an exponent.
        return F.regexp_replace(raw.try_cast("decimal(38, 12)").cast("string"), r"\.0+$", "")
    return F.trim(raw.cast("string"))


def _check_pattern(frame: DataFrame, pattern: str) -> None:
    parsed = F.try_to_timestamp(F.col("id").cast("string"), F.lit(time_forms.spark_pattern(pattern)))
    try:
        frame.sparkSession.range(1, numPartitions=1).select(parsed).collect()
    except (PySparkException, Py4JJavaError):
        raise RecSparkError(
            f"data.time_format is {pattern!r}, which is neither a Spark pattern, such as 'd/M/yyyy H:mm', nor a "
            "strftime pattern, such as '%d/%m/%Y %H:%M'."
        ) from None


def _in_zone(time: Column, form: TimeForm, text: Column | None = None) -> Column:
    """Move a time that was read in the session's zone to the form's zone, unless its text names an offset."""
    if not form.zone:
        return time
    # A cast keeps the zone in which its frame was made, while `current_timezone` is that in which it is computed.
    local_seconds = (time.cast("timestamp_ntz") - F.expr(_LOCAL_1970)).cast("decimal(18, 6)")
    moved = F.to_utc_timestamp(F.timestamp_seconds(local_seconds), form.zone)
    return moved if text is None else F.when(text.rlike(rf"(?i):\d\d[.\d]* ?({_OFFSET})$"), time).otherwise(moved)


def _from_number(text: Column, form: TimeForm) -> Column:
    number = text.try_cast("decimal(26, 6)")
    if form.compact:
        digits = F.regexp_replace(text, r"\.0+$", "")
        pattern = form.compact
        if pattern.endswith("yyyy"):
            digits = F.when(F.length(digits) == len(pattern) - 1, F.concat(F.lit("0"), digits)).otherwise(digits)
        if "yyyy" not in pattern:
            digits, pattern = F.concat(_century(F.substring(digits, 1, 2)), digits), f"yy{pattern}"
        if pattern.endswith("SSS"):
            # Java cannot read a fraction that follows the seconds directly.
            digits, pattern = F.regexp_replace(digits, r"(\d{3})$", ".$1"), pattern.replace("SSS", ".SSS")
        return _in_zone(F.try_to_timestamp(digits, F.lit(pattern)), form)
    if form.unit in ("d", "spreadsheet"):
        first_day = time_forms.SPREADSHEET_DAY_OF_1970 if form.unit == "spreadsheet" else 0
        seconds = F.rint((text.try_cast("double") - first_day) * _SECONDS_PER_DAY)
        seconds = F.when(seconds.between(*_YEARS_1_TO_9999), seconds)
        if form.zone:
            return F.to_utc_timestamp(F.timestamp_seconds(seconds), form.zone)
        return (F.expr(_LOCAL_1970) + F.make_dt_interval(secs=seconds.cast("decimal(18, 6)"))).cast("timestamp")
    if form.unit is None:
        # Only one unit gives a date from 1973 to 5138.
        ranges = [((-1e11, 1e11), per_second) for per_second in UNITS_PER_SECOND.values()]
        is_date = text.rlike(r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$")
        return F.when(is_date, F.try_to_timestamp(text, F.lit("yyyyMMdd"))).otherwise(_since_1970(number, ranges))
    other_units = [] if form.is_unit_declared else UNITS_PER_SECOND.values()
    likely = [(_YEARS_1990_TO_2099, per_second) for per_second in other_units]
    return _since_1970(number, [*likely, (_YEARS_1_TO_9999, UNITS_PER_SECOND[form.unit])])


def _since_1970(number: Column, ranges: Sequence[tuple[tuple[float, float], int]]) -> Column:
    """Read a number in the first unit, given as a count per second, that puts it in the unit's range of seconds."""
    readings = []
    for (first, last), per_second in ranges:
        micros = number * (10**6 // per_second) if per_second <= 10**6 else number / (per_second // 10**6)
        is_within = number.cast("double").between(float(first * per_second), float(last * per_second))
        readings.append(F.when(is_within, micros.try_cast("long")))
    return F.timestamp_micros(F.coalesce(*readings))


def _as_iso(text: Column, form: TimeForm) -> Column:
    """Respell a date, and any clock after it, in ISO 8601."""
    date = F.regexp_replace(text, _CLOCK, "")
    pattern = F.coalesce(*(F.when(text.rlike(regex), F.lit(spelling)) for regex, spelling in _DATE_PATTERNS.items()))
    day = F.try_to_timestamp(date, pattern)
    if form.first:
        first, second, year = (F.regexp_extract(date, f"{DAY_AND_MONTH}$", group) for group in (1, 2, 3))
        year = F.when(F.length(year) == 2, F.concat(_century(year), year)).otherwise(year)
        month_and_day = (second, first) if form.first == "day" else (first, second)
        day = F.coalesce(day, F.try_to_timestamp(F.concat_ws("-", year, *month_and_day), F.lit("yyyy-M-d")))
    hour, minutes, half, offset = (F.regexp_extract(text, _CLOCK, group) for group in (1, 2, 3, 4))
    hours_before = F.when(F.upper(half) == "PM", 12).otherwise(0)
    hour = F.when(half == "", hour).otherwise((hour.try_cast("int") % 12 + hours_before).cast("string"))
    seconds = F.when(F.length(minutes) == len(":00"), F.lit(":00")).otherwise(F.lit(""))
    return F.trim(F.concat(day.cast("date").cast("string"), F.lit(" "), hour, minutes, seconds, F.upper(offset)))


def _century(year: Column) -> Column:
    return F.when(year >= str(time_forms.FIRST_YEAR_OF_1900S), F.lit("19")).otherwise(F.lit("20"))
