"""How a column writes its times. The form is settled once, from the column's values, and stored."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from typing_extensions import Self

from rec_spark.config.data import ReadOptions, TimeUnit
from rec_spark.errors import RecSparkError
from rec_spark.records import Record

UNITS_PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
SPREADSHEET_DAY_OF_1970 = 25_569
DAY_AND_MONTH = r"^(\d\d?)[/-](\d\d?)[/-](\d{4}|\d\d)\b"
"""Matches a date that starts with its day and its month, in either order."""
FIRST_YEAR_OF_1900S = 69
"""A year of two digits is in the 1900s from here on, as in POSIX."""

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A form must fit this share of a column's numbers. The others are then rejected as rows.
_MOST = 0.9
# Seconds since 1970 reached this in 1973.
_SMALLEST_EPOCH = 1e8
# The years 1982 to 2064.
_SPREADSHEET_DAYS = (30_000, 60_000)
_DIGITS_OF_FIELD = {
    "yyyy": r"(19|20)\d\d",
    "yy": r"\d\d",
    "MM": "(0[1-9]|1[0-2])",
    "dd": r"(0[1-9]|[12]\d|3[01])",
    "HH": r"([01]\d|2[0-3])",
    "mm": r"[0-5]\d",
    "ss": r"[0-5]\d",
    "SSS": r"\d{3}",
}
_FIELD = re.compile(r"([A-Za-z])\1*")
# Of two that fit equally well, the earlier is taken.
_COMPACT_PATTERNS = (
    *("yyyy", "yyyyMM", "yyyyMMdd", "yyyyMMddHH", "yyyyMMddHHmm", "yyyyMMddHHmmss", "yyyyMMddHHmmssSSS"),
    *("ddMMyyyy", "MMddyyyy", "yyMMdd", "yyMMddHH", "yyMMddHHmm", "yyMMddHHmmss"),
)
_UNIT_NAMES = {
    "s": "seconds since 1970",
    "ms": "milliseconds since 1970",
    "us": "microseconds since 1970",
    "ns": "nanoseconds since 1970",
    "d": "days since 1970",
    "spreadsheet": "a spreadsheet's day numbers",
}


class TimeForm(Record):
    """The default reads each value by itself."""

    pattern: str | None = None
    """`data.time_format`, which every value must match."""
    unit: TimeUnit | None = None
    is_unit_declared: bool = False
    """If not, a number that is a time of these decades in another unit is read in that one."""
    compact: str | None = None
    """The pattern of numbers that spell a date, such as `yyMMddHH`."""
    first: Literal["day", "month"] | None = None
    """Which comes first in a date such as 01/02/2024."""
    zone: str | None = None

    @classmethod
    def declared_in(cls, options: ReadOptions) -> Self:
        unit = options.time_unit
        return cls(pattern=options.time_format, unit=unit, is_unit_declared=bool(unit), zone=options.time_zone)

    @property
    def description(self) -> str:
        parts = [self.pattern or self.compact, _UNIT_NAMES.get(self.unit or "")]
        if self.first:
            parts.append(f"dates with the {self.first} first")
        return " and ".join(filter(None, parts)) or "dates and times"


def settle(declared: TimeForm, counts: Mapping[str, int], *, column: str, earlier: TimeForm | None) -> TimeForm:
    """Return the form of a column that has these values so many times. Where they fit several, `earlier` decides."""
    earlier = earlier or TimeForm()
    settled: dict[str, object] = {"first": _first_field(counts) or earlier.first}
    numbers = _numbers(counts)
    if numbers and not declared.unit:
        if compact := _compact_pattern(numbers, column=column, earlier=earlier.compact):
            settled["compact"] = compact
        else:
            settled["unit"] = _unit(numbers)
    return declared.model_copy(update=settled)


def is_conclusive(counts: Mapping[str, int]) -> bool:
    """Whether a column's first values settle its form, so that the others need not be read."""
    has_day_and_month = any(re.match(DAY_AND_MONTH, text) for text in counts)
    return bool(counts) and not are_small_numbers(counts) and not (has_day_and_month and _first_field(counts) is None)


def are_small_numbers(counts: Mapping[str, int]) -> bool:
    numbers = _numbers(counts)
    return bool(numbers) and _median_size(numbers) < _SMALLEST_EPOCH


def _numbers(counts: Mapping[str, int]) -> dict[str, int]:
    return {text: count for text, count in counts.items() if _NUMBER.fullmatch(text)}


def _first_field(counts: Mapping[str, int]) -> str | None:
    votes = Counter[str]()
    for text, count in counts.items():
        if date := re.match(DAY_AND_MONTH, text):
            first, second = int(date[1]), int(date[2])
            if first > 12 >= second:
                votes["day"] += count
            elif second > 12 >= first:
                votes["month"] += count
    return None if votes["day"] == votes["month"] else votes.most_common(1)[0][0]


def _compact_pattern(numbers: Mapping[str, int], *, column: str, earlier: str | None) -> str | None:
    fits = dict.fromkeys(_COMPACT_PATTERNS, 0)
    for pattern in fits:
        regex = _FIELD.sub(lambda field: _DIGITS_OF_FIELD[field[0]], pattern)
        if pattern == "yyMMddHHmm":
            # Smaller numbers of ten digits are seconds since 1970, up to the year 2030.
            regex = f"(?!0|1[0-8]){regex}"
        matches = re.compile(rf"{regex}(\.0+)?").fullmatch
        # A column of integers has lost the leading zero of a day or a month.
        zero = "0" if pattern.endswith("yyyy") else ""
        fits[pattern] = sum(count for text, count in numbers.items() if matches(text) or matches(zero + text))
    best = max(fits, key=lambda pattern: (fits[pattern], pattern == earlier))
    if fits[best] < _MOST * sum(numbers.values()):
        return None
    if best == "ddMMyyyy" and best != earlier and fits[best] == fits["MMddyyyy"]:
        raise RecSparkError(
            f"{column} has numbers such as {next(iter(numbers))}, which may have the day or the month first. "
            "Set data.time_format to ddMMyyyy or to MMddyyyy."
        )
    return best


def _unit(numbers: Mapping[str, int]) -> TimeUnit:
    first_day, last_day = _SPREADSHEET_DAYS
    day_count = sum(count for text, count in numbers.items() if first_day <= float(text) < last_day)
    if day_count >= _MOST * sum(numbers.values()):
        return "spreadsheet"
    # Only one unit gives a date from 1973 to 5138.
    size = _median_size(numbers)
    return next((unit for unit, per_second in UNITS_PER_SECOND.items() if size < 1e11 * per_second), "ns")


def _median_size(numbers: Mapping[str, int]) -> float:
    remaining = sum(numbers.values()) / 2
    for size, count in sorted((abs(float(text)), count) for text, count in numbers.items()):
        remaining -= count
        if remaining <= 0:
            return size
    return 0.0
