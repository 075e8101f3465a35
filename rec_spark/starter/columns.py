"""What kind of feature a column is, or why it is none."""

import re
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from rec_spark.config.columns import is_glob
from rec_spark.features.keys import UNSPACED_CHARACTER
from rec_spark.sources.cell_lists import SAMPLED_ROWS, separator_of
from rec_spark.sources.times import TIME_TYPES
from rec_spark.starter.sample import Sample

FREE_TEXT = "free text"

_NAMED_LIKE_ID = re.compile(r"(?i:(^|[_ .-])id$|zip|code|(user|item|movie|product)id$)|[a-z]I[dD]$|^C\d+$")
# A feature that is known only after the event would give its label away.
_OUTCOME = re.compile(
    r"(is|has)(click|like|follow|comment|forward|hate|share|buy|purchase|convert|order|book|read|profileenter)\w*"
    r"|(play|watch|dwell|\w*stay)(time|ratio)\w*|longview|rating|helpful\w*|votes?|reordered|conver(ted|sion)"
    r"|(click|booking)(ed|bool)?|purchased?|liked?|revenue"
)
_RECBOLE_KINDS = {"token": "categorical", "float": "numeric", "token_seq": "multi_hot"}


class Guess(NamedTuple):
    kind: str | None
    """A key of `features`, or None for a column that is left out."""
    reason: str = ""
    separator: str = "|"


def squashed(name: str) -> str:
    """Return a name with only its letters and digits, in lower case, and without RecBole's `:type`."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)(_seq)?$", "", name.lower()))


def guess_feature(sample: Sample, name: str) -> Guess:
    values, data_type = sample.values(name), sample.types[name]
    declared = _RECBOLE_KINDS.get(name.rpartition(":")[2]) if ":" in name else None
    if is_glob(name):
        return Guess(None, "a name that would be taken for a glob")
    if values.nunique() < 2:
        return Guess(None, "always the same")
    if _OUTCOME.fullmatch(squashed(name)):
        return Guess(None, "known only after the event")
    if values.str.contains("\ufffd").any():
        return Guess(None, "not text in data.encoding")
    if isinstance(data_type, TIME_TYPES) or sample.spells_times(name):
        return Guess(None, "a time")
    if isinstance(data_type, T.ArrayType) or values.str.fullmatch(r"(?s)\[.*\]").all():
        return _guess_list(values, data_type)
    if not isinstance(data_type, T.NumericType | T.StringType | T.BooleanType) or name.endswith(":float_seq"):
        return Guess(None, "neither text nor a number")
    if declared == "multi_hot":
        return Guess(declared, separator=" ")
    return _guess_single_value(sample, name, declared)


def _guess_single_value(sample: Sample, name: str, declared: str | None) -> Guess:
    values, numbers = sample.values(name), sample.numbers(name)
    # A number with a leading zero or with 16 digits or more is a code, not a quantity.
    is_code = declared == "categorical" or _NAMED_LIKE_ID.search(name) or values.str.fullmatch(r"0\d+|\d{16,}").any()
    if numbers is not None and not is_code:
        if len(numbers) > 100 and (numbers.diff().dropna() == 1).all():
            return Guess(None, "a row number")
        if sample.decimal.doubtful and values.str.contains("[.,]").any():
            return Guess(None, f"numbers such as {sample.decimal.doubtful}, which need --set data.decimal=MARK")
        return Guess("numeric")
    if numbers is not None and isinstance(sample.types[name], T.FractionalType) and numbers.abs().max() >= 2**24:
        return Guess(None, "ids that were rounded to floats")
    if values.str.contains("|", regex=False).mean() > 0.05:
        return Guess("multi_hot")
    if numbers is None and (separator := separator_of(pa.array(values.head(SAMPLED_ROWS), pa.string()))):
        return Guess("multi_hot", separator=separator)
    unspaced_length = pc.mean(pc.count_substring_regex(pa.array(values, pa.string()), UNSPACED_CHARACTER)).as_py()
    if values.str.count(" ").mean() >= 3 or (unspaced_length >= 10 and 2 * values.nunique() > len(values)):
        return Guess(None, FREE_TEXT)
    # Criteo's columns C1 to C26 are always kept.
    if values.is_unique and len(values) > 100 and not re.fullmatch(r"C\d+", name):
        return Guess(None, "never the same twice")
    return Guess("categorical")


def _guess_list(values: pd.Series, data_type: T.DataType) -> Guess:
    while isinstance(data_type, T.ArrayType):
        data_type = data_type.elementType
    if isinstance(data_type, T.FractionalType) or values.str.contains(r"[\[, ]-?\d*\.\d+(?:[eE]-?\d+)?[\], ]").any():
        return Guess("vector") if _are_vectors(values) else Guess(None, "lists of numbers that differ in length")
    if not isinstance(data_type, T.StringType | T.IntegralType) or values.str.contains("{", regex=False).any():
        return Guess(None, "a list of records")
    return Guess("multi_hot")


def _are_vectors(values: pd.Series) -> bool:
    is_flat_and_finite = values.str.fullmatch(r"\[[-+\d.eE,\s]+\]").all()
    return bool(is_flat_and_finite) and values.str.count(r"[^\[\],\s]+").nunique() == 1
