"""A table in any delimiter, quoting and form of numbers reads back equal or is refused, with advice that works."""

import csv
import gzip
import io
import random
import re
from datetime import datetime, timezone

import pandas as pd
import pytest

from rec_spark import RecSparkError
from rec_spark.config.data import ReadOptions
from rec_spark.config.load import parse_overrides
from rec_spark.lake import tasks
from rec_spark.sources import text_blocks
from rec_spark.sources.sniffing import sniff
from tests.sources.reading import read_table

KINDS = {"id": "id", "text": "text", "amount": "number"}
WORDS = ["so", "fine", "café", "3", "x1", "it's"]
MARKS = ['12"', '"', '"a', "a,b", "b;", "c|d", "e\tf", "g\nh", '"ok"']
CURRENCIES = ["{}", "{}", "${}", "{} €", "£{}", "CHF {}", "{}\u00a0zł"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, kinds=KINDS, name="a.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, kinds, **options)

    return write_and_read


def drawn_amounts(draw, count):
    """Return numbers, and how one program writes them."""
    decimal, group = draw.choice([".", ".,", ". ", ".'", ",", ",.", ", ", ",\u202f"]).ljust(2, "_")
    currency, negative = draw.choice(CURRENCIES), draw.choice(["-{}", "({})", "\u2212{}"])
    places, top = draw.choice([0, 0, 1, 2, 4]), draw.choice([900, 3000, 10**7])
    values = [round(draw.uniform(-top / 9, top), places) for _ in range(count)]
    marks = str.maketrans({".": decimal, ",": group.strip("_")})
    texts = [currency.format(f"{abs(value):,.{places}f}".translate(marks)) for value in values]
    return values, [negative.format(text) if value < 0 else text for value, text in zip(values, texts, strict=True)]


def drawn_file(draw):
    """Return rows, their text, and the keys that a file with no header needs."""
    count, separator = draw.randint(20, 60), draw.choice(",\t;|")
    values, amounts = drawn_amounts(draw, count)
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, None])
    # A program that never quotes leaves stray marks, and cannot write a delimiter or a line break in a field.
    marks = MARKS if quoting is not None else [each for each in MARKS if not {separator, "\n"} & set(each)]
    share = draw.choice([0, 0.05, 0.3])
    texts = [
        " ".join(draw.choice(marks if draw.random() < share else WORDS) for _ in range(draw.randint(2, 4)))
        for _ in range(count)
    ]
    # Marks around a whole field enclose it, whoever wrote them.
    texts = [f"{text} so" if text[0] == text[-1] == '"' else text for text in texts]
    ids, names, has_header = [f"{row:03}" for row in range(count)], draw.sample(list(KINDS), 3), draw.random() < 0.7
    columns = {"id": ids, "text": texts, "amount": amounts}
    lines = [names] * has_header + list(zip(*map(columns.get, names), strict=True))
    file, line_end = io.StringIO(), draw.choice(["\n", "\r\n"])
    if quoting is None and not any(separator in each for each in amounts):
        file.writelines(separator.join(line) + line_end for line in lines)
    else:
        csv.writer(file, delimiter=separator, quoting=quoting or 0, lineterminator=line_end).writerows(lines)
    return list(zip(ids, texts, values, strict=True)), file.getvalue(), {} if has_header else {"columns": names}


def test_a_drawn_table_reads_back_equal_or_is_refused_by_a_key(read, monkeypatch):
    refusals = []
    for seed in range(400):
        draw = random.Random(seed)
        rows, content, options = drawn_file(draw)
        monkeypatch.setattr(tasks, "BYTES_PER_TASK", draw.choice([700, 2**20]))
        monkeypatch.setattr(text_blocks, "BYTES_PER_BLOCK", draw.choice([300, 2**20]))
        try:
            assert read(content, **options) == rows, f"seed {seed}"
        except RecSparkError as error:
            refusals.append(str(error))

    assert [message for message in refusals if not re.search(r"data\.(quote|decimal)", message)] == []
    assert len(refusals) < 60


def with_strays(separator, first, last, *, between="so so", others=()):
    """Return 40 lines, of which the sixth and the thirtieth have the given fields."""
    rows = [(str(row), "a b", between) for row in range(40)]
    rows[5], rows[29] = ("5", *first), ("29", *last)
    return rows, "".join(separator.join(row) + "\n" for row in [("id", "one", "two"), *rows, *others])


PAIRS = {"id": "id", "one": "text", "two": "text"}
STRAYS = {
    "both open": (("a", '" b'), ("c", '" d')),
    "they meet in one column": (("a", '"b'), ("c", 'd 5"')),
    "they meet across columns": (('"a', "b"), ("c", 'd"')),
    "they meet within a line": (('" a', 'b "'), ("c", "d")),
}


