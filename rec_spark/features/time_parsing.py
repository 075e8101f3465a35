"""The only parser of times. Spark's tasks run it on sources, and served models on requests."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features import time_patterns
from rec_spark.features.time_forms import FIRST_YEAR_OF_1900S, SPREADSHEET_DAY_OF_1970, UNITS_PER_SECOND, TimeForm

MICROS_PER_DAY = 86_400 * 10**6
_MICROS_PER_MINUTE = 60 * 10**6
_YEARS_1_TO_9999 = (-62_135_596_800, 253_402_300_799)
_YEARS_1990_TO_2099 = (631_152_000, 4_102_444_800)
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_BY_NAME = {name[:size]: number for number, name in enumerate(_MONTHS, 1) for size in (3, 4, None)}
_ZONE_BY_ABBREVIATION = {
    "Z": "UTC",
    "UT": "UTC",
    "PST": "America/Los_Angeles",
    "CST": "America/Chicago",
    "JST": "Asia/Tokyo",
    "EDT": "-4",
    "CDT": "-5",
    "MDT": "-6",
    "PDT": "-7",
    "CEST": "+2",
}


class ParsedTimes(NamedTuple):
    """Times in microseconds since 1970. Where one is not valid, its other values mean nothing."""

    local: np.ndarray
    """Each time as it is written."""
    offsets: np.ndarray
    has_offset: np.ndarray
    """Whether it names a zone or counts from 1970, and so is an instant in any zone."""
    has_clock: np.ndarray
    is_valid: np.ndarray

    @classmethod
    def of(cls, micros: np.ndarray, is_valid: np.ndarray, *, is_local: bool) -> "ParsedTimes":
        count = len(micros)
        return cls(micros, np.zeros(count, np.int64), np.full(count, not is_local), np.ones(count, bool), is_valid)

    def instants(self, zone: str) -> np.ndarray:
        """Return the times in UTC. Those that name no zone are in `zone`."""
        is_local = ~self.has_offset & self.is_valid
        offsets = self.offsets.copy()
        offsets[is_local] = utc_offsets(self.local[is_local], zone)
        return self.local - offsets

    def completed(self, rows: np.ndarray, others: "ParsedTimes") -> "ParsedTimes":
        """Take the times at some positions from `others`, which has just those."""
        fields = [values.copy() for values in self]
        for values, other_values in zip(fields, others, strict=True):
            values[rows] = other_values
        return ParsedTimes(*fields)


def parse_times(values: pa.Array, form: TimeForm) -> ParsedTimes:
    """Read typed times, numbers or text in the form of their column."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        zone = values.type.tz if pa.types.is_timestamp(values.type) else None
        micros = values.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).fill_null(0).to_numpy()
        return ParsedTimes.of(micros, as_mask(values.is_valid()), is_local=zone is None)
    if pa.types.is_integer(values.type) and form.unit and not (form.pattern or form.compact):
        whole = values.cast(pa.int64()).fill_null(0).to_numpy()
        return _from_count(whole, np.zeros_like(whole), as_mask(values.is_valid()), form)
    text = time_text(values)
    if form.pattern:
        return match_times(text, time_patterns.regex_of(form.pattern))
    is_number = as_mask(pc.match_substring_regex(text, _NUMBER))
    times = _from_numbers(pc.if_else(is_number, text, None), form)
    for regex in (*time_patterns.SPELLED, *([time_patterns.BY_FIRST_FIELD[form.first]] if form.first else [])):
        if not len(rows := np.flatnonzero(~times.is_valid & ~is_number & as_mask(text.is_valid()))):
            break
        times = times.completed(rows, match_times(text.take(rows), regex))
    return times


def time_text(values: pa.Array) -> pa.StringArray:
    if pa.types.is_floating(values.type):
        # Arrow would write a large whole number with an exponent.
        is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 9e18))
        whole = pc.if_else(is_whole, values, 0).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.if_else(is_whole, whole, values.cast(pa.string()))
    return pc.utf8_trim_whitespace(values.cast(pa.string()))


