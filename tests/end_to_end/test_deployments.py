"""The pipeline under spark-submit, on separate executors, and on an object store."""

import json
import re
import runpy
import shlex
import sys
from importlib.metadata import entry_points

import fsspec
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from rec_spark import RecSparkError
from rec_spark.lake.session import submit_flags
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.training.rank import free_port as free_port
from tests.commands import BIN, CHECKOUT, run, serving
from tests.configs import ratings_config

pytestmark = pytest.mark.slow
TRAIN = {"epochs": 4, "batch_size": 128}

GPU_JOB = """
import os, pathlib, sys
from pyspark.sql import SparkSession
from rec_spark.config.train import Train
from rec_spark.stages.distributor import Distributor
from rec_spark.stages.placement import place_ranks

def report(folder):
    pathlib.Path(folder, f"rank-{os.environ['RANK']}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])

placement = place_ranks(SparkSession.builder.getOrCreate(), Train())
Distributor(placement.processes, local_mode=False, use_gpu=True).run(report, sys.argv[1])
"""


@pytest.fixture
def ratings(tmp_path):
    frame = generate_ratings(8000, users=80, items=50)
    frame.to_csv(tmp_path / "ratings.csv", index=False)
    return frame


def write_conf(folder, source="ratings.csv", **sections):
    (folder / "conf.yaml").write_text(yaml.safe_dump(ratings_config(folder, source, **{"train": TRAIN, **sections})))


def auroc(scores):
    return roc_auc_score(scores.rating >= scores.rating.mean(), scores.score)


def test_spark_submit_names_the_missing_flags_and_then_runs_a_stage_beside_the_users_own_extension(ratings, tmp_path):
    write_conf(tmp_path)
    submit = [BIN / "spark-submit", "--master", "local[2]"]
    job = [CHECKOUT / "jobs/ingest.py", "conf.yaml"]

    refusal = run(*submit, *job, cwd=tmp_path, status=1)
    assert "\tat " not in refusal
    packages = shlex.split(re.search("--packages .*", refusal)[0])[:2]
    # Spark warns of an extension that it cannot find, which shows that it was still asked to load it.
    own_settings = ["--conf", "spark.sql.extensions=my.Extension", "--conf", "spark.log.level=WARN"]
    output = run(*submit, *packages, *own_settings, *job, cwd=tmp_path)

    assert "Cannot use my.Extension" in output
    assert json.loads((tmp_path / "work/movies/ingest.json").read_text())["rows"] == len(ratings)


@pytest.mark.parametrize("script", sorted((CHECKOUT / "jobs").glob("*.py")), ids=lambda script: script.stem)
def test_each_job_script_runs_the_command_of_its_name(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])

    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(script, run_name="__main__")

    assert capsys.readouterr().out.startswith(f"Usage: rec-spark {script.stem} ")


def test_the_self_test_passes_on_separate_executors_and_names_one_that_cannot_reach_the_workspace(tmp_path):
    submit = [BIN / "spark-submit", "--master", "local-cluster[2,1,1024]", *shlex.split(submit_flags())]
    self_test = [*submit, CHECKOUT / "jobs/doctor.py", "--train", "--workspace"]

    # Each process resolves this path to its own working directory, as each host would a path on its own disk.
    refusal = run(*self_test, "/proc/self/cwd/work", cwd=tmp_path, status=1)
    report = run(*self_test, tmp_path / "shared", cwd=tmp_path)

    assert re.search("FAULT Hosts .* an executor on .* does not see the files that the driver writes there", refusal)
    assert len(re.findall("^ok ", report, re.MULTILINE)) == 7
    assert "2 ranks on executors" in report


def test_by_default_there_is_a_rank_for_every_executors_gpu_and_each_sees_only_its_own(tmp_path):
    discovery = tmp_path / "gpus.sh"
    discovery.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0", "1"]}'\n""")
    discovery.chmod(0o755)
    (tmp_path / "job.py").write_text(GPU_JOB)
    settings = [
        f"spark.worker.resource.gpu.discoveryScript={discovery}",
        "spark.worker.resource.gpu.amount=2",
        "spark.executor.resource.gpu.amount=2",
        "spark.task.resource.gpu.amount=1",
        "spark.executorEnv.CUDA_VISIBLE_DEVICES=4,5",
    ]
    flags = ["--master", "local-cluster[2,2,1024]", *(part for setting in settings for part in ("--conf", setting))]

    run(BIN / "spark-submit", *flags, "job.py", tmp_path, cwd=tmp_path)

    assert sorted((tmp_path / f"rank-{rank}").read_text() for rank in range(4)) == ["4", "4", "5", "5"]


