"""Read numbers that are text: with either decimal mark, in groups of digits, with a currency sign, or as words."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.time_parsing import as_mask

GROUP_SPACES = " \u00a0\u202f'\u2019"
"""The characters that part groups of digits, and are never a decimal mark."""
TWO_READINGS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
"""A number such as 4.500, whose mark may be that of decimals or that of thousands."""

_CURRENCY = (
    "(?:[A-Z]{0,2}[$]|[\u00a3\u00a5\u0e3f\u20a0-\u20bf\uffe5\u5143\u5186]"
    "|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN|CZK|kr|z\u0142|K\u010d)"
)
_SIGN = f"[ \u00a0\u202f]*{_CURRENCY}[ \u00a0\u202f]*"
_TWO_MARKS = "which may mark decimals or thousands; set data.decimal to the decimal mark, ',' or '.'"
_WORDS = {"true": 1.0, "false": 0.0}
_LABEL_WORDS = _WORDS | dict.fromkeys(("t", "y", "yes"), 1.0) | dict.fromkeys(("f", "n", "no"), 0.0)


class Numbers(NamedTuple):
    values: pa.DoubleArray
    """Null where a text is no number."""
    doubtful: dict[str, np.ndarray]
    """For each reason not to trust a number, the texts that it applies to."""


def parse_numbers(
    text: pa.Array, *, decimal: str | None, is_point_in_doubt: bool = False, is_label: bool = False
) -> Numbers:
    """Read texts. With no `decimal` mark, a point is taken for one unless it `is_point_in_doubt`."""
    is_point_plain = decimal == "." or not (decimal or is_point_in_doubt)
    if is_point_plain or not pc.any(pc.match_substring(text, ".")).as_py():
        # Arrow's own parser settles most columns.
        with suppress(pa.ArrowInvalid):
            return Numbers(text.cast(pa.float64()), {})
    coded = text.dictionary_encode()
    bare = bare_numbers(coded.dictionary)
    values = in_mark(bare, decimal or ".")
    amounts = pc.if_else(pc.equal(bare, coded.dictionary), None, coded.dictionary)
    (signs,) = pc.extract_regex(amounts, f"(?P<sign>{_CURRENCY})").flatten()
    doubtful = {}
    if len(currencies := signs.drop_null().unique()) > 1:
        reason = f"is not in {currencies[0]}, as others are; convert the column to one currency"
        doubtful[reason] = pc.not_equal(signs, currencies[0])
    if not decimal:
        # Only a comma that spaces, a point or more commas stand beside has one reading.
        is_clear = pc.match_substring_regex(bare, rf"[{GROUP_SPACES}]|[.,].*[.,]")
        has_comma = pc.match_substring_regex(bare, r"^[-+]?\d*,\d+$")
        values = pc.coalesce(values, pc.if_else(is_clear, in_mark(bare, ","), None))
        doubtful[f"has a comma, {_TWO_MARKS}"] = has_comma
        if is_point_in_doubt:
            doubtful[f"has a point, {_TWO_MARKS}"] = pc.match_substring_regex(bare, TWO_READINGS)
    words = _LABEL_WORDS if is_label else _WORDS
    values = pc.coalesce(
        values, pa.array(words.values()).take(pc.index_in(pc.ascii_lower(bare), pa.array(words.keys())))
    )
    return Numbers(
        values.take(coded.indices), {name: as_mask(each.take(coded.indices)) for name, each in doubtful.items()}
    )


def bare_numbers(text: pa.Array) -> pa.Array:
    """Take off white space and a currency sign, and write a minus for an accountant's parentheses."""
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "\u2212", "-")
    text = pc.replace_substring_regex(text, rf"^([-+(]?){_SIGN}([-+(]?[\d.,])", r"\1\2")
    text = pc.replace_substring_regex(text, rf"(\d\)?){_SIGN}(\)?)$", r"\1\2")
    return pc.replace_substring_regex(text, r"^\(([^-+()]*\d[^-+()]*)\)$", r"-\1")


def in_mark(bare: pa.Array, mark: str) -> pa.DoubleArray:
    """Read bare numbers with this decimal mark. A separator counts only between whole groups of digits."""
    thousands = "," if mark == "." else "."
    # In India, the groups before the last have two digits.
    grouped = rf"[1-9]\d{{0,2}}(([{GROUP_SPACES}]\d{{3}})+|([{thousands}]\d{{3}})+)|[1-9]\d?(,\d\d)+,\d{{3}}"
    number = rf"(?i)^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?$|^[-+]?(inf|infinity|nan)$"
    is_number = pc.match_substring_regex(
        bare, number if mark == "." else number.replace(r"|[1-9]\d?(,\d\d)+,\d{3}", "")
    )
    digits = pc.replace_substring_regex(pc.if_else(is_number, bare, None), rf"[{GROUP_SPACES}{thousands}]|^\+", "")
    return pc.replace_substring(digits, ",", ".").cast(pa.float64())
