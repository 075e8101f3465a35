"""Detect a delimited file's delimiter, header and decimal mark from its first lines."""

import operator
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import dropwhile

from rec_spark import storage
from rec_spark.config.data import ReadOptions
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import normalized_name
from rec_spark.lake.names import distinct_names, matches
from rec_spark.sources.decimal_marks import DecimalEvidence, evidence_in
from rec_spark.sources.quoting import Dialect

SEPARATORS = (",", "\t", ";", "::", "|")
_HEAD_CHARACTERS = 2**18
_UNDECODED = re.compile("[\udc80-\udcff]")
_WORKBOOK_ADVICE = "Save the sheet as CSV, and name that file."
_BINARY_FORMATS = {
    b"PK\x03\x04": f"an Excel workbook or a zip archive. {_WORKBOOK_ADVICE} The name of an archive must end in .zip.",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook. {_WORKBOOK_ADVICE}",
    b"PAR1": "a Parquet file. Set data.format to parquet.",
    b"\x1f\x8b": "compressed with gzip, so its name must end in .gz.",
}
_MOST_TITLE_LINES = 100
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
    lines_above: int
    """The number of lines before the first row: the header, a title, and empty lines."""
    decimal: DecimalEvidence
    has_line_feeds: bool
    """False if the lines end in a carriage return alone."""
    checked: tuple[int, ...]
    """The positions of the columns that are used. Only a fault in one of these rejects a row."""


@dataclass(frozen=True)
class _SplitLine:
    """One of a file's first rows, split at one of the possible delimiters."""

    index: int
    end: int
    """The index of the line after it. A quoted field may have line breaks."""
    separator: str
    fields: list[str]

    @property
    def filled_count(self) -> int:
        """Empty fields count only at the start, where pandas leaves an index unnamed."""
        return len(self.fields) - list(dropwhile(operator.not_, self.fields)).count("")

    @property
    def has_rare_separator(self) -> bool:
        """Whether its delimiter wins a tie, since values hold it less often than they hold a comma."""
        return len(self.fields) > 1 and self.separator in ("\t", ";")


def open_text(path: str, data: ReadOptions) -> TextIOWrapper:
    """Open a file so that each byte that is not in its encoding becomes a lone surrogate, which no text has."""
    encoding = "utf-8-sig" if data.encoding == "utf-8" else data.encoding
    text = storage.open_text(path, encoding=encoding)
    text.reconfigure(errors="surrogateescape")
    return text


def not_in_encoding(path: str, data: ReadOptions) -> RecSparkError:
    return RecSparkError(f"{path} is not text in {data.encoding}. Set data.encoding, such as to cp1252 or utf-16.")


def sniff(
    path: str, data: ReadOptions, *, wanted: Collection[str], numbers: Collection[str], used: Collection[str]
) -> FileLayout | None:
    """Return the file's layout, or None if it is empty. The header is the line that has the most `wanted` names."""
    lines, has_line_feeds = _read_head(path, data)
    candidates = _candidate_lines(lines, data)
    if not candidates:
        return None

    wanted_names = set(map(normalized_name, wanted))

    def wanted_count(line: _SplitLine) -> int:
        return len(wanted_names & set(map(normalized_name, line.fields)))

    # A tie goes to the shape that most lines have, and in the end to the earliest line.
    shapes = defaultdict(list)
    for line in (line for line in candidates if len(line.fields) > 1):
        shapes[line.separator, len(line.fields)].append(line.filled_count)

    def merit(line: _SplitLine) -> tuple[int, ...]:
        width, alike = len(line.fields), shapes[line.separator, len(line.fields)]
        # A spreadsheet pads a title with empty fields to the table's width.
        is_title = 2 * line.filled_count <= statistics.median(alike or [0])
        return wanted_count(line), len(alike), line.has_rare_separator, width, not is_title, -line.index

    best = max(candidates, key=merit)
    looks_like_header = data.header is not False and wanted_count(best) > 0
    declared_names = [data.columns] if data.columns else _KNOWN_COLUMNS.get(data.format or "", [])
    replaces_header = bool(data.header and data.columns)
    if declared_names and (replaces_header or not looks_like_header):
        best, names = _first_line_that_fits(candidates, declared_names, path)
        has_header = bool(data.header)
    else:
        names = tuple(" ".join(field.split()) or f"_c{index}" for index, field in enumerate(best.fields))
        has_header = True

    # Only a header may have a title above it. With no header, a first line that does not fit is a row to reject.
    lines_above = best.end if has_header else candidates[0].index
    rows = Dialect(best.separator, data.quote).rows("".join(lines[lines_above:]))
    checked = tuple(index for index, name in enumerate(names) if matches(name, used))
    texts = [row[index] for row in rows if len(row) == len(names) for index in checked]
    if not all(any(matches(name, [pattern]) for name in names) for pattern in wanted if not pattern.isascii()):
        texts += names
    if any(map(_UNDECODED.search, texts)):
        raise not_in_encoding(path, data)
    decimal = DecimalEvidence(data.decimal)
    if not data.decimal:
        decimal = evidence_in(_numeric_columns(rows, names, numbers), best.separator, beside=max(rows[:5], key=len))
    return FileLayout(
        separator=best.separator,
        names=tuple(distinct_names([_UNDECODED.sub("\ufffd", name) for name in names], used, source=path)),
        lines_above=lines_above,
        decimal=decimal,
        has_line_feeds=has_line_feeds,
        checked=checked,
    )


