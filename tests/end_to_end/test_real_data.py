"""Formats as their publishers wrote them. `REC_SPARK_DATA` names the folder; docs/figures.md says what is in it."""

import os
from pathlib import Path

import pytest

from rec_spark import Pipeline

DATA = Path(os.environ.get("REC_SPARK_DATA", ""))
pytestmark = [pytest.mark.long, pytest.mark.skipif("REC_SPARK_DATA" not in os.environ, reason="needs REC_SPARK_DATA")]


def test_the_head_of_criteos_logs_trains_and_every_row_is_scored(spark, in_process, tmp_path):
    source = DATA / "criteo/day_0_head"
    locations = {"workspace": str(tmp_path), "data.source": str(source), "model.layers": [32], "train.max_steps": 20}
    pipeline = Pipeline.from_yaml("conf/criteo_wide_deep.yaml", overrides=locations)

    pipeline.run()

    scores = pipeline.score(source).toPandas()
    assert (len(scores), scores.label.astype(int).sum(), scores.score.between(0, 1).all()) == (10_000, 265, True)


def test_lightgbms_ranking_example_is_ranked_better_than_at_random(spark, in_process, tmp_path):
    folder = DATA / "lambdarank"
    settings = {
        "name": "ranking",
        "workspace": str(tmp_path),
        "data": {"source": str(folder / "rank.train"), "test": str(folder / "rank.test"), "format": "svmlight"},
        "label": {"column": "label", "group": "qid"},
        "features": {"numeric": ["f*"]},
        "model": {"type": "dlrm", "loss": "listnet"},
        "train": {"batch_size": 256},
    }

    metrics = Pipeline(settings).run().metrics

    assert metrics["ndcg_at_10"] > metrics["baseline_ndcg_at_10"] + 0.05
