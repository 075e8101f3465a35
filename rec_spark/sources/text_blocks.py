"""Cut a text file into byte ranges for tasks, and a range into blocks of whole rows."""

import codecs
import gzip
import math
import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tasks
from rec_spark.sources.files import COMPRESSED
from rec_spark.sources.parsing import MAX_FIELD
from rec_spark.sources.quoting import Dialect

UNDECODED = "\U0010fffe"
"""Stands for bytes that are not in the file's encoding. Valid text may have U+FFFD, but not this."""
codecs.register_error("rec_spark", lambda error: (UNDECODED, error.end))

BYTES_PER_BLOCK = 4 * 2**20
# The quotes within this many bytes of a range's end decide whether a line break there is inside a field.
_LOOK_AROUND = 2**20


@dataclass(frozen=True)
class TextFile:
    path: str
    size: int
    encoding: str
    dialect: Dialect
    skipped_lines: int
    """The lines before the first row."""
    has_line_feeds: bool = True

    def ranges(self) -> list[tuple[int, int | None]]:
        """Return each range's start and stop. The last has no stop."""
        is_whole = (
            COMPRESSED.search(self.path) or self.encoding.startswith(("utf-16", "utf-32")) or not self.has_line_feeds
        )
        starts = [0] if is_whole else list(range(0, self.size, tasks.BYTES_PER_TASK))
        return list(zip(starts, [*starts[1:], None], strict=True))

    def blocks(self, start: int, stop: int | None) -> Iterator[str]:
        """Yield the rows of a range. It starts and ends at the first row's end after its offsets."""
        pending, to_skip = "", 0 if start else self.skipped_lines
        for text in self._texts(self._row_start(start), None if stop is None else self._row_start(stop)):
            pending += text if self.has_line_feeds else text.replace("\r", "\n")
            while to_skip and "\n" in pending:
                pending, to_skip = pending.partition("\n")[2], to_skip - 1
            end = self.dialect.whole_rows_in(pending)
            if not end and len(pending) > 2 * MAX_FIELD:
                # No field is that long, so the quote that seems to open one is a stray.
                end = pending.rfind("\n") + 1
            if end:
                yield pending[:end]
                pending = pending[end:]
        if pending and not to_skip:
            yield pending

    def _texts(self, start: int, stop: int | None) -> Iterator[str]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" and not start else self.encoding
        decoder = codecs.getincrementaldecoder(encoding)(errors="rec_spark")
        left = math.inf if stop is None else stop - start
        try:
            with storage.open_file(self.path, compression="infer") as file:
                if start:
                    file.seek(start)
                while left > 0 and (content := file.read(int(min(left, BYTES_PER_BLOCK)))):
                    left -= len(content)
                    yield decoder.decode(content)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise RecSparkError(f"{self.path} is cut short or damaged. Copy or compress it again.") from None
        yield decoder.decode(b"", final=True)

    def _row_start(self, offset: int) -> int:
        """Both tasks beside an offset work this out alike, so no byte is lost or read twice.

        If a quoted field is too long to be seen whole, the cut leaves its quote unclosed, and that is a fault.
        """
        # In Latin-1 each byte is one character.
        separator, quote = (each.encode(self.encoding).decode("latin-1") for each in astuple(self.dialect))
        while 0 < offset < self.size:
            first = max(offset - _LOOK_AROUND, 0)
            text = storage.read_range(self.path, first, offset + _LOOK_AROUND).decode("latin-1")
            if (end := Dialect(separator, quote[:1]).row_end_from(text, offset - first)) is not None:
                return first + end
            offset += _LOOK_AROUND
        return min(offset, self.size)
