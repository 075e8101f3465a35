"""`binarize: mean` is settled once for a pipeline."""

import json

import pandas as pd
import pytest

from rec_spark import Pipeline
from rec_spark.recommenders.fitting.label_means import with_settled_means
from rec_spark.workspace.manifests import PrepareManifest
from tests.configs import context_of, ratings_config

pytestmark = pytest.mark.slow


def ratings(values):
    parts = ["train"] * len(values) + ["validation"] * 2
    return pd.DataFrame({"userId": range(len(parts)), "movieId": 1, "rating": [*values, 1, 5], "part": parts})


def threshold_for(settings, *, is_warm_start=False):
    context = context_of(settings)
    config = with_settled_means(context, context.config, is_warm_start=is_warm_start)
    return [label.binarize for label in config.labels or [config.label]]


def test_the_first_mean_is_kept_on_later_nights_in_a_warm_start_and_from_an_earlier_release(
    spark, in_process, tmp_path
):
    settings = ratings_config(
        tmp_path,
        split={"method": "column", "column": "part"},
        train={"max_steps": 1, "reader": "arrow"},
        evaluate={"als": False},
        mlflow={"gate": False, "tracking_uri": f"sqlite:///{tmp_path}/mlflow.db"},
    )
    Pipeline(settings, source=ratings([1, 3.5, 3.5, 5])).run()
    second_night = Pipeline(settings, source=ratings([1, 3.5, 3.5, 5, 5]))
    second_night.ingest()
    second_night.prepare()

    label = context_of(settings).result_of(PrepareManifest).label
    assert (label.threshold, label.mean) == (3.25, 0.8)

    elsewhere = settings | {"workspace": str(tmp_path / "new"), "train": {"init_from": "champion"}}
    assert threshold_for(elsewhere, is_warm_start=True) == [3.25]

    path = tmp_path / "work/movies/prepare.json"
    stored = json.loads(path.read_text())
    del stored["label_means"]
    path.write_text(json.dumps(stored | {"format": 2}))
    assert threshold_for(settings) == [3.25]


@pytest.mark.parametrize(
    ("label_means", "expected"),
    [({"rating": 3.25}, [3.25, "mean", 2]), ({}, ["mean", "mean", 2])],
    ids=["settled", "last prepared with a number"],
)
def test_each_of_several_labels_keeps_its_own_mean(tmp_path, label_means, expected):
    labels = [{"column": name, "binarize": "mean"} for name in ("rating", "new")] + [{"column": "x", "binarize": 2}]
    settings = ratings_config(tmp_path, label={}, labels=labels, model={"type": "wide_deep"})
    table = {"location": "tables/encoded", "version": 0}
    manifest = PrepareManifest(settings="", inputs="", features="", table=table, rows={}, label_means=label_means)
    context_of(settings).write_manifest(manifest)

    assert threshold_for(settings) == expected