def _read_head(path: str, data: ReadOptions) -> tuple[list[str], bool]:
    """Return the file's first lines, and whether they end in line feeds."""
    with storage.open_file(path, compression="infer") as raw_file:
        start = raw_file.read(4)
    for signature, description in _BINARY_FORMATS.items():
        if start.startswith(signature):
            raise RecSparkError(f"{path} is {description}")
    try:
        with open_text(path, data) as file:
            lines = file.readlines(_HEAD_CHARACTERS)
            has_line_feeds = file.newlines != "\r"
    except UnicodeError:
        raise not_in_encoding(path, data) from None
    except EOFError:
        raise RecSparkError(f"{path} is cut short. Copy or compress it again.") from None
    if any("\0" in line for line in lines[:1]):
        raise not_in_encoding(path, data)
    return lines, has_line_feeds


def _candidate_lines(lines: list[str], data: ReadOptions) -> list[_SplitLine]:
    """Split each line that could be the header or the first row, once for each possible delimiter."""
    separators = (data.separator,) if data.separator else SEPARATORS
    candidates = []
    for separator in separators:
        index = 0
        for fields in Dialect(separator, data.quote).rows("".join(lines[: 3 * _MOST_TITLE_LINES]))[:_MOST_TITLE_LINES]:
            text = "".join(fields)
            end = index + 1 + text.count("\n")
            if text.strip(" \t\n,;"):
                candidates.append(_SplitLine(index, end, separator, fields))
            index = end
    return sorted(candidates, key=lambda line: line.index)


def _first_line_that_fits(
    candidates: list[_SplitLine], declared_names: list[tuple[str, ...]], path: str
) -> tuple[_SplitLine, tuple[str, ...]]:
    """Return the first line that has as many fields as one of the declared lists of names, and that list.

    The delimiter is the one with which most lines fit.
    """
    fitting = [(line, names) for line in candidates for names in declared_names if len(names) == len(line.fields)]
    separators = Counter(line.separator for line, _ in fitting)
    if fitting:
        return max(
            fitting, key=lambda pair: (separators[pair[0].separator], pair[0].has_rare_separator, -pair[0].index)
        )
    expected_names = declared_names[0]
    field_count = max(len(line.fields) for line in candidates if line.index == candidates[0].index)
    raise RecSparkError(
        f"{path} should have the {len(expected_names)} columns {listing(expected_names, most=6)}, but its first line "
        f"has {field_count}. Check data.format, data.separator and data.columns."
    )


def _numeric_columns(rows: list[list[str]], names: tuple[str, ...], numbers: Collection[str]) -> list[list[str]]:
    """Return the fields of each column that `numbers` names or matches."""
    indices = [index for index, name in enumerate(names) if matches(name, numbers)]
    return [[row[index] for row in rows if len(row) == len(names)] for index in indices]
