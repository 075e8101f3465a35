"""What Spark, Delta and Hadoop do on a cluster, and not by default on a laptop."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.data import ReadOptions
from rec_spark.config.train import Train
from rec_spark.lake import own_tables, session, tables
from rec_spark.lake.encoded_table import partition_row_groups
from rec_spark.lake.session import DELTA_SETTINGS, settings_to_add
from rec_spark.lake.settings import with_settings
from rec_spark.sources.reader import SourceReader
from rec_spark.stages import placement
from rec_spark.stages.ingest import ingest
from rec_spark.stages.prepare import prepare
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.training.job import Outcome
from rec_spark.training.rank import free_port
from tests.commands import run
from tests.configs import context_of, ratings_config

DAY = 86_400


def age_logs(spark, folder, days):
    """Delta takes a commit's time from its file. A new session would not have the logs in its cache."""
    for path in folder.rglob("_delta_log/*"):
        os.utime(path, (time.time(), path.stat().st_mtime - days * DAY))
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()


@contextmanager
def default_file_system_elsewhere(spark):
    """Make paths with no scheme mean a file system in which nothing can be written, or found."""
    settings = {"fs.defaultFS": "viewfs://elsewhere/", "fs.viewfs.mounttable.elsewhere.link./nothing": "file:///none"}
    # The catalog makes its own folder on first use.
    spark.catalog.listDatabases()
    hadoop = spark.sparkContext._jsc.hadoopConfiguration()
    for key, value in settings.items():
        hadoop.set(key, value)
    try:
        yield
    finally:
        hadoop.set("fs.defaultFS", "file:///")


@pytest.mark.latest
def test_a_nightly_job_with_another_default_file_system_reads_only_new_files_and_recommends_a_week_after_clean(
    spark, in_process, tmp_path, capsys
):
    ratings = generate_ratings(1500, users=30, items=30)
    for night in (1, 2):
        (tmp_path / f"in/night={night}").mkdir(parents=True)
    ratings[:1000].to_csv(tmp_path / "in/night=1/rows.csv", index=False)
    pipeline = Pipeline(ratings_config(tmp_path, tmp_path / "in", train={"max_steps": 2, "reader": "arrow"}))

    with default_file_system_elsewhere(spark):
        with pytest.raises(Exception, match=r"ViewFileSystem|FileNotFound|Permission"):
            spark.range(1).write.parquet(str(tmp_path / "lost"))
        pipeline.run()
        pipeline.clean(keep=1)
        age_logs(spark, tmp_path, days=8)
        pipeline.recommend(tmp_path / "best.csv", top=2)
        ratings[1000:].to_csv(tmp_path / "in/night=2/rows.csv", index=False)
        pipeline.ingest()

    assert len(pd.read_csv(tmp_path / "best.csv")) == 2 * ratings[:1000].userId.nunique()
    assert "Read 500 new rows" in capsys.readouterr().err


def write_versions(spark, folder, *row_counts):
    """Write a table as a user would, or as the first release did: with Delta's default retention."""
    for row_count in row_counts:
        rows = spark.range(row_count, numPartitions=1).selectExpr("id as userId", "'a' as movieId", "1.0 as rating")
        rows.write.format("delta").mode("overwrite").save(str(folder))


@pytest.mark.latest
def test_an_old_tables_needed_version_outlives_a_vacuum_by_weeks_and_an_unneeded_one_is_freed(spark, tmp_path):
    write_versions(spark, tmp_path, 1, 2, 3)
    age_logs(spark, tmp_path, days=20)

    own_tables.vacuum(spark, str(tmp_path), keep=1, needed=[1])
    assert len(list(tmp_path.glob("*.parquet"))) == 2
    own_tables.vacuum(spark, str(tmp_path), keep=1, needed=[])
    assert len(list(tmp_path.glob("*.parquet"))) == 1


@pytest.mark.latest
def test_inference_reads_a_source_whose_pinned_version_is_too_old(spark, tmp_path):
    from rec_spark.datasets.inference_inputs import tables_for_inference

    source = tmp_path / "source"
    write_versions(spark, source, 1)
    context = context_of(ratings_config(tmp_path, source))
    ingest(context)
    spark.sql(f"VACUUM delta.`{source}`").collect()
    age_logs(spark, source, days=8)
    assert tables_for_inference(context).table("train").count() == 1

    write_versions(spark, source, 2)
    spark.sql(f"ALTER TABLE delta.`{source}` SET TBLPROPERTIES ('delta.checkpointInterval' = '1')")
    (source / f"_delta_log/{0:020}.json").unlink()
    age_logs(spark, source, days=0)
    assert tables_for_inference(context).table("train").count() == 2


def opened(spark, source):
    return SourceReader(lambda: spark, ReadOptions(), cache="unused").open(str(source))


@pytest.mark.parametrize(
    ("marker", "rows", "source", "kind"),
    [
        ("t/_delta_log/0.json", "t/day=1/a.parquet", "t/day=1", "Delta"),
        ("t/_delta_log/0.json", "t/a.parquet", "t/*.parquet", "Delta"),
        ("t/.hoodie/hoodie.properties", "t/2024/01/a.parquet", "t", "Hudi"),
        ("t/metadata/v1.metadata.json", "t/data/a.parquet", "t", "Iceberg"),
        ("t/metadata/v1.metadata.json", "t/data/a.parquet", "t/data/*.parquet", "Iceberg"),
        ("t/_delta_log/0.json", "t/exports/a.parquet", "t/exports", None),
        ("t/_delta_log/0.json", "t/a.parquet", "t/a.parquet", None),
    ],
)
def test_the_files_of_a_table_are_not_read_as_plain_parquet(spark, tmp_path, marker, rows, source, kind):
    for name in (marker, rows):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / marker).write_text("{}")
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / rows)

    if kind is None:
        assert opened(spark, tmp_path / source).frame.collect()[0].a == 1
    else:
        with pytest.raises(RecSparkError, match=f"has files of the {kind} table {tmp_path}/t\\."):
            opened(spark, tmp_path / source)


