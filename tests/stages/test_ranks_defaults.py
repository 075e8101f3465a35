"""The defaults that follow from the number of ranks, through the `train` stage."""

import pytest

from rec_spark import Pipeline
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.training.job import JOB, OUTCOME, Job, Outcome
from rec_spark.training.module import TrainingModule
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import TrainManifest
from tests.configs import ratings_config


@pytest.mark.slow
def test_a_run_that_began_on_eight_ranks_resumes_on_one_with_the_batch_of_eight(tmp_path, in_process, monkeypatch):
    def pipeline(ranks):
        config = ratings_config(tmp_path, None)
        config["train"] = {"processes": ranks, "accelerator": "cpu", "max_steps": 6, "checkpoint_every": 2}
        config["train"] |= {"refit": False, "reader": "arrow"}
        return Pipeline(config, source=generate_ratings(8000, users=20, items=20))

    first = pipeline(8)
    first.ingest()
    first.prepare()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingModule, "on_after_backward", lambda module: 1 / (module.global_step - 3))
        first.train()

    pipeline(1).train()

    (run,) = tmp_path.glob("work/*/runs/*")
    # One rank would take 128 of the 6,400 training rows.
    assert (Job.read(str(run / JOB)).train.batch_size, Outcome.read(str(run / OUTCOME)).steps) == (64, 6)
    context = Context(first.config)
    logged = context.tracking.client.get_run(context.last_manifest(TrainManifest).best.mlflow_run).data.params
    assert logged["train.batch_size"] == "64"
