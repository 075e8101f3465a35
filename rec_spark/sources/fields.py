"""Split a block of delimited text into columns of strings. No type is inferred, so `007` stays `007`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.keys import offsets_of
from rec_spark.features.time_parsing import as_mask
from rec_spark.sources.parsing import FIELD_TOO_LONG, MAX_FIELD, UNCLOSED_QUOTE, not_text_in, wrong_field_count
from rec_spark.sources.quoting import WHITE_SPACE, Dialect, Skeleton
from rec_spark.sources.text_blocks import UNDECODED

# With these, quotes are so usual that a stray one may be what is left of a quoted field.
_SEPARATORS_THAT_NEED_QUOTES = (",", ";")


@dataclass(frozen=True)
class FieldSplitter:
    dialect: Dialect
    column_count: int
    checked: tuple[int, ...]
    """The positions of the columns that are used. Only a fault in one of these rejects a row."""
    encoding: str
    trusts_quotes: bool = False
    """Whether a quoted field may hold lines that look like rows."""

    def split(self, text: str) -> tuple[list[pa.Array], pa.Array]:
        """Return the columns, in which an empty field is null, and each row's fault. An empty row is left out."""
        skeleton = self.dialect.skeleton(text.removesuffix("\n"))
        lines = pc.split_pattern(pa.array([skeleton.text]), "\n").flatten()
        lists = pc.split_pattern(lines, self.dialect.separator)
        counts, values = np.diff(lists.offsets.to_numpy()), lists.flatten()
        starts = np.cumsum(counts) - counts
        if np.frombuffer(values.buffers()[2], np.uint8)[: offsets_of(values)[-1]].min(initial=255) <= ord(" "):
            values = pc.ascii_trim(values, WHITE_SPACE)
        is_misquoted = np.zeros(len(lines), bool)
        if self.dialect.quote and self.dialect.quote in text:
            values, misquoted = self._unquoted(values, skeleton, starts, counts)
            is_misquoted[np.searchsorted(starts, misquoted, side="right") - 1] = True

        # These have the shape [columns, lines]. A line with too few fields points past its end.
        places = np.arange(self.column_count)[:, None]
        sizes = np.diff(offsets_of(values)).take(places + starts, mode="clip")
        is_empty = (sizes == 0) | (places >= counts)
        columns = [
            pc.take(values, pa.array(starts + place, mask=is_null if is_null.any() else None), boundscheck=False)
            for place, is_null in enumerate(is_empty)
        ]
        faults = self._faults_of_fields(columns, sizes, has_undecoded=UNDECODED in text)
        if UNDECODED in text:
            columns = [pc.replace_substring(each, UNDECODED, "\ufffd") for each in columns]
        if (is_malformed := is_misquoted | (counts != self.column_count)).any():
            reasons = self._faults_of_lines(lines, skeleton, is_malformed, is_misquoted)
            faults = pc.replace_with_mask(faults, pa.array(is_malformed), reasons)
        is_row = ~is_empty.all(axis=0)
        if len(long_lines := np.flatnonzero(~is_row & (counts > self.column_count))):
            is_row[long_lines] = np.add.reduceat(np.diff(offsets_of(values)), starts)[long_lines] > 0
        if is_row.all():
            return columns, faults
        return [pc.filter(each, is_row) for each in columns], pc.filter(faults, is_row)

    def _unquoted(
        self, values: pa.Array, skeleton: Skeleton, starts: np.ndarray, counts: np.ndarray
    ) -> tuple[pa.Array, np.ndarray]:
        """Put the quoted fields back. Also return the positions of the fields whose quote cannot be trusted."""
        quote = self.dialect.quote
        is_stray = as_mask(pc.starts_with(values, quote))
        if is_stray.any():
            is_stray &= pc.count_substring(values, quote).to_numpy() % 2 == 1
            if self.dialect.separator not in _SEPARATORS_THAT_NEED_QUOTES:
                is_stray &= np.repeat(counts != self.column_count, counts)
        if not skeleton.quoted:
            return values, np.flatnonzero(is_stray)
        is_quoted, quoted = pc.equal(values, skeleton.placeholder), pa.array(skeleton.quoted, pa.string())
        positions = np.flatnonzero(as_mask(is_quoted))
        places = positions - starts[np.searchsorted(starts, positions, side="right") - 1]
        values = pc.replace_with_mask(values, is_quoted, pc.replace_substring(quoted, quote * 2, quote))
        return values, np.append(np.flatnonzero(is_stray), positions[self._holding_rows(quoted, places)])

    def _holding_rows(self, quoted: pa.Array, places: np.ndarray) -> list[int]:
        """Return the fields in which two stray quotes may have met: without them, each line would be a whole row."""
        separator, gaps = self.dialect.separator, self.column_count - 1
        breaks, separators = (pc.count_substring(quoted, each).to_numpy() for each in ("\n", separator))
        if self.trusts_quotes or not gaps:
            return []
        suspects = []
        for index in np.flatnonzero((breaks > 0) & (separators == gaps * breaks)).tolist():
            text, place = quoted[index].as_py(), int(places[index])
            expected = [gaps - place, *[gaps] * (breaks[index] - 1), place]
            is_prose = separator in _SEPARATORS_THAT_NEED_QUOTES and text.count(f"{separator} ") == separators[index]
            if [line.count(separator) for line in text.split("\n")] == expected and not is_prose:
                suspects.append(index)
        # A program that quotes other fields where they need it would have doubled a stray mark.
        needs_quotes = (breaks > 0) | (separators > 0) | as_mask(pc.match_substring(quoted, self.dialect.quote))
        return suspects if needs_quotes.sum() == len(suspects) else []

    def _faults_of_fields(self, columns: list[pa.Array], sizes: np.ndarray, *, has_undecoded: bool) -> pa.Array:
        faults = pa.nulls(sizes.shape[1], pa.string())
        for place in self.checked:
            if has_undecoded:
                is_undecoded = as_mask(pc.match_substring(columns[place], UNDECODED))
                faults = pc.if_else(is_undecoded, not_text_in(self.encoding), faults)
            if sizes[place].max(initial=0) > MAX_FIELD:
                faults = pc.if_else(
                    as_mask(pc.greater(pc.utf8_length(columns[place]), MAX_FIELD)), FIELD_TOO_LONG, faults
                )
        return faults

    def _faults_of_lines(
        self, lines: pa.Array, skeleton: Skeleton, is_malformed: np.ndarray, is_misquoted: np.ndarray
    ) -> pa.Array:
        """Return the fault of each malformed line, which ends in the line as it is written."""
        quote, reasons = self.dialect.quote, []
        quoted_counts = (
            pc.count_substring(lines, skeleton.placeholder).to_numpy() if skeleton.quoted else 0 * is_malformed
        )
        ends = np.cumsum(quoted_counts)
        for row in np.flatnonzero(is_malformed).tolist():
            line = lines[row].as_py().strip("\r")
            for content in skeleton.quoted[ends[row] - quoted_counts[row] : ends[row]]:
                line = line.replace(skeleton.placeholder, quote + content + quote, 1)
            line = line.replace(UNDECODED, "\ufffd")
            first_line = line.partition("\n")[0]
            reasons.append(
                f"{UNCLOSED_QUOTE}: {first_line}" if is_misquoted[row] else wrong_field_count(self.column_count) + line
            )
        return pa.array(reasons, pa.string())
