"""Files as people save them give the clean file's rows, or a message that names the cause."""

import gzip
import json
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest
from pyspark.sql import functions as F

from rec_spark import RecSparkError
from rec_spark.datasets.opening import open_sources
from rec_spark.lake import tasks
from rec_spark.sources import sniffing, text_blocks
from tests.configs import context_of, ratings_config

pytestmark = pytest.mark.core
CLEAN = "userId,movieId,rating\n007,12345678901234567890,4.5\nZoë,2,1\n"
ROWS = [("007", "12345678901234567890", 4.5), ("Zoë", "2", 1.0)]


def open_source(folder, source, **data):
    return open_sources(context_of(ratings_config(folder, source, data=data)))["train"]


def rows_of(folder, source, **data):
    opened = open_source(folder, source, **data)
    assert opened.audit.example is None
    return sorted(map(tuple, opened.readable.select("userId", "movieId", "rating").collect()))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FORMS = {
    "clean": ("a.csv", CLEAN, {}),
    "tabs": ("a.txt", CLEAN.replace(",", "\t"), {}),
    "semicolons and decimal commas": ("a.csv", CLEAN.replace(",", ";").replace(".", ","), {}),
    "double colons": ("a.dat", CLEAN.replace(",", "::"), {}),
    "CRLF and a byte-order mark": ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "mixed line ends": ("a.csv", CLEAN.replace("4.5", '"4.5"').replace("\n", "\r\n\r\n", 2), {}),
    "carriage returns alone": ("a.csv", CLEAN.replace("\n", "\r"), {}),
    "another case, and spaces": ("a.csv", CLEAN.replace("userId,movieId", "USERID ,MovieID").replace(",", ", "), {}),
    "a title and empty rows": ("a.csv", "Ratings, 2024\n\n" + CLEAN.replace("4.5\n", "4.5\n\n,,\n") + "\n", {}),
    "no header": ("a.csv", "\ufeff" + CLEAN.partition("\n")[2], {"columns": ["userId", "movieId", "rating"]}),
    "line breaks in quotes": ("a.csv", CLEAN.replace("\n", ',"a ""b"",\nc"\n').replace('"a ""b"",\nc"', "note", 1), {}),
    "dots and accents in another header": (
        "a.csv",
        CLEAN.replace("\n", ",x\n").replace(",x", ",Année.de sortie", 1),
        {},
    ),
    "another quote": ("a.csv", CLEAN.replace("Zoë", "'Zoë'"), {"quote": "'"}),
    "cp1252": ("a.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": ("a.csv", CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "gzip": ("a.csv.gz", gzip.compress(CLEAN.encode()), {}),
    "an odd name": ("a [1] {b}, 100%/_c.csv", CLEAN, {}),
    "ratings.dat": ("ratings.dat", "007::12345678901234567890::4.5::1\nZoë::2::1::2\n", {}),
    "u.data": ("u.data", "007\t12345678901234567890\t4.5\t1\nZoë\t2\t1\t2\n", {}),
    "JSON lines": (
        "a.jsonl",
        "\n".join(json.dumps(dict(zip(("userId", "movieId", "rating"), row, strict=True))) for row in ROWS),
        {},
    ),
    "a JSON array": (
        "a.json",
        json.dumps([dict(zip(("userid", "movieId", "rating"), row, strict=True)) for row in ROWS], indent=1),
        {},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_in_another_form_gives_the_clean_files_rows(spark, tmp_path, form):
    name, content, data = FORMS[form]

    assert rows_of(tmp_path, write(tmp_path / name, content), **data) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("movieId", "movie_id"),
            "names 'movieId', but .* has userId, movie_id, rating. Did you mean 'movie_id'",
        ),
        ("1,2,3\n4,5,6\n", "If it has no header, name its columns in data.columns"),
        (CLEAN.encode("cp1252"), "is not text in utf-8. Set data.encoding"),
        ('userId,movieId,rating\n1,2,"1,234"\n', "may mark decimals or thousands. Set data.decimal"),
        ("userId,USERID,movieId,rating\n1,1,2,3\n", "more than one column named 'userId'"),
        ("\n\n", "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(spark, tmp_path, content, message):
    with pytest.raises(RecSparkError, match=message):
        rows_of(tmp_path, write(tmp_path / "a.csv", content))


@pytest.fixture
def every_file_is_large(monkeypatch):
    """Cut a file into many ranges and blocks, and sniff only its first two lines."""
    monkeypatch.setattr(tasks, "BYTES_PER_TASK", 32)
    monkeypatch.setattr(text_blocks, "BYTES_PER_BLOCK", 7)
    monkeypatch.setattr(sniffing, "_HEAD_CHARACTERS", len("userId,movieId,rating\n") + 3)


@pytest.mark.parametrize("form", ["CRLF and a byte-order mark", "mixed line ends", "carriage returns alone"])
def test_a_large_file_may_have_any_line_ends(spark, tmp_path, every_file_is_large, form):
    name, content, data = FORMS[form]

    assert rows_of(tmp_path, write(tmp_path / name, content), **data) == ROWS


@pytest.mark.parametrize("separator", [",", "\t", "::"])
def test_a_quoted_line_break_late_in_a_large_file_stays_in_its_field(spark, tmp_path, every_file_is_large, separator):
    # The line `12" single, "a ""b""` has an even number of quotes, and still ends inside a field.
    content = 'userId,movieId,rating\n1,2,3\n4,5,1\n12" single, "a ""b""\nc",2\n'.replace(",", separator)

    rows = rows_of(tmp_path, write(tmp_path / "a.csv", content))

    assert rows == [("1", "2", 3.0), ('12" single', 'a "b"\nc', 2.0), ("4", "5", 1.0)]


def test_a_large_file_whose_quotes_close_on_each_line_is_read_in_parallel(spark, tmp_path, every_file_is_large):
    content = 'userId,movieId,rating\n1,2,3\n4,12" single,1\n"5,",",""a""",2\n6,a\rb,3\n'
    source = write(tmp_path / "a.csv", content)

    task_count = open_source(tmp_path, source).frame.select(F.spark_partition_id()).distinct().count()
    rows = rows_of(tmp_path, source)

    assert task_count > 1
    assert rows == [("1", "2", 3.0), ("4", '12" single', 1.0), ("5,", ',"a"', 2.0), ("6", "a\rb", 3.0)]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_quote_that_is_never_closed_is_refused_whatever_share_is_allowed(spark, tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("every_file_is_large")
    source = write(tmp_path / "a.csv", 'userId,movieId,rating\n1,2,3\n"4,5,1\n6,7,2\n8,9,3\n')

    with pytest.raises(RecSparkError, match="a quote mark that is never closed"):
        open_source(tmp_path, source).audit.require_at_most(1.0)


def test_a_missing_file_is_named_beside_the_nearest_that_exists(spark, tmp_path):
    write(tmp_path / "ratings.csv", CLEAN)

    with pytest.raises(RecSparkError, match=r"no file at .*rating\.csv\. Did you mean 'ratings\.csv'"):
        rows_of(tmp_path, tmp_path / "rating.csv")


def test_the_files_of_a_folder_may_order_their_columns_differently_and_be_partitioned(spark, tmp_path):
    write(tmp_path / "in/userId=007/a.csv", "movieId,rating\n12345678901234567890,4.5\n")
    write(tmp_path / "in/userId=Zoë/b.csv", "rating;movieId\n1;2\n")
    write(tmp_path / "in/_SUCCESS", "")

    assert rows_of(tmp_path, tmp_path / "in") == ROWS


def test_parquet_from_pandas_is_read_through_a_glob(spark, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["userId", "movieId", "rating"]).assign(at=pd.Timestamp("2024-01-31"))
    frame[:1].to_parquet(tmp_path / "1.parquet")
    frame[1:].to_parquet(tmp_path / "2.parquet")

    assert rows_of(tmp_path, tmp_path / "*.parquet", time="at") == ROWS


def test_a_zip_member_is_downloaded_once_and_a_token_is_never_shown(spark, tmp_path, capsys):
    with zipfile.ZipFile(write(tmp_path / "site/sets.zip", ""), "w") as archive:
        archive.writestr("sets/item_ratings.csv", CLEAN)
        archive.writestr("sets/README", "")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    site = f"http://127.0.0.1:{server.server_port}"
    try:
        with pytest.raises(RecSparkError, match=r"Could not download http://[\d.:]+/gone\.zip \(HTTP 404\)"):
            rows_of(tmp_path, f"{site}/gone.zip?token=secret")
        with pytest.raises(
            RecSparkError, match=r"data\.member must name one file, but .* holds sets/item_ratings\.csv"
        ):
            rows_of(tmp_path, f"{site}/sets.zip")
    finally:
        server.shutdown()
        server.server_close()

    assert rows_of(tmp_path, f"{site}/sets.zip", member="sets/item_ratings.csv") == ROWS


def test_criteo_days_are_read_plain_or_zipped_with_empty_fields_as_null(spark, tmp_path):
    line = "\t".join(["1", "5", "", *["-1"] * 11, "00c5ffb7", "", *["1e5"] * 24]) + "\n"
    write(tmp_path / "day_0", line)
    write(tmp_path / "day_1.gz", gzip.compress(line.encode()))
    settings = {
        "label": {"column": "label"},
        "features": {"numeric": ["I*"], "categorical": ["C*"]},
        "model": {"type": "dlrm"},
    }

    rows = open_sources(
        context_of(ratings_config(tmp_path, tmp_path / "day_*", data={"format": "criteo"}, **settings))
    )["train"].readable

    assert [tuple(row) for row in rows.collect()] == [(1, 5, None, *[-1] * 11, "00c5ffb7", None, *["1e5"] * 24)] * 2


@pytest.mark.parametrize("sizes", [None, "1\n2\n"], ids=["LETOR", "with a file of group sizes"])
def test_svmlight_lines_become_dense_columns_in_lists(spark, tmp_path, sizes):
    lines = "2 qid:8 1:0.5 3:-1e2 # doc 4:7\n\n0 qid:9 2:.25\n1 qid:9\n"
    if sizes:
        write(tmp_path / "rank.train.query", sizes)
        lines = lines.replace(" qid:8", "").replace(" qid:9", "")
    settings = {
        "label": {"column": "label", "group": "qid"},
        "features": {"numeric": ["f*"]},
        "model": {"type": "dlrm"},
    }
    config = ratings_config(tmp_path, write(tmp_path / "rank.train", lines), data={"format": "svmlight"}, **settings)

    rows = open_sources(context_of(config))["train"].readable.collect()

    assert [(row.label, row.f1, row.f2, row.f3) for row in rows] == [(2, 0.5, 0, -100), (0, 0, 0.25, 0), (1, 0, 0, 0)]
    assert rows[0].qid != rows[1].qid == rows[2].qid


def test_a_field_past_the_limit_is_rejected_and_a_long_one_within_it_is_read(spark, tmp_path):
    lines = [f"{size},{'x' * size},1\n" for size in (1, 200_000, 10_000_001)]

    opened = open_source(tmp_path, write(tmp_path / "a.csv", "userId,movieId,rating\n" + "".join(lines)))

    assert (opened.audit.rejected, opened.audit.example) == (
        1,
        "a field has more than the limit of 10,000,000 characters",
    )
    assert [len(row.movieId) for row in opened.readable.collect()] == [1, 200_000]
