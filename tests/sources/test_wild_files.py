"""One table gives the same rows in every form, whatever else its file holds."""

import csv
import json
import random
from datetime import datetime, time, timedelta, timezone

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline, RecSparkError
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config

START = datetime(2024, 3, 1, tzinfo=timezone.utc)
ID_SPELLINGS = [int, float, str, "{}.0".format]
TIME_SPELLINGS = [
    lambda at: int(at.timestamp()),
    lambda at: int(at.timestamp()) * 1000,
    lambda at: int(f"{at:%Y%m%d%H%M%S}"),
    "{:%y%m%d%H}".format,
    "{:%d/%m/%Y %H:%M}".format,
    "{:%m/%d/%Y %I:%M %p}".format,
    lambda at: f"{at + timedelta(hours=2):%Y-%m-%dT%H:%M:%S}+02:00",
    lambda at: at.timestamp() / 86_400 + 25_569,
]
UNUSED_COLUMNS = {"note": "\ufffd", "Pack Size (cm)": "1,234", "a.b`c": "x'y", "_metadata": "=1", "value": None}
CONTAINERS = ["csv", "large csv", "large quoted csv", "json", "parquet", "pandas", "polars"]


def ingested_rows(settings, *names, frame=None):
    context = context_of(settings, frame)
    ingested = ingest(context)
    assert not ingested.sources["train"].rejected
    return sorted(map(tuple, IngestedTables(context, ingested).rows().select(*names).collect()))


@pytest.mark.parametrize("seed", [*range(7), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(7, 28))])
def test_one_table_in_any_form_gives_the_same_rows(spark, tmp_path, request, seed):
    draw = random.Random(seed)
    container = CONTAINERS[seed % len(CONTAINERS)]
    rows = [
        (draw.randrange(9), f"00{draw.randrange(9)}", draw.randrange(10) / 2, START + timedelta(hours=17 * row))
        for row in range(30)
    ]
    spell_id, spell_time = draw.choice(ID_SPELLINGS), TIME_SPELLINGS[seed % len(TIME_SPELLINGS)]
    table = pd.DataFrame(
        [(spell_id(user), item, rating, spell_time(at)) for user, item, rating, at in rows],
        columns=[draw.choice([str, str.upper])(name) for name in ("userId", "movieId", "rating", "at")],
    ).assign(**dict(draw.sample(sorted(UNUSED_COLUMNS.items()), 3)))
    table = table[draw.sample(list(table), table.shape[1])]
    source = tmp_path / f"rows.{container.split()[-1]}"
    frame = {"pandas": table, "polars": pl.from_pandas(table)}.get(container)
    if container.endswith("csv"):
        separator = draw.choice("\t;|" if container == "large csv" else ",\t;|")
        quoting = csv.QUOTE_ALL if "quoted" in container else csv.QUOTE_MINIMAL
        table.to_csv(source, sep=separator, quoting=quoting, index=False, lineterminator=draw.choice(["\n", "\r\n"]))
        if "large" in container:
            request.getfixturevalue("in_tasks")
    elif container == "json":
        table.to_json(source, orient="records", lines=draw.random() < 0.5)
    elif container == "parquet":
        table.to_parquet(source)

    settings = ratings_config(tmp_path, source if frame is None else None, data={"time": "at"})
    user = F.col("userId").cast("long").cast("string") if spell_id in (int, float) else "userId"
    actual = ingested_rows(settings, user, "movieId", "rating", F.unix_seconds("at"), frame=frame)

    assert actual == sorted((str(user), item, rating, at.timestamp()) for user, item, rating, at in rows)


def unused_in_csv(folder):
    (folder / "a.csv").write_bytes(b"userId,movieId,rating,note,Note,,caf\xe9\n1,1,1,\xe9,\0,,\n")
    (folder / "b.csv").write_text("other,userId,movieId,rating\nx,2,2,2\n")


def unused_in_json(folder):
    rows = [{"note": 1, "": 2, "style": {"Size": 1, "size": 2}}, {"Note": [], "style": {"a b": [[], None]}}]
    lines = [json.dumps({"userId": n, "movieId": n, "rating": n} | row) for n, row in enumerate(rows, 1)]
    (folder / "a.jsonl").write_text("\n".join(lines))


def unused_in_parquet(folder):
    odd = {
        "opens": [time(9)],
        "note": [1],
        "Note": ["x"],
        "none": [None],
        "lists": [[]],
        "big": pa.array([1], pa.uint64()),
    }
    pq.write_table(pa.table({"userId": [1], "movieId": [1], "rating": [1], "mixed": [1], **odd}), folder / "a.parquet")
    pq.write_table(
        pa.table({"userId": [2.0], "movieId": ["2"], "rating": [2.0], "mixed": [["x"]]}), folder / "b.parquet"
    )


@pytest.mark.parametrize("write", [unused_in_csv, unused_in_json, unused_in_parquet])
def test_an_unused_column_never_fails_a_file(spark, tmp_path, write):
    (tmp_path / "in").mkdir()
    write(tmp_path / "in")

    rows = ingested_rows(ratings_config(tmp_path, tmp_path / "in"), F.col("userId").cast("string"), "rating")

    assert rows == [("1", 1), ("2", 2)]


