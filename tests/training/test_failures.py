"""Real ranks, killed and started again."""

import shutil
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.tiles import whole_weights
from rec_spark.stages import forking
from rec_spark.stages.launch import _was_killed, launch
from rec_spark.stages.placement import Placement
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.testing.jobs import make_job
from rec_spark.training.job import OUTCOME, Outcome, checkpoint_steps, complete_checkpoints
from rec_spark.training.rank import free_port as free_port
from tests import commands
from tests.configs import ratings_config
from tests.ranks import measurements, torchrun

pytestmark = pytest.mark.slow
RANK = "rec_spark.training.rank"
LAUNCH = """
import sys
from rec_spark.stages.launch import Placement, launch
launch(sys.argv[1], Placement(1, True, False, False), record=print)
"""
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

    outcome, undisturbed = (Outcome.read(str(folder / OUTCOME)) for folder in (run, calm))
    assert outcome.steps == steps
    assert outcome.metrics["auroc"] == pytest.approx(undisturbed.metrics["auroc"], abs=0.03)
    assert measurements(run, "train/loss")[0][1] < 0.8 * measurements(calm, "train/loss")[0][1]


def test_a_failing_rank_is_named_and_its_waiting_peer_ends_when_it_is_asked_to(spark, tmp_path, monkeypatch):
    make_job(tmp_path, **SETTINGS)
    monkeypatch.setenv("DOOM", f"fail:{tmp_path}")
    placement = Placement(2, on_driver=True, on_gpu=False, spark_assigns_gpus=False)

    with pytest.raises(RecSparkError, match="Rank 1 failed: ValueError: the true cause"):
        launch(str(tmp_path), placement, record=lambda events: None)

    assert "forcefully exiting" not in (tmp_path / "failures/output.log").read_text()
    assert not psutil.pid_exists(int((tmp_path / "pid-0").read_text()))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_launch_says_that_a_rank_was_killed_and_the_next_one_resumes(spark, tmp_path, monkeypatch, calm, ranks):
    make_job(tmp_path, **SETTINGS)
    placement = Placement(ranks, on_driver=True, on_gpu=False, spark_assigns_gpus=False)
    monkeypatch.setenv("DOOM", "step:15")

    with pytest.raises(RecSparkError, match="A rank was killed"):
        launch(str(tmp_path), placement, record=lambda events: None)
    assert complete_checkpoints(str(tmp_path))[-1] == 12
    monkeypatch.delenv("DOOM")
    outcome = launch(str(tmp_path), placement, record=lambda events: None)

    assert outcome.steps == 60 // ranks
    if ranks == 2:
        forked, started_by_torchrun = (whole_weights(run / "model-float32") for run in (tmp_path, calm))
        torch.testing.assert_close(forked, started_by_torchrun, atol=0, rtol=0)


def test_the_error_of_an_only_rank_is_reported(tmp_path):
    make_job(tmp_path, **SETTINGS)
    (tmp_path / "0.parquet").unlink()

    with pytest.raises(RecSparkError, match=r"Rank 0 failed: .*0\.parquet"):
        launch(str(tmp_path), Placement(1, True, False, False), record=lambda events: None)


def test_a_rank_that_torchrun_itself_killed_is_not_taken_for_one_that_ran_out_of_memory():
    killed = "traceback : Signal 9 (SIGKILL) received by PID 71"
    by_torchrun = "Unable to shutdown process 71 via 15, forcefully exiting via 9"

    assert (_was_killed(killed), _was_killed(f"{by_torchrun}\n{killed}")) == (True, False)


@pytest.mark.parametrize("launcher_name", ["torchrun", "driver"])
def test_a_waiting_rank_does_not_outlive_a_launcher_that_is_killed(tmp_path, launcher_name):
    make_job(tmp_path, **SETTINGS)
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*command, "--module", RANK] if launcher_name == "torchrun" else [sys.executable, "-c", LAUNCH]
    pid_file = tmp_path / "pid-0"

    with commands.started(*command, tmp_path, cwd=tmp_path, DOOM=f"hang:{tmp_path}") as launcher:
        while not (pid_file.exists() and pid_file.read_text()):
            assert launcher.poll() is None
            time.sleep(0.2)
        rank = psutil.Process(int(pid_file.read_text()))
        launcher.kill()
        launcher.wait()
        deadline = time.monotonic() + 30
        with suppress(psutil.NoSuchProcess):
            while rank.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    rank.kill()
                    pytest.fail("the rank is an orphan")
                time.sleep(0.1)


@pytest.mark.timeout(1200)
def test_after_a_kill_in_each_stage_a_rerun_gives_the_tables_of_an_undisturbed_run(spark, in_process, tmp_path):
    ratings = generate_ratings(3000, users=40, items=40).astype({"rating": str})
    ratings.loc[[5, 2005], "rating"] = "unreadable"
    (tmp_path / "in").mkdir()
    configs = {
        name: ratings_config(tmp_path / name, tmp_path / "in", data={"max_rejected": 0.01}, train={"epochs": 2})
        for name in ("calm", "killed")
    }
    (tmp_path / "conf.yaml").write_text(yaml.safe_dump(configs["killed"]))
    # The first file is in already, so that the killed ingest is one that appends.
    ratings[:2000].to_csv(tmp_path / "in/1.csv", index=False)
    Pipeline(configs["killed"]).ingest()
    ratings[2000:].to_csv(tmp_path / "in/2.csv", index=False)

    for stage in ("ingest", "prepare", "train", "evaluate", "register"):
        commands.run(sys.executable, "-m", "tests.doomed_run", "conf.yaml", stage, cwd=tmp_path, status=-9)
    calm, rerun = (Pipeline(config).run() for config in configs.values())

    for table, count in (("raw", 2998), ("rejects", 2), ("encoded", 2998)):
        paths = (str(tmp_path / name / "work/movies/tables" / table) for name in configs)
        expected, actual = (sorted(spark.read.format("delta").load(path).collect()) for path in paths)
        assert (actual, len(actual)) == (expected, count)
    assert (rerun.model_uri, rerun.metrics) == ("models:/movies/1", pytest.approx(calm.metrics, abs=1e-6))


def test_a_launch_uses_the_imports_that_were_started_early_and_outlives_a_dead_server(tmp_path):
    learner = make_job(tmp_path / "first", epochs=1).learner
    make_job(tmp_path / "second", epochs=1)
    placement = Placement(1, on_driver=True, on_gpu=False, spark_assigns_gpus=False)
    if not forking.can_preload():
        pytest.skip("On a machine with a GPU, each rank makes its own imports.")
    forking.preload(learner)
    (server,) = forking._idle_servers

    first = launch(str(tmp_path / "first"), placement, record=lambda events: None)
    assert forking._idle_servers == [server]
    server.process.kill()
    server.process.wait()
    second = launch(str(tmp_path / "second"), placement, record=lambda events: None)

    assert second.metrics == first.metrics