def test_the_pipeline_runs_through_each_reader_with_its_workspace_on_s3(ratings, tmp_path):
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
        "REC_SPARK_CACHE": str(tmp_path / "cache"),
    }
    script = """
from rec_spark import Pipeline
for reader in ("petastorm", "arrow"):
    pipeline = Pipeline.from_yaml("conf.yaml", overrides={"train.reader": reader})
    pipeline.run()
    pipeline.score("s3://lake/ratings.csv", f"s3://lake/{reader}.csv")
"""
    tracking = {"tracking_uri": f"sqlite:///{tmp_path}/mlflow.db"}
    write_conf(tmp_path, "s3://lake/ratings.csv", workspace="s3://lake/work", mlflow=tracking)

    with serving(BIN / "moto_server", "-H", "127.0.0.1", "-p", port, port=port, cwd=tmp_path, **variables):
        options = {"endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}
        store = fsspec.filesystem("s3", key="test", secret="test", use_listings_cache=False, **options)
        store.call_s3("create_bucket", Bucket="lake")
        store.put_file(tmp_path / "ratings.csv", "lake/ratings.csv")

        output = run(sys.executable, "-c", script, cwd=tmp_path, **variables)

        by_petastorm, by_arrow = (pd.read_csv(store.open(f"lake/{name}.csv")) for name in ("petastorm", "arrow"))
        assert json.loads(store.cat("lake/work/movies/summary.json"))["model_uri"] == "models:/movies/2"
    assert output.count("Starting 1 rank") == 2
    pd.testing.assert_frame_equal(by_petastorm.assign(model_version=2), by_arrow)
    assert auroc(by_arrow) > 0.7


def test_the_bundles_tasks_run_in_order_through_the_wheels_entry_point(
    spark, in_process, ratings, tmp_path, monkeypatch
):
    (tmp_path / "ratings").mkdir()
    (tmp_path / "ratings.csv").rename(tmp_path / "ratings/1.csv")
    (tmp_path / "movies.csv").write_text("movieId,genres\n1,a|b\n2,c\n")
    text = (CHECKOUT / "databricks.yml").read_text().replace("{{job.parameters.as_of}}", "")
    text = text.replace("{{job.start_time.iso_date}}", "2025-01-31")
    for name, value in {
        "workspace.file_path": CHECKOUT,
        "var.volume": tmp_path,
        "var.catalog": "main",
        "var.schema": "ml",
    }.items():
        text = text.replace(f"${{{name}}}", str(value))

    for task in yaml.safe_load(text)["targets"]["production"]["resources"]["jobs"]["nightly"]["tasks"]:
        wheel = task["python_wheel_task"]
        (entry,) = entry_points(group=wheel["package_name"], name=wheel["entry_point"])
        monkeypatch.setattr(sys, "argv", ["task", *wheel["parameters"]])
        entry.load()()

    assert json.loads((tmp_path / "nightly/summary.json").read_text())["model_uri"] == "models:/main.ml.nightly/1"
    monkeypatch.setattr(sys, "argv", ["task", "ingest", "missing.yaml"])
    with pytest.raises(RecSparkError, match="Cannot read the config"):
        entry.load()()


def test_the_demo_learns_with_sparks_own_defaults(tmp_path):
    """Every other test turns off adaptive execution and code generation, in tests/spark."""
    (tmp_path / "no_settings").mkdir()

    output = run(BIN / "rec-spark", "demo", cwd=tmp_path, SPARK_CONF_DIR=str(tmp_path / "no_settings"))

    summary = json.loads((tmp_path / "work/demo/summary.json").read_text())
    assert (summary["model_uri"], summary["promoted"]) == ("models:/demo/1", True)
    assert summary["metrics"]["auroc"] > 0.75
    assert "model.predict(" in output
