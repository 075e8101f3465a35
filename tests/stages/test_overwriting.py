"""An output replaces what rec_spark wrote, and anything else only when it is told to."""

from datetime import date

import pytest
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.sources.destination import partition_text
from rec_spark.synthetic.ratings import generate_ratings
from tests.configs import ratings_config

NOT_OURS = "not known to have written"


@pytest.fixture
def write(spark, tmp_path):
    """Write one row as a command writes its results."""

    def write_row(output, item=1, *, partition=None, overwrite=False, column="score"):
        destination = Pipeline(ratings_config(tmp_path))._destination(output, partition, {}, overwrite=overwrite)
        destination.write(spark.sql(f"SELECT {item} AS item, 5 AS {column}, '3' AS model_version"))

    return write_row


def items_in(spark, path):
    return sorted(row.item for row in spark.read.format("delta").load(str(path)).collect())


@pytest.mark.parametrize(
    "text",
    [
        "name,city\nAnn,Oslo\n",
        "customer,score,model_version\n7,0.5,3\n",
        "item,score,model_version\n7,5,2\n7,5,3\n",
    ],
    ids=["customers", "another model's scores", "an archive of ours"],
)
def test_someone_elses_csv_file_is_replaced_only_with_overwrite(write, tmp_path, text):
    (path := tmp_path / "theirs.csv").write_text(text)

    with pytest.raises(RecSparkError, match=NOT_OURS):
        write(path)
    assert path.read_text() == text

    write(path, overwrite=True)
    assert path.read_text() == "item,score,model_version\n1,5,3\n"


@pytest.mark.parametrize("item", ["7", '"a\nb"', "a\u2028b", "a" * 200_000], ids=["id", "lines", "separator", "long"])
def test_our_csv_file_is_replaced_even_if_it_is_an_earlier_releases_or_the_columns_change(write, tmp_path, item):
    (path := tmp_path / "ours.csv").write_text(f"item,score,model_version\n{item},5,2\n8,5,2\n")

    write(path)
    write(path, 2, column="rank")

    assert path.read_text() == "item,rank,model_version\n2,5,3\n"


def test_a_parquet_table_in_the_catalog_is_replaced_only_with_overwrite_and_is_then_ours(spark, write):
    spark.range(4).write.format("parquet").saveAsTable("default.orders")

    with pytest.raises(RecSparkError, match=NOT_OURS):
        write("default.orders")
    assert len(spark.table("default.orders").collect()) == 4

    write("default.orders", overwrite=True)
    write("default.orders", 2, column="rank")
    assert list(map(tuple, spark.table("default.orders").collect())) == [(2, 5, "3")]


def test_an_earlier_releases_table_is_known_by_its_columns_and_stops_being_ours_once_another_appends(
    spark, write, tmp_path
):
    path, row = tmp_path / "scores", spark.sql("SELECT 7 AS item, 5 AS score, '2' AS model_version")
    row.write.format("delta").mode("overwrite").save(str(path))

    with pytest.raises(RecSparkError, match=NOT_OURS):
        write(path, column="rank")
    write(path)
    row.write.format("delta").mode("append").save(str(path))
    with pytest.raises(RecSparkError, match=NOT_OURS):
        write(path)

    assert items_in(spark, path) == [1, 7]


def test_a_table_that_is_written_by_partition_is_never_replaced_whole(spark, write, tmp_path):
    path, row = tmp_path / "days", spark.sql("SELECT 7 AS item, 5 AS score, '2' AS model_version, '2025-01-01' AS day")
    row.write.format("delta").mode("overwrite").partitionBy("day").save(str(path))

    write(path, 8, partition={"day": date(2025, 1, 2)})
    write(path, 9, partition="day=2025-01-02", column="rank")
    with pytest.raises(RecSparkError, match=r"written by partition.*--partition day=VALUE"):
        write(path, overwrite=True)

    assert items_in(spark, path) == [7, 9]


@pytest.mark.parametrize("partition", [{}, {"day": 1, "shop": 2}, {"day": None}, {"a=b": 1}, ["day"]])
def test_a_partition_is_one_column_with_a_value(partition):
    with pytest.raises(RecSparkError, match="takes one column and its value"):
        partition_text(partition)


@pytest.mark.parametrize(
    ("output", "harmed"),
    [
        ("events.csv", "data.source"),
        ("users.csv", "--queries"),
        ("picks.csv", "a table of candidates"),
        ("work/movies/tables/raw", "the workspace's own"),
    ],
)
def test_overwrite_unlocks_nothing_that_the_pipeline_reads(tmp_path, monkeypatch, capsys, output, harmed):
    monkeypatch.chdir(tmp_path)
    settings = {
        "name": "movies",
        "data": {"source": "events.csv", "time": "timestamp"},
        "features": {"categorical": ["genre"]},
        "model": {"type": "dcn"},
        "candidates": {
            "query": "userId",
            "item": "movieId",
            "horizon": "7d",
            "from": [{"source": "picks.csv", "static": True}],
        },
    }
    (tmp_path / "conf.yaml").write_text(yaml.safe_dump(settings))

    assert main(["recommend", "conf.yaml", "--queries", "users.csv", "--output", output, "--overwrite"]) == 1

    assert f"would change {harmed}" in capsys.readouterr().err


def test_init_replaces_a_config_only_with_overwrite_and_never_its_source(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    generate_ratings(200, users=10, items=10).to_csv("ratings.csv", index=False)
    (conf := tmp_path / "ratings.yaml").write_text("name: mine")

    assert (main(["init", "ratings.csv"]), conf.read_text()) == (1, "name: mine")
    assert main(["init", "ratings.csv", "--overwrite"]) == 0
    assert yaml.safe_load(conf.read_text())["name"] == "ratings"
    assert main(["init", "ratings.csv", "--output", "ratings.csv", "--overwrite"]) == 1
    assert "would change data.source" in capsys.readouterr().err