def match_times(text: pa.StringArray, regex: str) -> ParsedTimes:
    """Read the texts that match one of the expressions in `time_patterns`."""
    matches = pc.extract_regex(text, f"(?i)^{regex}$")
    texts: dict[str, pa.Array] = {}
    for field, values in zip(matches.type, matches.flatten(), strict=True):
        name, values = field.name.rstrip("0123456789"), pc.if_else(pc.equal(values, ""), None, values)
        texts[name] = pc.coalesce(texts[name], values) if name in texts else values
    fields = defaultdict(lambda: pa.nulls(len(text), pa.string()), texts)
    days, is_date = _days(fields)

    hour, minute, second = (_integers(fields[name], 0) for name in ("hour", "minute", "second"))
    has_half = as_mask(fields["half"].is_valid())
    is_clock = (hour < np.where(has_half, 13, 24)) & (minute < 60) & (second < 60)
    hour = np.where(has_half, hour % 12 + 12 * as_mask(pc.starts_with(fields["half"], "p", ignore_case=True)), hour)
    millionths = _integers(pc.utf8_slice_codeunits(pc.utf8_rpad(fields["fraction"], 6, "0"), 0, 6), 0)
    local = days * MICROS_PER_DAY + (hour * 60 + minute) * _MICROS_PER_MINUTE + second * 10**6 + millionths

    is_valid, offsets = as_mask(matches.is_valid()) & is_date & is_clock, np.zeros(len(text), np.int64)
    for zone in fields["zone"].drop_null().unique().to_pylist():
        rows = as_mask(pc.equal(fields["zone"], zone)) & is_valid
        try:
            offsets[rows] = utc_offsets(local[rows], zone)
        except (KeyError, ValueError, OSError):
            is_valid &= ~rows
    return ParsedTimes(local, offsets, as_mask(fields["zone"].is_valid()), as_mask(fields["hour"].is_valid()), is_valid)