def test_an_unused_column_never_fails_a_frame_and_a_used_one_may_not_repeat(spark, tmp_path):
    unused = "NULL AS none, array() AS lists, INTERVAL 1 DAY AS wait, 1 AS x, 2 AS X, TIMESTAMP_NTZ '2024-01-01' AS ntz"
    plain = "SELECT 1 AS userId, 1 AS movieId, 1 AS rating"
    ingested_rows(ratings_config(tmp_path), "userId", frame=spark.sql(plain))

    assert ingested_rows(ratings_config(tmp_path), "userId", frame=spark.sql(f"{plain}, {unused}")) == [(1,)]
    with pytest.raises(RecSparkError, match="more than one column named 'userId'"):
        ingested_rows(ratings_config(tmp_path), frame=spark.sql(f"{plain}, 2 AS USERID"))


def test_a_nested_field_is_a_feature_and_a_whole_struct_names_its_fields(spark, tmp_path):
    row = {"rating": 1, "device": {"os": {"Name": "ios"}, "kind": "phone"}, "cart": [{"sku": 4}, {"sku": 5}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))

    def settings(**features):
        return ratings_config(tmp_path, tmp_path / "a.jsonl", features=features, model={"type": "dlrm"})

    nested = settings(categorical=["device.os.name"], multi_hot=["cart.sku"])
    assert ingested_rows(nested, "`device.os.name`", "`cart.sku`") == [("ios", [4, 5])]
    with pytest.raises(RecSparkError, match=r"Name one of its fields: device\.kind, device\.os\.Name"):
        ingested_rows(settings(categorical=["device"]))


@pytest.mark.slow
def test_an_orders_table_supplies_its_lines_with_a_time_and_a_label_and_a_line_with_no_order_is_rejected(
    spark, tmp_path
):
    (tmp_path / "lines.csv").write_text("order,movieId\n1,7\n1,8\n2,7\n3,9\n")
    join = {"source": str(tmp_path / "orders.csv"), "key": "order", "static": True, "time_zone": "Asia/Tokyo"}
    data = {"joins": [join], "time": "at", "max_rejected": 0.25}
    context = context_of(ratings_config(tmp_path, tmp_path / "lines.csv", data=data))

    for rating in (4, 5):
        orders = f"order,userId,rating,at\n1,u,{rating},01/03/2024 9:00\n2,v,1,13/03/2024 9:00\n"
        (tmp_path / "orders.csv").write_text(orders)
        ingested = ingest(context)

    rows = IngestedTables(context, ingested).rows().selectExpr("userId", "movieId", "rating", "string(at)")
    assert sorted(map(tuple, rows.collect())) == [
        ("u", "7", 5, "2024-03-01 00:00:00"),
        ("u", "8", 5, "2024-03-01 00:00:00"),
        ("v", "7", 1, "2024-03-13 00:00:00"),
    ]
    assert ingested.sources["train"].rejected == 1


@pytest.mark.parametrize(
    ("content", "advice", "keys"),
    [
        (
            b"1::A (1990)::x|y|z|w\n2::B::x\n",
            r"has 1, A \(1990\), x.*`columns` in its entry",
            {"columns": ["movieId", "title", "genre"]},
        ),
        (b"movieId,genre\n1,Com\xe9die\n", "Set `encoding` in its entry of data.joins", {"encoding": "cp1252"}),
    ],
)
def test_advice_on_a_side_table_names_its_own_key_and_works(spark, tmp_path, content, advice, keys):
    (tmp_path / "a.csv").write_text("userId,movieId,rating\n1,1,1\n")
    (tmp_path / "items.dat").write_bytes(content)

    def genres(**keys):
        data = {"joins": [{"source": str(tmp_path / "items.dat"), "key": "movieId", **keys}]}
        sections = {"features": {"categorical": ["genre"]}, "model": {"type": "dlrm"}}
        return ingested_rows(ratings_config(tmp_path, tmp_path / "a.csv", data=data, **sections), "genre")

    with pytest.raises(RecSparkError, match=advice):
        genres()
    assert genres(**keys) in ([("x|y|z|w",)], [("Comédie",)])


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("a.xlsx", b"PK\x03\x04", {}, "is a spreadsheet's workbook. Save the sheet as CSV"),
        ("a.csv", b"PK\x03\x04", {}, "is an Excel workbook or a zip archive"),
        ("a.parquet", b"userId,movieId,rating\n", {}, "is damaged, or is not a Parquet file"),
        ("a.csv", b"userId,movieId,rating\n1,1,1\n", {"where": "rting > 1"}, r"^data\.where cannot be applied: A col"),
    ],
)
def test_a_fault_of_the_file_is_named_in_plain_words(spark, tmp_path, name, content, data, message):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(RecSparkError, match=message):
        Pipeline(ratings_config(tmp_path, tmp_path / name, data=data)).ingest()
