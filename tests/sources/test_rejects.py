"""No row is dropped or misread unless the config allows it, and a refusal says where the fault is."""

import gzip
import json

import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.config.columns import RequiredColumn
from rec_spark.datasets.inference_inputs import current_side_tables, inference_input, open_input
from rec_spark.datasets.opening import open_sources
from rec_spark.sources import sniffing
from rec_spark.sources.decimal_marks import evidence_in, shared_mark
from rec_spark.stages.ingest import ingest
from rec_spark.synthetic.ratings import generate_ratings
from tests.configs import context_of, ratings_config
from tests.sources.test_sources import open_source, rows_of, write

HEADER = "userId,movieId,rating\n"
SECRET = "ann@example.com"
IDS = [RequiredColumn(name, "id", "The model") for name in ("userId", "movieId")]


@pytest.fixture
def short_head(monkeypatch):
    """Sniff only a file's header and its first row."""
    monkeypatch.setattr(sniffing, "_HEAD_CHARACTERS", len(HEADER) + 3)


def refusal(opened):
    with pytest.raises(RecSparkError) as raised:
        opened.audit.require_at_most(0)
    return str(raised.value)


def test_one_unreadable_row_in_a_thousand_fails_ingest_with_its_file_its_reason_and_the_key(spark, tmp_path):
    write(tmp_path / "in/a.csv", HEADER + "1,2,3\n" * 999)
    write(tmp_path / "in/b 1.csv", HEADER + "1,2,five\n")
    message = r"1 of the 1,000 rows .* data.max_rejected allows none. .* 'five' is not a number \(in \S*/in/b 1.csv\)"

    with pytest.raises(RecSparkError, match=message):
        ingest(context_of(ratings_config(tmp_path, tmp_path / "in")))


def test_one_unreadable_row_of_a_side_table_fails_inference(spark, tmp_path):
    users = write(tmp_path / "users.csv", "userId,age\n" + "".join(f"{user},30\n" for user in range(200)) + "x,old\n")
    context = context_of(ratings_config(tmp_path, data={"joins": [{"source": str(users), "key": "userId"}]}))

    with pytest.raises(RecSparkError, match=r"users.csv cannot be read, and data.max_rejected .* 'old' is not a num"):
        current_side_tables(context, [RequiredColumn("age", "number", "The model")])


def test_a_typed_input_with_a_null_time_is_refused(spark, tmp_path):
    context, required = context_of(ratings_config(tmp_path)), [RequiredColumn("at", "time", "The model")]
    frame = spark.range(200).selectExpr("id", "timestamp_seconds(nullif(id, 7)) AS at")

    with pytest.raises(RecSparkError, match=r"data.max_rejected allows none. In one, at is empty"):
        inference_input(context, open_input(context, frame, required), required)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_empty_row_is_neither_read_nor_rejected(spark, tmp_path, suffix):
    source = tmp_path / f"a.{suffix}"
    if suffix == "csv":
        write(source, HEADER + "\n1,2,3\n,,\n \n,\n")
    elif suffix == "jsonl":
        write(source, '{}\n\n{"userId": "1", "movieId": "2", "rating": 3}\n')
    else:
        pd.DataFrame({"userId": [None, "1"], "movieId": [None, "2"], "rating": [None, 3]}).to_parquet(source)
    opened = open_source(tmp_path, source)

    assert (opened.audit.rows, opened.audit.rejected, opened.readable.count()) == (1, 0, 1)


def test_an_empty_row_is_not_stored(spark, tmp_path):
    source = write(tmp_path / "a.jsonl", '{}\n{"userId": "1", "movieId": "2", "rating": 3}\n')
    context = context_of(ratings_config(tmp_path, source))

    assert context.resolved(ingest(context).sources["train"].table).read(spark).count() == 1


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_spaces_between_groups_of_three_digits_are_read(spark, tmp_path, suffix, mark):
    texts = ["4 500", "-1\u00a0234\u00a0567", f"12\u202f000{mark}25", "7", "45 00"]
    table, source = pd.DataFrame({"userId": "u", "movieId": "m", "rating": texts}), tmp_path / f"a.{suffix}"
    table.to_csv(source, sep=";", index=False) if suffix == "csv" else table.to_parquet(source)
    opened = open_source(tmp_path, source)

    assert [row.rating for row in opened.readable.collect()] == [4500, -1234567, 12000.25, 7]
    assert opened.audit.example == "rating '45 00' is not a number"


