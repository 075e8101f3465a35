"""Delimited text reads back as it was written, however it is cut into ranges and blocks, or else is refused."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rec_spark.lake import tasks
from rec_spark.sources import text_blocks
from rec_spark.sources.fields import FieldSplitter
from rec_spark.sources.parsing import UNCLOSED_QUOTE
from rec_spark.sources.quoting import Dialect
from rec_spark.sources.text_blocks import TextFile

FIELDS = st.lists(st.sampled_from(["a", "7", "é", " b", ",", "\t", ";", "|", '"', "\n", "\r\n", "'"]), max_size=5).map(
    lambda parts: f"{''.join(parts)}z".lstrip()
)


def read(path, separator, column_count, *, trusts_quotes=False):
    """Return each row's fields, or its fault."""
    dialect = Dialect(separator, '"')
    file = TextFile(str(path), path.stat().st_size, "utf-8", dialect, skipped_lines=0)
    splitter = FieldSplitter(dialect, column_count, tuple(range(column_count)), "utf-8", trusts_quotes)
    rows = []
    for block in (block for start, stop in file.ranges() for block in file.blocks(start, stop)):
        columns, faults = splitter.split(block)
        fields = zip(*(each.to_pylist() for each in columns), strict=True)
        rows += [fault or list(row) for row, fault in zip(fields, faults.to_pylist(), strict=True)]
    return rows


@settings(max_examples=300)
@given(
    rows=st.lists(st.lists(FIELDS, min_size=3, max_size=3), min_size=1, max_size=8),
    separator=st.sampled_from(",\t;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    range_size=st.integers(5, 200),
    block_size=st.integers(1, 60),
)
def test_what_pythons_csv_module_writes_reads_back_equal_in_any_ranges(
    tmp_path_factory, rows, separator, quoting, line_end, range_size, block_size
):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_end).writerows(rows)
    path.write_bytes(text.getvalue().encode())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "BYTES_PER_TASK", range_size)
        patch.setattr(text_blocks, "BYTES_PER_BLOCK", block_size)
        assert read(path, separator, 3, trusts_quotes=True) == rows


def test_a_cut_inside_a_field_that_is_longer_than_the_look_around_is_a_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "BYTES_PER_TASK", 64)
    monkeypatch.setattr(text_blocks, "_LOOK_AROUND", 16)
    (tmp_path / "a.csv").write_text('1,"' + "some text\n" * 20 + '"\n')

    assert read(tmp_path / "a.csv", ",", 2)[0].startswith(UNCLOSED_QUOTE)


def test_between_tabs_a_quote_that_opens_no_field_is_text(tmp_path):
    (tmp_path / "a.tsv").write_text('1\t" he said\n2\tno\n3\t"Weird Al" Y\n4\t" she said\n')

    assert [text for _, text in read(tmp_path / "a.tsv", "\t", 2)] == ['" he said', "no", '"Weird Al" Y', '" she said']


@pytest.mark.parametrize("separator", ",;")
def test_two_stray_quotes_that_enclose_whole_rows_are_refused_unless_the_quote_is_declared(tmp_path, separator):
    (tmp_path / "a.txt").write_text('1,"five,a\n2,six,b\n3,seven",c\n'.replace(",", separator))

    (fault,) = read(tmp_path / "a.txt", separator, 3)
    (row,) = read(tmp_path / "a.txt", separator, 3, trusts_quotes=True)

    assert fault.startswith(UNCLOSED_QUOTE)
    assert row[1].count("\n") == 2


def test_prose_with_a_line_break_and_a_comma_is_one_field(tmp_path):
    (tmp_path / "a.csv").write_text('1,"Fine.\nNot great, though."\n')

    assert read(tmp_path / "a.csv", ",", 2) == [["1", "Fine.\nNot great, though."]]
