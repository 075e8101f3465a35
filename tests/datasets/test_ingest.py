import shutil

import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.datasets.inference_inputs import side_table_histories
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import split_rows
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config

pytestmark = pytest.mark.core
SCHEMA = "userId long, movieId string, rating double"


def test_unreadable_rows_go_to_the_rejects_table_and_too_many_leave_the_good_table_alone(spark, tmp_path):
    source = tmp_path / "ratings.csv"
    source.write_text("userId,movieId,rating,my note\n1,a,4,x\n2,b,five,x\n3,c\n4,d,,x\n,e,2,x\n")
    context = context_of(ratings_config(tmp_path, source, data={"max_rejected": 0.6}))

    def table(name):
        return spark.read.format("delta").load(context.path("tables", name))

    assert ingest(context).sources["train"].rejected == 3
    assert sorted(row.reason for row in table("rejects").collect()) == [
        "it does not have 4 fields: 3,c",
        "rating 'five' is not a number",
        "rating is empty",
    ]

    source.write_text("userId,movieId,rating\n1,a,x\n")
    with pytest.raises(RecSparkError, match=r"1 of the 1 rows .* allows 60%. In one, rating 'x' is not a number"):
        ingest(context)
    assert [tuple(row) for row in table("raw").drop(KEY_HASH, OCCURRENCE).orderBy("movieId").collect()] == [
        ("1", "a", 4.0, "x"),
        (None, "e", 2.0, "x"),
    ]


def test_a_delta_source_is_pinned_by_version_and_known_again_by_its_id(spark, tmp_path):
    path = str(tmp_path / "it's a `table`")
    spark.createDataFrame([(1, "a", 4.0), (2, "b", None)], SCHEMA).write.format("delta").save(path)
    context = context_of(ratings_config(tmp_path, path, data={"max_rejected": 0.5}))

    first = ingest(context)
    spark.createDataFrame([(3, "c", 1.0)], SCHEMA).write.format("delta").mode("overwrite").save(path)

    assert not (tmp_path / "work/movies/tables/raw").exists()
    assert [row.userId for row in split_rows(context, context.config, first).frame.collect()] == [1]
    shutil.rmtree(path)
    spark.createDataFrame([(5, "e", 1.0)], SCHEMA).write.format("delta").save(path)
    again = ingest(context)
    assert again.sources["train"].table == first.sources["train"].table
    assert again.id != first.id


def test_a_catalog_table_is_pinned_at_the_version_asked_for(spark, tmp_path):
    for user in (1, 2):
        spark.createDataFrame([(user, "a", 4.0)], SCHEMA).write.format("delta").mode("overwrite").saveAsTable(
            "default.rated"
        )
    context = context_of(ratings_config(tmp_path, "spark_catalog.default.rated", data={"version": 0}))

    assert [row.userId for row in split_rows(context, context.config, ingest(context)).frame.collect()] == [1]


def test_a_dataframe_is_ingested_again_only_if_its_rows_change(spark, tmp_path):
    def ingested(rating):
        return ingest(context_of(ratings_config(tmp_path), spark.createDataFrame([(1, "a", rating)], SCHEMA))).id

    assert ingested(4.0) == ingested(4.0) != ingested(5.0)


def test_where_sample_and_limit_choose_the_rows(spark, tmp_path):
    frame = spark.range(2000).selectExpr("id as userId", "'a' as movieId", "string(id % 4 + 0.5) as rating")

    def ratings(**data):
        context = context_of(ratings_config(tmp_path, data=data), frame)
        return [row.rating for row in split_rows(context, context.config, ingest(context)).frame.collect()]

    assert set(ratings(where="rating > 2")) == {2.5, 3.5}
    assert ratings(where="rating < 1", limit=3) == [0.5] * 3
    assert 160 < len(ratings(sample=0.1)) < 240


def test_a_label_that_is_not_binary_asks_for_binarize(spark, tmp_path):
    frame = spark.createDataFrame([(1, "a", 4.0)], SCHEMA)

    with pytest.raises(RecSparkError, match=r"rating '4.0' is not 0 or 1; set label.binarize"):
        ingest(context_of(ratings_config(tmp_path, label={"column": "rating"}), frame))


