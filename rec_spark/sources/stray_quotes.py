"""Find where two stray quote marks have met, and so seem to enclose one field, though whole rows lie between them."""

import re
from itertools import islice
from typing import NamedTuple

from rec_spark.sources.quoting import Dialect, Skeleton

SEPARATORS_THAT_NEED_QUOTES = (",", ";")
"""With these, quotes are so usual that a stray one may be what is left of a quoted field."""
_CODE = re.compile(r'\s*[^\s"]{0,40}\d[^\s"]{0,40}\s*')
_MOST = 0.8


class _Suspect(NamedTuple):
    text: str
    """The line, with the marks as text."""
    other_fields: list[str]
    is_certain: bool
    is_prose: bool


def without_strays(skeleton: Skeleton, dialect: Dialect, column_count: int) -> tuple[Skeleton, list[int]]:
    """Make such marks text where that is the only sensible reading. Also return the lines that have two readings."""
    separator, inside = dialect.separator, "".join(skeleton.quoted)
    needs_quotes = separator in SEPARATORS_THAT_NEED_QUOTES
    if column_count == 1 or separator not in inside or (needs_quotes and "\n" not in inside):
        return skeleton, []
    lines, remaining = skeleton.text.split("\n"), iter(skeleton.quoted)
    fields = [list(islice(remaining, line.count(skeleton.placeholder))) for line in lines]
    suspects = {
        index: suspect
        for index, line in enumerate(lines)
        if fields[index] and (suspect := _suspect(line, fields[index], skeleton.placeholder, dialect, column_count))
    }
    if not suspects:
        return skeleton, []
    # A program that quotes other fields where they need it would have doubled a stray mark.
    others = "".join(each for index, own in enumerate(fields) if index not in suspects for each in own)
    is_quoting = any(each in others for each in (separator, "\n", dialect.quote))
    doubtful, added_lines = [], 0
    for index, suspect in suspects.items():
        if suspect.is_certain and not (needs_quotes or is_quoting):
            lines[index], fields[index] = suspect.text, suspect.other_fields
            added_lines += suspect.text.count("\n")
        elif suspect.is_certain or not (is_quoting or suspect.is_prose):
            doubtful.append(index + added_lines)
    return Skeleton("\n".join(lines), skeleton.placeholder, [each for own in fields for each in own]), doubtful


def _suspect(line: str, fields: list[str], placeholder: str, dialect: Dialect, column_count: int) -> _Suspect | None:
    """Read a line's marks as text, and return that reading if it gives whole rows."""
    separator, quote = dialect.separator, dialect.quote
    needs_quotes, is_whole = separator in SEPARATORS_THAT_NEED_QUOTES, line.count(separator) == column_count - 1
    opened = [each for each in fields if separator in each and ("\n" in each or not (is_whole or needs_quotes))]
    if not opened:
        return None
    written = [quote + each + quote if each in opened else placeholder for each in fields]
    text = "".join(map(str.__add__, line.split(placeholder), [*written, ""]))
    lines = [each for each in text.split("\n") if each.strip()]
    rows = [each.split(separator) for each in lines if each.count(separator) == column_count - 1]
    if len(rows) <= _MOST * len(lines):
        return None
    # The lines of a text do not line up in columns of numbers or ids, and few in a row have as many commas.
    code_columns = sum(
        sum(bool(_CODE.fullmatch(cell)) for cell in cells) > _MOST * len(rows) for cells in zip(*rows, strict=True)
    )
    is_certain = not is_whole or (len(rows) - 1) * code_columns > 1 or len(rows) >= (30 if needs_quotes else 4)
    is_spaced = all(each.count(separator) == each.count(f"{separator} ") for each in opened)
    other_fields = [each for each in fields if each not in opened]
    return _Suspect(text, other_fields, is_certain, is_prose=needs_quotes and is_spaced and not code_columns)
