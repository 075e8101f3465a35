"""Split a block of delimited text into columns of strings. No type is inferred, so `007` stays `007`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.keys import offsets_of
from rec_spark.features.time_parsing import as_mask
from rec_spark.sources.parsing import FIELD_TOO_LONG, MAX_FIELD, UNCLOSED_QUOTE, not_text_in, wrong_field_count
from rec_spark.sources.quoting import WHITE_SPACE, Dialect, Skeleton
from rec_spark.sources.stray_quotes import SEPARATORS_THAT_NEED_QUOTES, without_strays
from rec_spark.sources.text_blocks import UNDECODED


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
        doubtful: list[int] = []
        if not self.trusts_quotes:
            skeleton, doubtful = without_strays(skeleton, self.dialect, self.column_count)
        lines = pc.split_pattern(pa.array([skeleton.text]), "\n").flatten()
        lists = pc.split_pattern(lines, self.dialect.separator)
        counts, values = np.diff(lists.offsets.to_numpy()), lists.flatten()
        starts = np.cumsum(counts) - counts
        if np.frombuffer(values.buffers()[2], np.uint8)[: offsets_of(values)[-1]].min(initial=255) <= ord(" "):
            values = pc.ascii_trim(values, WHITE_SPACE)
        is_misquoted = np.zeros(len(lines), bool)
        if self.dialect.quote and self.dialect.quote in text:
            values, misquoted = self._unquoted(values, skeleton, counts)
            is_misquoted[np.searchsorted(starts, misquoted, side="right") - 1] = True
            is_misquoted[doubtful] = True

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

    def _unquoted(self, values: pa.Array, skeleton: Skeleton, counts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Put the quoted fields back. Also return the positions of the fields whose quote cannot be trusted."""
        quote = self.dialect.quote
        is_stray = as_mask(pc.starts_with(values, quote))
        if is_stray.any():
            is_stray &= pc.count_substring(values, quote).to_numpy() % 2 == 1
            if self.dialect.separator not in SEPARATORS_THAT_NEED_QUOTES:
                is_stray &= np.repeat(counts != self.column_count, counts)
        if skeleton.quoted:
            quoted = pc.replace_substring(pa.array(skeleton.quoted, pa.string()), quote * 2, quote)
            values = pc.replace_with_mask(values, pc.equal(values, skeleton.placeholder), quoted)
        return values, np.flatnonzero(is_stray)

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
