"""What earlier releases stored. `tools/write_fixtures.py` made these files, and they never change."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Evaluated, Ingested, Prepared, Registered, Trained
from rec_spark.stages.placement import Placement
from rec_spark.stages.train import job_for
from rec_spark.training.job import JOB
from tests.ranks import train_here


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("fixtures/*.tar.xz")), ids=lambda path: path.name
)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param, folder, filter="data")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["towers", "wide_deep", "dlrm", "dcn", "demand", "reviews"])
def test_a_model_gives_the_answers_that_it_gave(stored, name):
    folder, cases = stored

    answer = mlflow.pyfunc.load_model(str(folder / "models" / name)).predict(cases[name]["request"])

    np.testing.assert_allclose(pd.DataFrame(answer).select_dtypes("float"), cases[name]["answer"], rtol=1e-4, atol=1e-5)


def test_a_catalogue_is_searched(stored):
    model = mlflow.pyfunc.load_model(str(stored[0] / "models/towers"))

    (items,) = model.predict({"userId": [1], "age": [3]}, params={"top": 99})

    assert sorted(items) == list(range(1, 13))


def test_a_moved_workspace_opens_and_its_checkpoint_scores_and_trains_on(spark, stored):
    folder, case = stored[0], stored[1]["dcn"]
    pipeline = Pipeline(case["config"] | {"workspace": str(folder / "work")})
    context = Context(pipeline.config)
    ingested, prepared, trained, *_ = (
        context.last(stage) for stage in (Ingested, Prepared, Trained, Evaluated, Registered)
    )

    scored = pipeline.score(pd.DataFrame(case["request"]), checkpoint="best")
    job, run = (
        job_for(context, prepared, pipeline.config.variants()["model"], Placement(1, True, False, False)),
        context.path(trained.best.run),
    )
    job.model_copy(update={"train": job.train.model_copy(update={"max_steps": 6})}).write(f"{run}/{JOB}")

    np.testing.assert_allclose(scored[["score"]], case["answer"], atol=1e-5)
    assert context.resolved(ingested.sources["train"].table).read(spark).count() == 300
    assert train_here(run).steps == 6
    assert list(json.loads(Path(run, "checkpoints/step-000000006/progress.json").read_text())["validations"]) == [
        "2",
        "4",
        "6",
    ]