def utc_offsets(local: np.ndarray, zone: str) -> np.ndarray:
    """Return how far a zone's clocks are ahead. As in Spark, a time at a change has the offset from before it."""
    zone = _ZONE_BY_ABBREVIATION.get(zone.upper(), zone)
    if zone == "UTC":
        return np.zeros(len(local), np.int64)
    if fixed := re.fullmatch(r"(?i)(?:UTC|GMT|UT)?([-+])(\d\d??)(?::?(\d\d))?", zone):
        return np.full(len(local), int(f"{fixed[1]}1") * (int(fixed[2]) * 60 + int(fixed[3] or 0)) * _MICROS_PER_MINUTE)
    rules = ZoneInfo(zone)
    quarters, positions = np.unique(local // (15 * _MICROS_PER_MINUTE), return_inverse=True)
    times = (quarters * 15).astype("datetime64[m]").clip(np.datetime64("0001-01-02"), np.datetime64("9999-12-30"))
    return np.array([rules.utcoffset(time) for time in times.tolist()], "timedelta64[us]").astype(np.int64)[positions]


def as_mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _integers(digits: pa.Array, default: int) -> np.ndarray:
    return digits.cast(pa.int64()).fill_null(default).to_numpy()


def _days(fields: Mapping[str, pa.Array]) -> tuple[np.ndarray, np.ndarray]:
    """Return the days since 1970, and whether each is in the calendar."""
    year = _integers(fields["year"], 1970)
    is_short = as_mask(pc.equal(pc.binary_length(fields["year"]), 2))
    year = year + is_short * np.where(year >= FIRST_YEAR_OF_1900S, 1900, 2000)
    month = _integers(fields["month"], 1) + 3 * (_integers(fields["quarter"], 1) - 1)
    if fields["name"].null_count < len(year):
        named = pc.index_in(pc.ascii_lower(fields["name"]), pa.array(_MONTH_BY_NAME.keys())).fill_null(-1).to_numpy()
        month = np.where(as_mask(fields["name"].is_valid()), np.array([*_MONTH_BY_NAME.values(), 0])[named], month)
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (_integers(fields["day"], 1) - 1)
    is_date = (year > 0) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    days = days.astype(np.int64) + _integers(fields["ordinal"], 1) - 1
    # An ISO week starts on Monday, and belongs to the year of its Thursday. The first has January 4.
    has_week = as_mask(fields["week"].is_valid())
    days = np.where(has_week, days + 3 - (days + 6) % 7 + 7 * (_integers(fields["week"], 1) - 1), days)
    is_date &= (days + 3 * has_week).astype("datetime64[D]").astype("datetime64[Y]").astype(np.int64) == year - 1970
    return days, is_date


def _from_numbers(text: pa.StringArray, form: TimeForm) -> ParsedTimes:
    """Read texts that are numbers or null."""
    if form.compact:
        digits = pc.replace_substring_regex(text, r"\.0+$", "")
        # A column of integers has lost the leading zero of a day or a month.
        digits = pc.utf8_lpad(digits, len(form.compact), "0") if form.compact.endswith("yyyy") else digits
        return match_times(digits, time_patterns.regex_of(form.compact))
    text = pc.utf8_ltrim(text, "+")
    numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_valid = np.abs(numbers) < 9e18
    numbers = np.where(is_valid, numbers, 0)
    whole = np.floor(numbers).astype(np.int64)
    millionths = np.rint((numbers - whole) * 1e6).astype(np.int64)
    if (is_large := np.abs(numbers) >= 2**53).any():
        is_exact = is_large & as_mask(pc.ascii_is_decimal(text))
        whole[is_exact] = pc.filter(text, is_exact).cast(pa.int64()).to_numpy()
    if form.unit in ("d", "spreadsheet"):
        return _from_days(numbers, is_valid, form)
    times = _from_count(whole, millionths, is_valid, form)
    if form.unit is None:
        rows = np.flatnonzero(as_mask(pc.match_substring_regex(text, r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$")))
        return times.completed(rows, match_times(text.take(rows), time_patterns.regex_of("yyyyMMdd")))
    return times


def _from_days(days: np.ndarray, is_valid: np.ndarray, form: TimeForm) -> ParsedTimes:
    seconds = np.rint((days - (SPREADSHEET_DAY_OF_1970 if form.unit == "spreadsheet" else 0)) * 86_400.0)
    is_valid = is_valid & (seconds >= _YEARS_1_TO_9999[0]) & (seconds <= _YEARS_1_TO_9999[1])
    return ParsedTimes.of(np.where(is_valid, seconds, 0).astype(np.int64) * 10**6, is_valid, is_local=True)


def _from_count(whole: np.ndarray, millionths: np.ndarray, is_valid: np.ndarray, form: TimeForm) -> ParsedTimes:
    """Read a count since 1970 in the first unit that puts it in that unit's range of seconds."""
    if form.unit in ("d", "spreadsheet"):
        return _from_days(whole, is_valid, form)
    ranges: list[tuple[tuple[float, float], int]]
    if form.unit is None:
        # Only one unit gives a date from 1973 to 5138.
        ranges = [((-1e11, 1e11), per_second) for per_second in UNITS_PER_SECOND.values()]
    else:
        other_units = [] if form.is_unit_declared else UNITS_PER_SECOND.values()
        ranges = [
            *((_YEARS_1990_TO_2099, each) for each in other_units),
            (_YEARS_1_TO_9999, UNITS_PER_SECOND[form.unit]),
        ]
    micros, is_left = np.zeros(len(whole), np.int64), is_valid.copy()
    for (first, last), per_second in ranges:
        rows = is_left & (whole >= float(first * per_second)) & (whole <= float(last * per_second))
        if per_second <= 10**6:
            micros[rows] = whole[rows] * (10**6 // per_second) + millionths[rows] // per_second
        else:
            micros[rows] = whole[rows] // (per_second // 10**6)
        is_left &= ~rows
    return ParsedTimes.of(micros, is_valid & ~is_left, is_local=False)
