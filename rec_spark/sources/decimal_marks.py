"""Tell whether a text file writes decimal points or decimal commas."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from rec_spark.errors import RecSparkError
from rec_spark.sources.numbers import TWO_READINGS, bare_numbers, in_mark

POINT_SEPARATORS = (",", "\t")
"""The delimiters of files in which a point is taken for the decimal mark, unless the values speak against it."""
_WHOLE = r"[-+]?\d+"
# Where these signs are written directly before an amount, a comma marks thousands.
_POINT_CURRENCY = r"[-(]?[$\u00a3\u00a5\u20b9]\d"


@dataclass(frozen=True)
class DecimalEvidence:
    """What the numbers in a file's first rows show."""

    mark: str | None = None
    doubtful: str | None = None
    """Where they show no mark, a number that has two readings."""


def evidence_in(columns: Sequence[Sequence[str]], separator: str, *, beside: Sequence[str] = ()) -> DecimalEvidence:
    """Weigh the numeric columns. `beside` is a whole row, whose dates may show where the file is from."""
    bare_columns = [bare_numbers(pa.array(column, pa.string())).to_pylist() for column in columns]
    values = [value for column in bare_columns for value in column if "." in value or "," in value]
    doubtful = [value for value in values if re.match(TWO_READINGS, value)]
    certain = [value for value in values if not re.match(TWO_READINGS, value)]
    points, commas = (len(in_mark(pa.array(certain, pa.string()), mark).drop_null()) for mark in ".,")
    if points or commas:
        return DecimalEvidence("," if commas > points else ".")
    if not doubtful:
        return DecimalEvidence()
    marks = {value[-4] for value in doubtful}
    grouped = [column for column in bare_columns if _looks_grouped(column)]
    is_plainly_grouped = any(map(_has_many_of_both, grouped))
    if marks == {"."}:
        is_continental = separator == ";" and any(re.match(r"\d\d?\.\d\d?\.\d\d", value) for value in beside)
        if is_plainly_grouped or (grouped and is_continental):
            return DecimalEvidence(",")
        if separator in POINT_SEPARATORS and not grouped:
            return DecimalEvidence(".")
    has_leading_sign = any(re.match(_POINT_CURRENCY, value) for column in columns for value in column)
    if marks == {","} and (is_plainly_grouped or has_leading_sign):
        return DecimalEvidence(".")
    return DecimalEvidence(doubtful=doubtful[0])


def shared_mark(evidence_by_path: Mapping[str, DecimalEvidence]) -> str | None:
    """Return the decimal mark of files that are read together, or None if none of their numbers has a mark."""
    path_by_mark = {evidence.mark: path for path, evidence in evidence_by_path.items() if evidence.mark}
    if len(path_by_mark) > 1:
        raise RecSparkError(
            f"{path_by_mark[',']} has decimal commas, but {path_by_mark['.']} has decimal points. "
            "Save all the files of a source with the same mark."
        )
    if path_by_mark:
        return next(iter(path_by_mark))
    for path, evidence in evidence_by_path.items():
        if evidence.doubtful:
            name = "point" if "." in evidence.doubtful else "comma"
            raise RecSparkError(
                f"{path} has numbers such as {evidence.doubtful}, where the {name} may mark decimals or thousands. "
                "Set data.decimal to the decimal mark, ',' or '.'."
            )
    return None


def _looks_grouped(column: Sequence[str]) -> bool:
    """Whether a column has whole numbers, none above 999, beside such as `4.500` or `1.156`.

    A program that pads 4.5 to three decimals would pad 12 too, and 976 lies nearer to 1,156 than to one and a bit.
    """
    sizes = [abs(float(value)) for value in column if re.fullmatch(_WHOLE, value)]
    marked = [value for value in column if re.match(TWO_READINGS, value)]
    if not (marked and 0 < max(sizes, default=0) < 1000):
        return False
    return any(value.endswith("0") for value in marked) or statistics.median(sizes) >= 100


def _has_many_of_both(column: Sequence[str]) -> bool:
    """Whether neither chance nor a code for a missing value, such as -999, explains how a column looks."""
    wholes, marked = ({value for value in column if re.fullmatch(form, value)} for form in (_WHOLE, TWO_READINGS))
    return len(wholes) >= 5 and len(marked) >= 10