@pytest.mark.parametrize(
    ("values", "separator", "mark"),
    [
        (["4.500", "0.125"], ",", "."),
        (["4.500", "1.250"], ",", "."),
        (["4.500", "1.250"], "\t", "."),
        (["4.125", "3"], "\t", "."),
        (["4.500", "0.125"], ";", "."),
        (["4.500", "1.250", "12,5"], ";", ","),
        (["4.500", "1.234,50"], ";", ","),
        (["4.500", "1.234.567"], ";", ","),
        (["4,500", "1,234.50"], ",", "."),
        (["1 234,500"], ";", ","),
        (["120", "7"], ";", None),
    ],
)
def test_the_decimal_mark_follows_from_the_numbers_that_have_one_reading(values, separator, mark):
    assert shared_mark({"a.csv": evidence_in([values], separator)}) == mark


@pytest.mark.parametrize(
    ("values", "separator"), [(["4.500"], ";"), (["4.500", "120"], ";"), (["4.500", "120"], "\t"), (["4,500"], ",")]
)
def test_numbers_that_all_have_two_readings_are_refused(values, separator):
    with pytest.raises(RecSparkError, match=r"a.csv has numbers such as 4.500, .* Set data.decimal"):
        shared_mark({"a.csv": evidence_in([values], separator)})


def test_a_point_for_thousands_after_the_first_rows_is_refused_until_the_mark_is_set(spark, tmp_path, short_head):
    source = write(tmp_path / "a.csv", "userId;movieId;rating\n1;2;120\n1;3;80\n1;4;4.500\n")

    assert "'4.500' has a point, which may mark decimals or thousands; set data.decimal" in refusal(
        open_source(tmp_path, source)
    )
    assert [rating for *_, rating in rows_of(tmp_path, source, decimal=",")] == [120, 80, 4500]


def test_files_with_different_decimal_marks_are_named(spark, tmp_path):
    write(tmp_path / "in/a.csv", HEADER + "1,2,3.5\n")
    write(tmp_path / "in/b.csv", "userId;movieId;rating\n1;2;3,5\n")

    with pytest.raises(RecSparkError, match=r"/b.csv has decimal commas, but \S*/a.csv has decimal points"):
        open_source(tmp_path, tmp_path / "in")


def test_a_new_file_that_lacks_a_column_is_named(spark, tmp_path):
    context = context_of(ratings_config(tmp_path, tmp_path / "in"))
    write(tmp_path / "in/a.csv", HEADER + "1,2,3\n")
    ingest(context)
    write(tmp_path / "in/b.csv", "userId,movieId\n1,2\n")

    with pytest.raises(RecSparkError, match=r"names 'rating', but \S*/in/b.csv has userId, movieId"):
        ingest(context)
    with pytest.raises(RecSparkError, match=r"/in/b.csv lacks the column 'rating', which \S*/in/a.csv has"):
        ingest(context, force=True)


@pytest.mark.parametrize("is_in_head", [True, False])
def test_a_valid_replacement_character_is_kept_and_invalid_bytes_are_rejected_wherever_they_stand(
    spark, tmp_path, short_head, is_in_head
):
    valid = ["a\ufffd,1,1,\n".encode(), b"b,1,1,caf\xe9\n"]
    head = b"userId,movieId,rating,x\n" + b"".join(valid if is_in_head else valid[::-1])
    opened = open_source(tmp_path, write(tmp_path / "a.csv", head + "Müller,1,1,\nMöller,1,1,\n".encode("latin-1")))

    assert sorted(row.userId for row in opened.readable.collect()) == ["a\ufffd", "b"]
    assert (opened.audit.rejected, opened.audit.example) == (2, "it is not text in utf-8; set data.encoding")


def test_a_byte_that_the_declared_encoding_lacks_is_rejected(spark, tmp_path, short_head):
    source = write(tmp_path / "a.csv", HEADER.encode() + b"1,2,3\nZo\xeb,2,3\nZo\x81,2,3\n")
    opened = open_source(tmp_path, source, encoding="cp1252")

    assert [row.userId for row in opened.readable.collect()] == ["1", "Zoë"]
    assert opened.audit.example == "it is not text in cp1252; set data.encoding"


def test_a_byte_order_mark_before_a_quoted_id_is_no_part_of_it(spark, tmp_path):
    source = write(tmp_path / "a.csv", '\ufeff"Zoë"§2§3\n')

    assert rows_of(tmp_path, source, columns=["userId", "movieId", "rating"], separator="§") == [("Zoë", "2", 3)]