@pytest.mark.parametrize("separator", ["\t", "|", "::"])
@pytest.mark.parametrize("strays", STRAYS)
def test_stray_quotes_are_text_between_delimiters_that_seldom_need_quotes(read, separator, strays):
    rows, content = with_strays(separator, *STRAYS[strays])

    assert read(content, PAIRS) == rows


@pytest.mark.parametrize(
    "content",
    [
        with_strays(", ", *STRAYS["they meet in one column"])[1],
        with_strays(";", *STRAYS["they meet across columns"])[1],
        with_strays(",", *STRAYS["they meet in one column"], others=[("40", '"a, b"', "c")])[1],
        with_strays("\t", *STRAYS["they meet in one column"], others=[("40", '"a\nb"', "c")])[1],
        with_strays(",", *STRAYS["they meet in one column"])[1].replace("\n9,", "\n\nshort\n9,"),
    ],
    ids=["spaces after commas", "across columns", "beside true quotes", "beside true quotes and tabs", "odd lines"],
)
def test_stray_quotes_that_may_enclose_a_field_never_swallow_rows(read, content):
    with pytest.raises(RecSparkError, match="takes in whole rows"):
        read(content, PAIRS)


def test_verse_with_a_comma_in_each_line_is_one_field(read):
    verse = "\n".join(["the night was long,"] * 8) + "\nand cold"

    assert read(f'text,id\n"{verse}",1\n"a, b",2\n', {"text": "text", "id": "id"}) == [(verse, "1"), ("a, b", "2")]


@pytest.mark.parametrize(
    ("content", "options", "first_row"),
    [
        ("a\t1,2,3\t7\nb\t4\t8\nc\t5\t9\n", {"columns": list(KINDS)}, ("a", "1,2,3", 7)),
        ("a\t1,2,3\t7\n", {"columns": list(KINDS)}, ("a", "1,2,3", 7)),
        ("a;b, c;1,5\nd;e, f;2,5\n", {"columns": list(KINDS)}, ("a", "b, c", 1.5)),
        ("a,b;c;d,1\ne,f,2\n", {"columns": list(KINDS)}, ("a", "b;c;d", 1)),
        ('id,"a\nnote",text,amount\na,,b,1\n', {}, ("a", "b", 1)),
        ("sep=;\nid;text;amount\na;b,c,d;1\n", {}, ("a", "b,c,d", 1)),
    ],
)
def test_the_delimiter_is_the_one_that_gives_every_line_its_fields(read, content, options, first_row):
    assert read(content, **options)[0] == first_row


@pytest.mark.parametrize(
    ("above", "names"), [("Sales,,\n,,\na,b,c", "abc"), (",,c", ["_c0", "_c1", "c"]), ("a,,c", ["a", "_c1", "c"])]
)
def test_with_no_name_to_look_for_a_padded_title_is_no_header(tmp_path, above, names):
    (tmp_path / "a.csv").write_text(above + "\n1,2,3" * 5)

    assert sniff(str(tmp_path / "a.csv"), ReadOptions(), wanted=(), numbers=(), used=()).names == tuple(names)


@pytest.mark.parametrize(
    ("separator", "day", "amounts", "expected"),
    [
        (";", "2.1.2024", ["976", "1.156"], [976, 1156]),
        (";", "02.01.24", ["12", "4.500"], [12, 4500]),
        ("\t", "x", [f"{n:_}".replace("_", ".") for n in range(951, 1200, 11)], range(951, 1200, 11)),
        (",", "x", [f'"{n:,}"' for n in range(951, 1200, 11)], range(951, 1200, 11)),
        (",", "x", ['"$1,156"', "$80"], [1156, 80]),
        (",", "x", ["2", "1.125"], [2, 1.125]),
        (";", "02.01.2024", ["976", "1.156", "2.5"], [976, 1.156, 2.5]),
        (";", "02.01.2024", ["1.156", "1.157"], None),
        (";", "2024-01-02", ["976", "1.156"], None),
        (",", "x", ["976", "1.156"], None),
        (",", "x", ["-999", *(f"12.{n}0" for n in range(10, 40))], None),
    ],
)
def test_three_digits_after_a_mark_are_read_only_where_the_file_shows_which_mark_it_is(
    read, separator, day, amounts, expected
):
    content = "".join(f"{text}{separator}{amount}\n" for text, amount in [("day", "n"), *((day, n) for n in amounts)])

    if expected is None:
        with pytest.raises(RecSparkError, match=r"a\.txt has numbers such as .* Set data\.decimal"):
            read(content, {"n": "number"})
    else:
        assert read(content, {"n": "number"}) == [(value,) for value in expected]


def test_amounts_in_several_currencies_are_refused(read):
    with pytest.raises(RecSparkError, match=r"n '¥500' is not in \$, as others are; convert"):
        read("n\n$5\n7\n¥500\n", {"n": "number"})


