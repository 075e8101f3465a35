"""Real ranks, killed and started again."""

import shutil

import pytest
import torch

from rec_spark.training.job import OUTCOME, Outcome, checkpoint_steps, complete_checkpoints
from tests.ranks import make_job, measurements, torchrun, whole_weights

pytestmark = pytest.mark.slow
RANK = "rec_spark.training.rank"
# On two ranks an epoch has 10 steps.
SETTINGS = {
    "sizes": [500, 780],
    "model": {"type": "tests.doomed_model.Doomed", "dim": 8, "layers": [16], "dropout": 0.2},
    "sharding": "column_wise",
    "checkpoint_every": 4,
    "learning_rate": 0.01,
    "decay": "cosine",
    "epochs": 3,
}


def killed(run, doom):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOOM", doom)
        assert "SIGKILL" in torchrun(2, RANK, run, check=False).stderr
    assert not (run / OUTCOME).exists()


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    run = tmp_path_factory.mktemp("calm")
    make_job(run, **SETTINGS)
    torchrun(2, RANK, run)
    return run


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    run = tmp_path_factory.mktemp("interrupted")
    make_job(run, **SETTINGS)
    killed(run, "step:15")
    assert complete_checkpoints(str(run))[-1] == 12
    return run


def test_after_a_kill_mid_epoch_and_one_mid_checkpoint_a_rerun_ends_as_an_undisturbed_run(calm, interrupted, tmp_path):
    run = shutil.copytree(interrupted, tmp_path / "run")
    killed(run, "tile:3")
    assert (checkpoint_steps(str(run))[-1], complete_checkpoints(str(run))[-1]) == (16, 12)

    torchrun(2, RANK, run)

    for folder in ("model-float32", "checkpoints/step-000000030"):
        torch.testing.assert_close(whole_weights(run / folder), whole_weights(calm / folder), atol=0, rtol=0)


# 8 steps of 128 rows are left in the second epoch, and then the third has 1,280 rows.
@pytest.mark.parametrize(("ranks", "steps"), [(1, 12 + 16 + 20), (3, 12 + 6 + 7)])
def test_a_run_on_two_ranks_continues_on_another_number(calm, interrupted, tmp_path, ranks, steps):
    run = shutil.copytree(interrupted, tmp_path / "run", ignore=shutil.ignore_patterns("events"))

    torchrun(ranks, RANK, run)

    outcome, undisturbed = (Outcome.read(str(own / OUTCOME)) for own in (run, calm))
    assert outcome.steps == steps
    assert outcome.metrics["auroc"] == pytest.approx(undisturbed.metrics["auroc"], abs=0.03)
    assert measurements(run, "train/loss")[0][1] < 0.8 * measurements(calm, "train/loss")[0][1]