GOOD_JSON = json.dumps({"userId": 1, "movieId": 2, "rating": 3}) + "\n"
MALFORMED = {
    "too many fields": ("a.csv", f"Title\n{HEADER}1,2,3\n\n{SECRET},2,3,4\n", "3 fields (line 5 of"),
    "gzip": ("a.csv.gz", gzip.compress(f"{HEADER}1,2,3\r\n{SECRET},2\r\n".encode()), "3 fields (line 3 of"),
    "an open quote": ("a.csv", f'{HEADER}1,2,3\n"{SECRET},2,3\n4,5,6\n', "data.quote to '' (line 3 of"),
    "JSON": ("a.jsonl", f'{GOOD_JSON}{{"userId": {SECRET}}}\n', "not valid JSON (line 2 of"),
    "JSON in Latin-1": (
        "a.jsonl",
        f'{GOOD_JSON}{{"userId": "ü{SECRET}"}}\n'.encode("latin-1"),
        "set data.encoding (line 2 of",
    ),
}


@pytest.mark.parametrize("form", MALFORMED)
def test_a_malformed_line_is_located_and_not_shown(spark, tmp_path, form):
    name, content, expected = MALFORMED[form]
    write(tmp_path / "in" / name, content)

    message = refusal(open_source(tmp_path, tmp_path / "in"))

    assert f"{expected} {tmp_path}/in/{name})" in message
    assert SECRET not in message


def test_a_malformed_svmlight_line_is_located_and_not_shown(spark, tmp_path):
    source = write(tmp_path / "a.svm", f"1 1:1\n{SECRET} 1:1\n")
    sections = {"label": {"column": "label"}, "features": {"numeric": ["f*"]}, "model": {"type": "dlrm"}}

    opened = open_sources(context_of(ratings_config(tmp_path, source, **sections)))["train"]

    assert opened.audit.example == "it is not `label qid:1 1:0.5 ...` (line 2)"


def test_an_allowed_malformed_line_is_in_the_rejects_table_and_not_in_the_log(spark, tmp_path, capsys):
    source = write(tmp_path / "a.csv", f"{HEADER}1,2,3\n{SECRET},2,3,4\n")
    context = context_of(ratings_config(tmp_path, source, data={"max_rejected": 0.5}))

    rejects = context.resolved(ingest(context).rejects).read(spark).collect()
    model_input = inference_input(context, open_input(context, str(source), IDS), IDS)

    log = " ".join("".join(capsys.readouterr()).split())
    assert (log.count("it does not have 3 fields (line 3)"), SECRET in log) == (2, False)
    assert [row.reason for row in rejects] == [f"it does not have 3 fields: {SECRET},2,3,4"]
    assert model_input.source_columns == ["userId", "movieId", "rating"]


def test_a_malformed_line_of_the_ids_to_forget_is_located_and_not_shown(spark, tmp_path):
    ids = write(tmp_path / "ids.csv", f"userId,movieId\n7,8\n{SECRET},8,9\n")

    with pytest.raises(RecSparkError, match=r"an id would be missed: it does not have 2 fields \(line 3\)\.$"):
        Pipeline(ratings_config(tmp_path)).forget(str(ids))


def test_init_takes_spaced_numbers_for_numbers_and_keeps_an_allowance_for_rejects(spark, tmp_path):
    days = pd.date_range("2024-01-01", periods=60)
    lines = "".join(f"a,{day:%Y-%m-%d},{1 + day.day % 7} 500\n" for day in days)
    source, output = write(tmp_path / "a.csv", f"store,day,units\n{lines}a,b\n"), tmp_path / "a.yaml"

    assert not main(["init", str(source), "--output", str(output), "--set", "data.max_rejected=0.1"])

    config = Pipeline.from_yaml(output).config
    assert (config.series.target, config.data.max_rejected) == ("units", 0.1)


@pytest.mark.slow
def test_the_summary_counts_the_rejected_rows(spark, in_process, tmp_path):
    ratings = generate_ratings(300, users=10, items=10)[["userId", "movieId", "rating"]]
    source = write(tmp_path / "a.csv", ratings.to_csv(index=False) + "1,2,five\n1,2\n")
    pipeline = Pipeline(
        ratings_config(tmp_path, source, data={"max_rejected": 0.01}, train={"max_steps": 1}, mlflow={"gate": False})
    )
    for stage in (pipeline.ingest, pipeline.prepare, pipeline.train):
        stage()

    assert pipeline.register().rejected == 2
    assert json.loads((tmp_path / "work/movies/summary.json").read_text())["rejected"] == 2


@pytest.mark.core
def test_nanoseconds_are_read_as_times(spark, tmp_path):
    at = pd.Timestamp("2024-03-01 10:00").as_unit("ns")
    pd.DataFrame({"userId": [1], "movieId": [2], "at": [at]}).to_parquet(tmp_path / "a.parquet")

    frame = open_input(context_of(ratings_config(tmp_path)), str(tmp_path / "a.parquet"), IDS).frame

    assert frame.selectExpr("string(at)").collect()[0][0] == "2024-03-01 10:00:00"
