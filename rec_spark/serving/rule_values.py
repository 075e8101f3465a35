"""The values of a business rule's condition. A column from a CSV file or a request is text, whatever it stands for."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError
from rec_spark.features import time_patterns
from rec_spark.features.fitted import MISSING_NUMBERS
from rec_spark.features.keys import canonical, id_text
from rec_spark.features.time_parsing import MICROS_PER_DAY, match_times, time_text, utc_offsets

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_WORDS = pa.array(["false", "true", "no", "yes", "f", "t", "n", "y"])
_MISSING = pa.array(MISSING_NUMBERS)
_DATE = r"^\s*\d{4}-\d\d?-\d\d?($|[ T])"


class Times(NamedTuple):
    """Microseconds since 1970, which are null where a value is no time."""

    instants: pa.Array
    days: pa.Array
    """The start of the day that each value names, in the zone that it is read in."""
    is_date: np.ndarray
    """Whether each value has no time of day."""


class Values:
    """A column, or a single value that stands for a column of it. It can be read as text, numbers or times."""

    def __init__(self, array: pa.Array, name: str | None = None, *, scale: int | None = None) -> None:
        """Only a column has a `name`. `scale` is the number of decimal places to which floats are exact."""
        self.array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        self.is_column = name is not None
        self.name = name or "a value"
        self.scale = 0 if pa.types.is_integer(self.array.type) else getattr(self.array.type, "scale", scale)
        self._times_by_zone: dict[str, Times] = {}

    @property
    def is_number(self) -> bool:
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
        return any(is_kind(self.array.type) for is_kind in kinds)

    @cached_property
    def text(self) -> pa.Array:
        if pa.types.is_nested(self.array.type):
            raise RecSparkError(f"{self.name} holds lists. Ask about them with array_contains({self.name}, VALUE).")
        if pa.types.is_floating(self.array.type):
            return pc.if_else(pc.is_nan(self.array), None, self.array).cast(pa.string())
        return id_text(self.array, self.name) if self.is_number else self.array.cast(pa.string())

    @cached_property
    def ids(self) -> pa.Array:
        """The text as ids are compared, so that "7.0" is "7" and "True" is "true"."""
        return canonical(self.text)

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN stands for null, and for text that is neither a number nor a word such as true."""
        # A cast from a decimal does not always give the nearest float, as one from its text does.
        if self.is_number and not pa.types.is_decimal(self.array.type):
            return self.array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        text = pc.utf8_lower(pc.utf8_trim_whitespace(self.text))
        parsed = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
        words = pc.bit_wise_and(pc.index_in(text, _WORDS), 1).cast(pa.float64())
        return pc.coalesce(parsed, words).to_numpy(zero_copy_only=False)

    @cached_property
    def is_null(self) -> np.ndarray:
        return self.array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)

    @cached_property
    def is_missing(self) -> np.ndarray:
        """Whether each value is null, or text such as NA, which is null where a number or a time is needed."""
        if self.is_number:
            return self.is_null
        is_marked = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(self.text)), _MISSING)
        return self.is_null | is_marked.to_numpy(zero_copy_only=False)

    @cached_property
    def required_numbers(self) -> np.ndarray:
        advice = " To read a side table's decimal commas or thousands, name the column in features.numeric."
        self.refuse_unless(~np.isnan(self.numbers), "a number or a truth value", advice if self.is_column else "")
        return self.numbers

    def refuse_unless(self, is_readable: np.ndarray, kind: str, advice: str = "") -> None:
        if len(unreadable := np.flatnonzero(~is_readable & ~self.is_missing)):
            example = self.text[unreadable[0]].as_py()[:40]
            raise RecSparkError(f"The condition takes {self.name} for {kind}, but it is {example!r}.{advice}")

    @cached_property
    def has_dates(self) -> bool:
        return not self.is_number and bool(pc.any(pc.match_substring_regex(self.text, _DATE)).as_py())

    def times(self, zone: str) -> Times:
        """Read the text as times. One with no offset is local to `zone`."""
        if zone not in self._times_by_zone:
            self._times_by_zone[zone] = _parse_times(self.text, zone)
        return self._times_by_zone[zone]


def _parse_times(text: pa.Array, zone: str) -> Times:
    """Only ISO 8601 counts, as when Spark SQL casts text to a timestamp."""
    times = match_times(time_text(text), time_patterns.ISO)
    midnights = np.where(times.is_valid, times.local - times.local % MICROS_PER_DAY, 0)
    instants, days = times.instants(zone), midnights - utc_offsets(midnights, zone)
    return Times(pa.array(instants, mask=~times.is_valid), pa.array(days, mask=~times.is_valid), ~times.has_clock)
