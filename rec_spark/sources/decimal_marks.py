"""Tell whether a text file writes decimal points or decimal commas."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from rec_spark.errors import RecSparkError
from rec_spark.sources.numbers import TWO_READINGS, bare_numbers, in_mark

POINT_SEPARATORS = (",", "\t")
"""The delimiters of files in which a point is taken for the decimal mark, unless the values speak against it."""


@dataclass(frozen=True)
class DecimalEvidence:
    """What the numbers in a file's first rows show."""

    mark: str | None = None
    doubtful: str | None = None
    """Where they show no mark, a number that has two readings."""


def evidence_in(columns: Sequence[Sequence[str]], separator: str) -> DecimalEvidence:
    columns = [bare_numbers(pa.array(column, pa.string())).to_pylist() for column in columns]
    values = [value for column in columns for value in column if "." in value or "," in value]
    doubtful = [value for value in values if re.match(TWO_READINGS, value)]
    certain = [value for value in values if not re.match(TWO_READINGS, value)]
    points, commas = (len(in_mark(pa.array(certain, pa.string()), mark).drop_null()) for mark in ".,")
    if points or commas:
        return DecimalEvidence("," if commas > points else ".")
    if not doubtful:
        return DecimalEvidence()
    has_only_points = all("." in value for value in doubtful)
    if has_only_points and separator in POINT_SEPARATORS and not any(map(_looks_grouped, columns)):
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
    """Whether a column is like `120` and `4.500`. A program that pads 4.5 to three decimals would pad 120 too."""
    digit_counts = [len(value.lstrip("+-0")) for value in column if re.fullmatch(r"[-+]?\d+", value)]
    is_padded = any(value.endswith("0") and re.match(TWO_READINGS, value) for value in column)
    return is_padded and 0 < max(digit_counts, default=0) <= 3
