"""Rows that tasks read and write themselves equal those that go through Spark, whatever happens to a task."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline
from rec_spark.datasets.splitting import split_rows
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.lake.tasks import ArrowRows
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE, values_hash
from rec_spark.sources.values import ValueFormat
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config


def ratings(count, seed=0):
    """Few enough different rows that many repeat."""
    generator = np.random.default_rng(seed)
    columns = {"userId": generator.choice(["1", "2.0", "x", ""], count), "movieId": generator.integers(3, size=count)}
    columns |= {
        "rating": generator.integers(2, size=count) / 2,
        "at": 1_700_000_000 + generator.integers(4, size=count),
    }
    return pd.DataFrame(columns | {"part": generator.choice(["train", "val", "test"], count)})


def sorted_by_spark(encoded, types, *_, **__):
    schema = ", ".join([*map(" ".join, types.items()), "split string, order long, key long"])
    return ArrowRows.of_frame(encoded.frame(schema).repartition(1).sortWithinPartitions("split", "key", "order"))


def stored(context, ingested):
    return context.read(ingested.sources["train"].table)


@pytest.mark.core
@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_repeated_rows_are_numbered_in_the_files_order_across_tasks_and_nights(spark, tmp_path, in_tasks, suffix):
    nights = [ratings(60, seed).assign(row=range(60 * seed, 60 * seed + 60)) for seed in range(3)]
    context = context_of(ratings_config(tmp_path, tmp_path / "in", data={"time": "at"}))
    (tmp_path / "in").mkdir()
    for number, rows in enumerate(nights):
        path = tmp_path / f"in/{number}.{suffix}"
        rows.to_json(path, orient="records", lines=True) if suffix == "json" else getattr(rows, f"to_{suffix}")(
            path, index=False
        )
        ingested = ingest(context) if number else None

    table = stored(context, ingested)
    sparks_hash = values_hash(table, ingested.row_key.columns, ValueFormat())
    rows = (
        table.select(F.col("row").cast("int"), KEY_HASH, OCCURRENCE, sparks_hash.alias("hash"))
        .toPandas()
        .sort_values("row")
    )

    assert (ingested.sources["train"].table.version, rows.row.tolist()) == (1, list(range(180)))
    assert rows[KEY_HASH].tolist() == rows.hash.tolist()
    assert rows[OCCURRENCE].tolist() == rows.groupby("hash").cumcount().tolist()
    assert rows[OCCURRENCE].max() > 2


@pytest.mark.parametrize(
    ("split", "data"),
    [
        ({"method": "random", "seed": 3}, {}),
        ({"method": "time"}, {"time": "at", "window": "3s"}),
        ({"method": "column", "column": "part"}, {}),
        ({"method": "random"}, {"test": "test.csv"}),
    ],
)
def test_tasks_split_the_ingested_files_as_spark_does(spark, tmp_path, monkeypatch, split, data):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["all.csv", "test.csv"]):
        ratings(200, seed).to_csv(name, index=False)
    context = context_of(ratings_config(tmp_path, "all.csv", data=data, split=split))
    rows, names = split_rows(context, context.config, ingest(context)), ["userId", "rating", SPLIT, ROW_HASH]

    for only, frame in ((None, rows.frame), ("train", rows.in_split("train"))):
        from_files = pa.Table.from_batches(rows.files.rows(names, only).head(1000)).to_pylist()
        assert sorted(map(str, from_files)) == sorted(str(row.asDict()) for row in frame.select(names).collect())


@pytest.mark.parametrize("changes", [{}, {"label": {"column": "rating", "group": "userId"}, "model": {"type": "dcn"}}])
def test_prepare_encodes_the_same_rows_in_tasks_as_in_one_process(spark, tmp_path, monkeypatch, changes):
    ratings(300).assign(userId=np.arange(300) % 40).to_csv(tmp_path / "a.csv", index=False)

    def encoded(name):
        pipeline = Pipeline(ratings_config(tmp_path, tmp_path / "a.csv", name=name) | changes)
        pipeline.ingest()
        pipeline.prepare()
        return sorted(spark.read.format("delta").load(str(tmp_path / f"work/{name}/tables/encoded")).collect())

    with monkeypatch.context() as patch:
        # Rows that form lists come from Spark, and this has Spark sort them too.
        patch.setattr("rec_spark.lake.encoded_table.shuffled_in_blocks", sorted_by_spark)
        small = encoded("small")
    monkeypatch.setattr("rec_spark.lake.tasks.SMALL_BYTES", 0)
    monkeypatch.setattr("rec_spark.lake.tasks.BYTES_PER_TASK", 3000)
    monkeypatch.setattr("rec_spark.lake.encoded_table._MOST_ROWS_PER_FILE", 50)

    assert encoded("large") == small


def test_unchanged_files_are_found_so_without_spark(spark, tmp_path):
    ratings(20).to_csv(tmp_path / "a.csv", index=False)
    settings = ratings_config(tmp_path, tmp_path / "a.csv")
    first, context = ingest(context_of(settings)), context_of(settings)

    assert ingest(context).id == first.id
    assert "spark" not in vars(context)


@pytest.mark.slow
def test_tasks_that_die_after_writing_lose_and_repeat_no_row_and_clean_removes_their_files(tmp_path):
    ratings(400).assign(row=range(400)).to_csv(tmp_path / "a.csv", index=False)
    program = """
        import json, os, sys
        from pathlib import Path
        from pyspark import TaskContext
        from rec_spark import Pipeline
        from rec_spark.lake import encoded_table, tasks
        from rec_spark.lake.session import local_session

        tasks.SMALL_BYTES, tasks.BYTES_PER_TASK, encoded_table._MOST_ROWS_PER_FILE = 0, 5000, 60
        results = tasks.ArrowRows.results

        def dying_once(rows, summarize):
            def summarize_and_die(batches):
                summary = summarize(batches)
                task = TaskContext.get()
                if task and task.attemptNumber() == 0 == task.partitionId():
                    os._exit(1)
                return summary

            return results(rows, summarize_and_die)

        tasks.ArrowRows.results = dying_once
        spark = local_session(settings={"spark.master": "local[2, 3]"})
        pipeline = Pipeline(json.loads(sys.argv[1]))
        pipeline.ingest()
        pipeline.prepare()
        files_before = len(list(Path("work/movies/tables").rglob("*.parquet")))
        pipeline.clean(keep=1)
        folder = Path("work/movies/tables").absolute()
        tables = {path.name: spark.read.format("delta").load(str(path)) for path in folder.iterdir()}
        raw, encoded = tables["raw"], tables["encoded"]
        listed = sum(len(table.inputFiles()) for table in tables.values())
        rows = raw.toPandas()
        print(json.dumps({
            "rows": sorted(map(int, rows.row)),
            "identities": len(rows.drop_duplicates(["_rec_spark_key", "_rec_spark_occurrence"])),
            "encoded": encoded.count(),
            "files": [files_before, len(list(folder.rglob("*.parquet"))), listed],
        }))
    """
    settings = json.dumps(ratings_config(tmp_path, tmp_path / "a.csv"))

    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), settings], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["rows"], found["identities"], found["encoded"]) == (list(range(400)), 400, 400)
    before_clean, after_clean, listed = found["files"]
    assert before_clean > after_clean == listed
