"""What the first lines of a delimited file say about its separator, header and decimal mark."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from io import TextIOWrapper

from rec_spark import storage
from rec_spark.config.data import ReadOptions
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import normalized_name

SEPARATORS = (",", "\t", ";", "::", "|")
_HEAD_CHARACTERS, _MOST_TITLE_LINES = 2**18, 100
_CRITEO = ("label", *(f"I{number}" for number in range(1, 14)), *(f"C{number}" for number in range(1, 27)))
# The columns of formats that have no header. Criteo's test file has no label.
_KNOWN_COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "criteo": [_CRITEO, _CRITEO[1:]],
    "movielens": [("userId", "movieId", "rating", "timestamp")],
}


@dataclass(frozen=True)
class FileLayout:
    separator: str
    names: tuple[str, ...]
    has_header: bool
    lines_above: int
    """Titles and empty lines before the header, or before the first row where there is no header."""
    decimal: str | None
    has_line_breaks: bool
    """Within quoted fields."""
    has_line_feeds: bool
    """Or else its lines end in a carriage return alone."""


def open_text(path: str, data: ReadOptions) -> TextIOWrapper:
    encoding = "utf-8-sig" if data.encoding == "utf-8" else data.encoding
    return storage.open_text(path, encoding=encoding)


def not_in_encoding(path: str, data: ReadOptions) -> RecSparkError:
    return RecSparkError(f"{path} is not text in {data.encoding}. Set data.encoding, such as to cp1252 or utf-16.")


def sniff(path: str, data: ReadOptions, *, wanted: Collection[str], numbers: Collection[str]) -> FileLayout | None:
    """The file's layout, or nothing if it is empty. The header is the line that has the most `wanted` names."""
    try:
        with open_text(path, data) as file:
            lines, ends = file.readlines(_HEAD_CHARACTERS), file.newlines
    except UnicodeError:
        raise not_in_encoding(path, data) from None
    if any("\0" in line for line in lines):
        raise not_in_encoding(path, data)
    readings = [
        (number, separator, fields)
        for number, line in enumerate(lines[:_MOST_TITLE_LINES])
        for separator in ([data.separator] if data.separator else SEPARATORS)
        if line.strip(" \t\r\n,;") and any(fields := _split([line], separator, data.quote)[0])
    ]
    if not readings:
        return None

    folded = set(map(normalized_name, wanted))
    number, separator, fields = max(
        readings,
        key=lambda reading: (len(folded & set(map(normalized_name, reading[2]))), len(reading[2]), -reading[0]),
    )
    found_header = data.header is not False and bool(folded & set(map(normalized_name, fields)))
    given = [data.columns] if data.columns else _KNOWN_COLUMNS.get(data.format or "", [])
    if given and (not found_header or (data.header and data.columns)):
        fitting = [(*reading[:2], names) for reading in readings for names in given if len(names) == len(reading[2])]
        if not fitting:
            raise RecSparkError(
                f"{path} should have the {len(given[0])} columns {listing(given[0], most=6)}, but its first line has "
                f"{max(len(reading[2]) for reading in readings if reading[0] == readings[0][0])}. "
                "Check data.format, data.separator and data.columns."
            )
        # Only a header may have a title above it. Elsewhere, a first line that does not fit is a row to reject.
        (number, separator, names), found_header = fitting[0], bool(data.header)
        number = number if found_header else readings[0][0]
    else:
        names = tuple(" ".join(field.split()) or f"_c{place}" for place, field in enumerate(fields))
        found_header = True

    rows = _split(lines[number + found_header :], separator, data.quote)
    globs = [normalized_name(name).replace("[", "[[]") for name in numbers]
    places = [
        place for place, name in enumerate(names) if any(fnmatchcase(normalized_name(name), glob) for glob in globs)
    ]
    values = [row[place] for row in rows if len(row) == len(names) for place in places]
    has_line_breaks = any("\n" in field for row in rows for field in row)
    decimal = data.decimal or _decimal_mark(values, path)
    return FileLayout(separator, names, found_header, number, decimal, has_line_breaks, ends != "\r")


def _split(lines: list[str], separator: str, quote: str) -> list[list[str]]:
    if len(separator) > 1 or not quote:
        return [[field.strip().strip(quote) for field in line.split(separator)] for line in lines]
    try:
        return [
            [field.strip() for field in row]
            for row in csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
        ] or [[]]
    except csv.Error:
        # A field too long for the csv module. Spark has no such limit, and judges the row.
        return [[]]


def _decimal_mark(values: list[str], path: str) -> str | None:
    with_comma = [value for value in values if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", value)]
    with_point = [value for value in values if re.fullmatch(r"[-+]?\d*\.\d+([eE][-+]?\d+)?", value)]
    if len(with_comma) <= len(with_point):
        return "." if with_point else None
    if all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value) for value in with_comma):
        raise RecSparkError(
            f"{path} has numbers such as {with_comma[0]}, where the comma may mark decimals or thousands. "
            "Set data.decimal to ',' or to '.'."
        )
    return ","
