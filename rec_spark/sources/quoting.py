"""Which quote marks in delimited text enclose a field.

A quoted field starts with the mark, doubles any mark inside, and ends with one. Any other mark is text, as in
`12" single`. A field that only starts with a mark is a stray, which never takes in what follows it.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

WHITE_SPACE = "".join(map(chr, range(ord(" ") + 1)))


class Skeleton(NamedTuple):
    """Text in which a placeholder stands for each quoted field, so that every delimiter and line break counts."""

    text: str
    placeholder: str
    quoted: list[str]
    """What stands between each quoted field's marks. Its own marks are still doubled."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str

    def skeleton(self, text: str) -> Skeleton:
        """Take the quoted fields out of text that starts at a row."""
        if not self.quote or self.quote not in text:
            return Skeleton(text, "", [])
        placeholder = "\ufdd0"
        while placeholder in text:
            placeholder += "\ufdd1"
        pieces = self.quoted_field.split("\n" + text)
        quoted = pieces[2::3]
        pieces[2::3] = [placeholder] * len(quoted)
        return Skeleton("".join(pieces)[1:], placeholder, quoted)

    def rows(self, text: str) -> list[list[str]]:
        """Split a little text into rows of fields."""
        skeleton = self.skeleton(text.removesuffix("\n"))
        quoted = (each.replace(self.quote * 2, self.quote) for each in skeleton.quoted)
        return [
            [
                next(quoted) if field and field == skeleton.placeholder else field.strip()
                for field in line.split(self.separator)
            ]
            for line in skeleton.text.split("\n")
        ]

    def row_end_from(self, text: str, position: int) -> int | None:
        """Return the end of the first row that ends at or after a position. The text may start anywhere."""
        end = text.find("\n", position)
        if self.quote and self.quote in text:
            for field in self.quoted_field.finditer("\n" + text):
                if end < field.start(2) - 1:
                    break
                if end < field.end(2):
                    end = text.find("\n", field.end(2))
        return None if end < 0 else end + 1

    def whole_rows_in(self, text: str) -> int:
        """Return the length of the rows of a text that what follows it cannot change."""
        end = text.rfind("\n") + 1
        if not self.quote or self.quote not in text:
            return end
        whole = "\n" + text[:end]
        fields = list(self._field_so_far.finditer(whole))
        if not fields or fields[-1][2]:
            return end
        end, spans = whole.rfind("\n", 0, fields[-1].end(1)), [field.span() for field in fields[:-1]]
        for start, stop in reversed(spans):
            if start < end < stop:
                end = whole.rfind("\n", 0, start + 1)
            elif stop <= end:
                break
        return end

    @cached_property
    def quoted_field(self) -> re.Pattern[str]:
        """Its groups are the delimiter or the line break before the field, and the field's content."""
        mark, separator = re.escape(self.quote), re.escape(self.separator)
        return re.compile(rf"{self._opening}({self._content}){mark}{self._padding}(?={separator}|\n|\Z)")

    @cached_property
    def _field_so_far(self) -> re.Pattern[str]:
        """Matches a quoted field, or one that is still open at the text's end. Only that lacks the second group."""
        closing = rf"({re.escape(self.quote)}){self._padding}(?={re.escape(self.separator)}|\n)"
        return re.compile(rf"{self._opening}{self._content}(?:{closing}|\Z)")

    @property
    def _opening(self) -> str:
        return rf"({re.escape(self.separator)}|\n){self._padding}{re.escape(self.quote)}"

    @property
    def _content(self) -> str:
        # Each character can match in only one way, so matching takes linear time.
        mark = re.escape(self.quote)
        return f"[^{mark}]*(?:{mark}{mark}[^{mark}]*)*"

    @property
    def _padding(self) -> str:
        return "[" + "".join(each for each in " \t\r" if each not in self.separator) + "]*"