def test_sparks_own_error_is_one_line_with_no_stack_trace(spark, tmp_path):
    (tmp_path / "a.parquet").write_text("not Parquet")
    wrong_column = Pipeline(
        ratings_config(tmp_path, data={"where": "ratin > 1"}), source=spark.createDataFrame([], SCHEMA)
    )

    for pipeline, cause in (
        (wrong_column, "`ratin` cannot be resolved"),
        (Pipeline(ratings_config(tmp_path, tmp_path / "a.parquet")), "is not a Parquet file"),
    ):
        with pytest.raises(RecSparkError, match=cause) as raised:
            pipeline.ingest()
        assert "\n" not in str(raised.value)


@pytest.mark.parametrize("keys", [{"static": True}, {"time": "since"}])
def test_a_side_tables_rows_that_are_repeated_whole_count_once_at_ingest_and_at_inference(spark, tmp_path, keys):
    (tmp_path / "users").mkdir()
    (tmp_path / "users/a.csv").write_text("userId,plan,since\n1,free,2020-01-01\n2,,2020-01-01\n")
    (tmp_path / "users/b.csv").write_text("since;plan;userId\n2020-01-01;free;1\n2020-01-01;;2\n")
    (tmp_path / "a.csv").write_text("userId,rating,at\n1,5,2024-01-01\n2,3,2024-01-02\n")
    data = {"time": "at", "joins": [{"source": str(tmp_path / "users"), "key": "userId", **keys}]}
    sections = {"features": {"categorical": ["userId", "plan"]}, "model": {"type": "dlrm"}}
    context = context_of(ratings_config(tmp_path, tmp_path / "a.csv", data=data, **sections))

    ingested = IngestedTables(context, ingest(context)).rows()
    (current,) = side_table_histories(context, context.config.required_columns())

    for rows in (ingested, current.frame):
        assert sorted(map(tuple, rows.select("userId", "plan").collect())) == [("1", "free"), ("2", None)]


def test_a_side_table_with_a_repeated_key_is_refused(spark, tmp_path):
    (tmp_path / "users.csv").write_text("USERID;age\n1;30\n2;40\n1;50\n")
    data = {"joins": [{"source": str(tmp_path / "users.csv"), "key": "userId"}]}

    with pytest.raises(RecSparkError, match=r"users\.csv has 2 rows with userId '1'"):
        ingest(context_of(ratings_config(tmp_path, data=data), spark.createDataFrame([(1, "a", 4.0)], SCHEMA)))


@pytest.mark.parametrize(
    ("time", "period", "expected"),
    [
        ("day", {"window": "2d"}, [8, 9]),
        ("at", {"window": "2d", "as_of": "2024-01-09"}, [7, 8]),
        ("seconds", {"window": "36h"}, [8, 9]),
    ],
)
def test_a_window_of_a_delta_source_reads_no_file_of_an_earlier_day(spark, tmp_path, time, period, expected):
    path, seconds = tmp_path / "events", "1704067200 + 86400 * id + 60"
    columns = (
        f"{seconds} as seconds",
        f"timestamp_seconds({seconds}) as at",
        f"date(timestamp_seconds({seconds})) as day",
    )
    rows = spark.range(10, numPartitions=1).selectExpr("id as userId", "'a' as movieId", "1.0 as rating", *columns)
    rows.write.format("delta").partitionBy("day").save(str(path))
    for day in range(1, 7):
        shutil.rmtree(path / f"day=2024-01-0{day}")
    context = context_of(ratings_config(tmp_path, path, data={"time": time, **period}))

    rows_in_window = split_rows(context, context.config, ingest(context)).frame.collect()

    assert sorted(row.userId for row in rows_in_window) == expected


def test_a_folders_files_are_read_once_within_the_window_and_all_again_if_one_changes(spark, tmp_path):
    context = context_of(ratings_config(tmp_path, tmp_path / "in", data={"time": "day", "window": "3d"}))

    def users_after(day, content):
        (tmp_path / f"in/day=2024-01-{day:02}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"in/day=2024-01-{day:02}/rows.csv").write_text(f"userId,movieId,rating\n{content}\n")
        return sorted(
            row.userId for row in context.resolved(ingest(context).sources["train"].table).read(spark).collect()
        )

    (tmp_path / "in/day=2024-01-01").mkdir(parents=True)
    (tmp_path / "in/day=2024-01-01/rows.csv").write_bytes(b"\xff never opened")

    assert users_after(10, "a,x,1") == ["a"]
    assert users_after(11, "b,x,1") == ["a", "b"]
    assert users_after(10, "mended,x,1") == ["b", "mended"]