@pytest.mark.parametrize(
    ("frequency", "pattern"),
    [
        *(("Q", each) for each in [None, "%Y-Q%q", "%Y/Q%q", "Q%q %Y", "Q%q'%y", "%qQ%Y"]),
        *(("M", each) for each in [None, "%b %Y", "%B, %Y", "%YM%m", "%m/%Y", "%m-%Y", "%Y-%b", "%Y%m"]),
        *(("W", each) for each in [None, "%G-W%V", "%GW%V", "W%V %G", "Week %V, %G"]),
        *(("D", each) for each in ["%d-%b-%y", "%A, %B %d, %Y", "%a, %d %b %Y"]),
        ("Y", None),
    ],
)
def test_a_periods_label_is_its_first_day(read, frequency, pattern):
    periods = pd.period_range("2019-11-15", periods=70, freq=frequency)[: 20 if frequency == "Y" else None]
    labels = periods.strftime(pattern) if pattern else periods.astype(str)

    rows = read("n;at\n" + "".join(f"1;{label}\n" for label in labels), {"at": "time"})

    assert [at for (at,) in rows] == list(periods.start_time.tz_localize("UTC"))


PLAIN, ROW = "id,text,amount\n", ("1", "é", 1500)
MAY = datetime(2024, 5, 6, 17, 30, tzinfo=timezone.utc)
ADVICE = {
    "no header": ("1,é,1500\n", "name its columns in data.columns", "columns=[id, text, amount]", ROW),
    "another delimiter": ("id^text^amount\n1^é^1500\n", "set data.separator", "separator=^", ROW),
    "cp1252": (f"{PLAIN}1,é,1500\n".encode("cp1252"), "data.encoding, such as to cp1252", "encoding=cp1252", ROW),
    "utf-16": (f"{PLAIN}1,é,1500\n".encode("utf-16"), "data.encoding, .* or utf-16", "encoding=utf-16", ROW),
    "a comma": (f'{PLAIN}1,é,"1,500"\n', r"data.decimal to the decimal mark, .*'\.'", "decimal=.", ROW),
    "a point": ("id;text;amount\n1;é;1.500\n", "data.decimal to the decimal mark, ','", "decimal=,", ROW),
    "an open quote": (f'{PLAIN}1,"a,2\n', "set data.quote to ''", "quote=", ("1", '"a', 2)),
    "quotes around rows": (f'{PLAIN}1,"a,2\n3,b",4\n', "set data.quote to ''", "quote=''", ("1", '"a', 2)),
    "a field like rows": (f'{PLAIN}1,"a,2\n3,b",4\n', "set data.quote to '\"'", 'quote="', ("1", "a,2\n3,b", 4)),
}


@pytest.mark.parametrize("case", ADVICE)
def test_the_key_that_a_refusal_names_mends_the_file(read, case):
    content, advice, assignment, first_row = ADVICE[case]

    with pytest.raises(RecSparkError, match=advice):
        read(content)
    assert read(content, **parse_overrides([assignment]))[0] == first_row


@pytest.mark.parametrize(
    "text",
    ["06/05/2024 17:30", "6-5-24 5:30:00 PM", "06/05/2024 19:30:00.000+02:00", "6/5/2024 17:30 UTC", "06052024"],
)
def test_the_pattern_that_a_refusal_suggests_reads_the_time(read, text):
    with pytest.raises(RecSparkError, match="time_format") as refusal:
        read(f"n,at\n1,{text}\n", {"at": "time"})
    patterns = re.search(r"time_format to '?(.+?)'? or (?:to )?'?(.+?)['.]$", str(refusal.value)).groups()

    times = [read(f"n,at\n1,{text}\n", {"at": "time"}, time_format=pattern)[0][0] for pattern in patterns]

    at = MAY if ":" in text else MAY.replace(hour=0, minute=0)
    assert times == [at, at.replace(month=6, day=5)]


@pytest.mark.parametrize(("text", "pattern"), [("2024-19", "yyyy-ww"), ("19/2024", "%V/%G"), ("6 5 24", "d M yy")])
def test_a_time_in_no_known_form_has_a_pattern(read, text, pattern):
    with pytest.raises(RecSparkError, match=r"set data\.time_format"):
        read(f"n,at\n1,{text}\n", {"at": "time"})
    assert read(f"n,at\n1,{text}\n", {"at": "time"}, time_format=pattern) == [(MAY.replace(hour=0, minute=0),)]


def test_a_compressed_file_is_read_under_the_name_that_its_refusal_asks_for(read):
    content = gzip.compress(f"{PLAIN}1,é,1500\n".encode())

    with pytest.raises(RecSparkError, match=r"its name must end in \.gz"):
        read(content)
    assert read(content, name="a.txt.gz") == [ROW]
