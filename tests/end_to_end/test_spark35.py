"""Each family on Spark 3.5, and a workspace that moves between it and the Spark 4 of `.venv`."""

import json
import shlex

import mlflow
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

from rec_spark import Pipeline
from rec_spark.lake import tables
from rec_spark.lake.encoded_table import partition_files
from rec_spark.lake.session import submit_flags
from rec_spark.lake.settings import with_settings
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest
from tests.commands import BIN, CHECKOUT, run
from tests.families import check_storefront, write_forecaster, write_retriever, write_text_classifier
from tests.shop import assert_same_lists, lists_of, write_shop

pytestmark = pytest.mark.spark35
PETASTORM = {"reader": "petastorm"}


@pytest.fixture(autouse=True)
def _needs_spark_35(spark):
    assert spark.version.startswith("3.5.")


def on_spark_4(program, *, cwd):
    python = CHECKOUT / ".venv/bin/python"
    opening = "import pyspark; assert pyspark.__version__[0] == '4'; from rec_spark import Pipeline; "
    return run(python, "-c", opening + program, cwd=cwd, PYSPARK_PYTHON=str(python))


def encoded_rows(pipeline):
    context = Context(pipeline.config)
    partitions = partition_files(context.resolved(context.result_of(PrepareManifest).table))
    return {name: [pq.read_table(file.path).to_pydict() for file in files] for name, files in partitions.items()}


def write_ranker(folder):
    """It has joins, counts and a history, some of whose values are missing."""
    shop, settings = write_shop(folder, rows=2000, users=40, items=32)
    shop.purchases.assign(liked=shop.purchases.index % 3 == 0).to_csv(folder / "purchases.csv", index=False)
    shop.items[2:].to_csv(folder / "items.csv", index=False)
    features = {
        "categorical": ["userId", "itemId", "brand"],
        "numeric": ["price"],
        "counts": [{"by": ["itemId"]}],
        "history": {"column": "itemId", "by": "userId", "length": 5},
    }
    settings |= {"label": {"column": "liked"}, "features": features, "model": {"type": "dcn"}}
    train = {"max_steps": 10, "refit": False, **PETASTORM}
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings | {"train": train}))
    return folder / "conf.yaml"


def test_results_equal_those_of_spark_4_with_and_without_ansi_mode_and_the_workspace_moves(
    spark, in_process, tmp_path, capsys
):
    conf = write_ranker(tmp_path)
    on_spark_4("pipeline = Pipeline.from_yaml('conf.yaml'); pipeline.ingest(); pipeline.prepare()", cwd=tmp_path)
    moved = Pipeline.from_yaml(conf)

    metrics = moved.run().metrics
    assert capsys.readouterr().err.count("Nothing has changed") == 2

    on_spark_4(
        "import json; pipeline = Pipeline.from_yaml('conf.yaml'); pipeline.score('purchases.csv', 'scores.csv'); "
        "open('metrics.json', 'w').write(json.dumps(pipeline.evaluate(force=True)))",
        cwd=tmp_path,
    )
    assert json.loads((tmp_path / "metrics.json").read_text()) == pytest.approx(metrics, abs=1e-5)
    for mode in ("false", "true"):
        with with_settings(spark, {"spark.sql.ansi.enabled": mode}):
            here = Pipeline.from_yaml(conf, overrides={"workspace": str(tmp_path / f"ansi-{mode}")})
            here.ingest()
            here.prepare()
            scores = moved.score(tmp_path / "purchases.csv").toPandas().score
        assert encoded_rows(here) == encoded_rows(moved)
        np.testing.assert_allclose(sorted(scores), sorted(pd.read_csv(tmp_path / "scores.csv").score), atol=1e-5)


def test_a_retriever_on_two_ranks_under_spark_submit(tmp_path):
    conf = write_retriever(tmp_path, processes=2, **PETASTORM)
    submit = [BIN / "spark-submit", "--master", "local[2]", *shlex.split(submit_flags())]

    run(*submit, CHECKOUT / "jobs/run.py", conf, cwd=tmp_path)

    pipeline = Pipeline.from_yaml(conf)
    result, lists = pipeline.register(), lists_of(pipeline.recommend(top=3))
    served = mlflow.pyfunc.load_model(result.model_uri).predict({"userId": list(lists)}, {"top": 3, "scores": True})
    assert result.metrics["ndcg_at_10"] > result.metrics["baseline_ndcg_at_10"]
    assert_same_lists(served, list(lists.values()))


def test_a_forecaster_on_a_frame(in_process, tmp_path):
    conf = write_forecaster(tmp_path, **PETASTORM)
    demand = pd.read_csv(tmp_path / "demand.csv", parse_dates=["day"])
    pipeline = Pipeline.from_yaml(conf, source=demand)

    result = pipeline.run()

    forecasts = pipeline.forecast(history=demand).sort_values(["store", "day"])
    served = mlflow.pyfunc.load_model(result.model_uri).predict(demand).sort_values(["store", "day"])
    assert len(forecasts) == 4 * 7
    np.testing.assert_allclose(forecasts.forecast, served.forecast, rtol=1e-4)


def test_a_blend_answers_a_shops_questions_and_follows_a_stream(spark, tmp_path):
    check_storefront(spark, tmp_path, ["trending", "repeats", "als"])


def test_a_text_classifier(in_process, tmp_path):
    pipeline = Pipeline.from_yaml(write_text_classifier(tmp_path, **PETASTORM))

    result = pipeline.run()

    scored = pipeline.score(tmp_path / "reviews.csv").toPandas()
    assert result.model_uri == "models:/reviews/1"
    assert (scored.prediction == scored.label).mean() > 0.8


def test_a_catalog_table_is_created_and_replaced_whole_or_by_partition(spark):
    name, rows = "default.lists", spark.sql("SELECT * FROM VALUES (1, 'a'), (2, 'b') AS rows(`user id`, day)")

    tables.replace_rows(spark.range(5), name, in_catalog=True)
    tables.replace_rows(rows, name, in_catalog=True, partition_by="day")
    new_rows = spark.sql("SELECT 3 AS `user id`, 'b' AS day")
    tables.replace_partition(new_rows, name, in_catalog=True, column="day", value="b", options={})

    assert sorted(map(tuple, spark.table(name).collect())) == [(1, "a"), (3, "b")]
