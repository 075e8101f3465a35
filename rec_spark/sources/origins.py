"""Say in which of a source's files, and in which line, a row stands."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from urllib.parse import unquote

from rec_spark import storage
from rec_spark.sources.quoting import WHITE_SPACE

# The driver counts the lines, which further into a file would take minutes.
_MOST_BYTES_SEARCHED = 2**30


@dataclass(frozen=True)
class Origins:
    """The files that a frame was read from."""

    paths: Mapping[str, str]
    """Each file's path by what `POSITION` has for it: its number, or the path that Spark reads."""
    encoding: str
    is_one_file: bool
    """Whether the source's name is that of its only file."""

    def place(self, uri: str, block_start: int, text: str) -> str:
        """Describe where a row of this block is. It has a line number if its `text` is known."""
        path = self._path_of(uri)
        line_number = self._line_number(path, text) if text and block_start < _MOST_BYTES_SEARCHED else None
        position = f"line {line_number:,}" if line_number else f"past byte {block_start:,}" if block_start else ""
        if self.is_one_file:
            return position
        return f"{position} of {storage.without_secrets(path)}" if position else f"in {storage.without_secrets(path)}"

    def _path_of(self, uri: str) -> str:
        """Spark may spell a path's start in another way, such as `s3a://` or `dbfs:/`, so the ends are compared."""

        def shared_names(path: str) -> int:
            pairs = zip(reversed(path.split("/")), reversed(unquote(uri).split("/")), strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        return self.paths[max(self.paths, key=shared_names)]

    def _line_number(self, path: str, text: str) -> int | None:
        blank = WHITE_SPACE + "\ufeff"
        first_line = text.strip(blank).partition("\n")[0].strip(blank)
        with storage.open_text(path, encoding=self.encoding) as lines:
            lines.reconfigure(errors="replace")
            return next((number for number, line in enumerate(lines, 1) if line.strip(blank) == first_line), None)