def test_a_delta_table_that_only_spark_can_reach_is_pinned(spark, tmp_path):
    write_versions(spark, tmp_path / "source", 3)

    with with_settings(spark, {"fs.viewfs.mounttable.lake.link./data": tmp_path.as_uri()}):
        context = context_of(ratings_config(tmp_path, "viewfs://lake/data/source"))
        ingested = ingest(context)

        assert (ingested.rows, ingest(context).id) == (3, ingested.id)


def test_a_catalog_table_that_allows_no_time_travel_is_copied(spark, tmp_path, monkeypatch):
    spark.range(2).write.format("delta").mode("overwrite").saveAsTable("default.masked")

    def refuse(snapshot, spark):
        raise tables.VersionGoneError("[COLUMN_MASKS_FEATURE_NOT_SUPPORTED.TIME_TRAVEL]")

    monkeypatch.setattr(tables.Snapshot, "read", refuse)
    source = opened(spark, "default.masked")

    assert (source.snapshot, source.frame.count()) == (None, 2)


def test_what_spark_submit_was_given_is_kept():
    submitted = {
        "spark.sql.extensions": "org.iceberg.Extensions, com.nvidia.Rapids",
        "spark.sql.catalog.spark_catalog": "io.unitycatalog.spark.UCSingleCatalog",
        "spark.log.level": "INFO",
    }

    added = settings_to_add(submitted, verbose=False)

    assert {key: value for key, value in added.items() if not key.startswith("spark.executorEnv.")} == {
        "spark.sql.extensions": "org.iceberg.Extensions,com.nvidia.Rapids,io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.codegen.hugeMethodLimit": "8000",
    }
    assert DELTA_SETTINGS.items() <= settings_to_add({}, verbose=True).items()


def test_the_delta_jar_suits_the_running_spark_and_not_the_one_that_pip_knows(monkeypatch):
    monkeypatch.setattr(session.pyspark, "__version__", "4.1.1-amzn-0")

    assert session.delta_package() == "io.delta:delta-spark_4.1_2.13:4.4.1"


def test_in_standard_access_mode_the_ranks_start_on_the_driver_with_no_spark_context(spark, monkeypatch):
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "19.0")
    monkeypatch.setattr(placement, "is_connect", lambda spark: True)
    monkeypatch.setattr(placement, "is_local", lambda spark: False)
    monkeypatch.setattr(placement, "_gpu_count", lambda: 8)

    placed = placement.place_ranks(spark, Train())

    assert (str(placed), placed.has_spark_context) == ("8 ranks on the driver, on GPUs", False)


def test_a_launcher_of_the_users_own_trains_two_ranks(spark, tmp_path):
    def launcher(folder):
        """Set what torchrun would, as Databricks's `@distributed` does."""
        shared = {
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        command = [
            sys.executable,
            "-c",
            "import sys; from rec_spark.training.rank import main; main(sys.argv[1])",
            folder,
        ]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda rank: run(*command, cwd=tmp_path, RANK=rank, LOCAL_RANK=rank, **shared), "01"))

    generate_ratings(4000, users=40, items=30).to_csv(tmp_path / "ratings.csv", index=False)
    settings = ratings_config(tmp_path, tmp_path / "ratings.csv", train={"epochs": 5, "processes": 2})
    pipeline = Pipeline(settings, launcher=launcher)

    for stage in (pipeline.ingest, pipeline.prepare, pipeline.train):
        stage()

    (path,) = tmp_path.glob("work/movies/runs/*/outcome.json")
    outcome = Outcome.read(str(path))
    assert len(outcome.peak_memory) == 2
    assert outcome.metrics["auroc"] > 0.7


def test_training_reads_its_own_row_groups_after_a_compaction_and_says_when_they_are_gone(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("rec_spark.lake.encoded_table._MOST_ROWS_PER_FILE", 100)
    generate_ratings(500, users=20, items=40).to_csv(tmp_path / "ratings.csv", index=False)
    context = context_of(ratings_config(tmp_path, tmp_path / "ratings.csv"))
    ingest(context)
    table = context.resolved(prepare(context).table)
    before = partition_row_groups(table)

    spark.sql(f"OPTIMIZE delta.`{table.location}`").collect()
    assert tables.latest(spark, table.location).version > table.version
    assert partition_row_groups(table) == before

    os.remove(before["train"][0].file)
    with pytest.raises(RecSparkError, match="Another program has compacted"):
        partition_row_groups(table)


def test_a_relative_workspace_is_refused_in_cluster_deploy_mode(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = context_of(ratings_config(tmp_path, workspace="work"))
    # These two can only be set when a session starts.
    fixed = {"spark.master": "yarn", "spark.submit.deployMode": "cluster"}
    monkeypatch.setattr(
        type(spark.conf), "get", lambda conf, key, default=None: (fixed | DELTA_SETTINGS).get(key, default)
    )

    with pytest.raises(RecSparkError, match="each job starts in a new folder"):
        _ = context.spark


def test_in_a_notebook_messages_still_go_to_standard_error(tmp_path):
    script = """
import builtins
builtins.get_ipython = type("ZMQInteractiveShell", (), {})
from rec_spark.terminal import say
say("a message")
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path) == "a message\n"
