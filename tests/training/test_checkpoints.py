"""Checkpoints that are written while training goes on."""

import threading

import pytest
import torch

from rec_spark.bundle.tensors import read_tensors
from rec_spark.bundle.tiles import whole_weights
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.training import checkpoints, shards
from rec_spark.training.job import OUTCOME, Failure, checkpoint_folder, complete_checkpoints
from rec_spark.training.module import TrainingModule
from tests.doomed_model import wait_for_checkpoint

pytestmark = pytest.mark.core
SETTINGS = {"max_steps": 6, "eval_every": 3, "keep": 2, "reader": "arrow"}


def before_each_tile(monkeypatch, action):
    def write_tile(folder, *arguments, write=shards.write_tile, **options):
        action(folder)
        write(folder, *arguments, **options)

    monkeypatch.setattr(shards, "write_tile", write_tile)


def test_a_checkpoint_that_is_written_two_steps_later_equals_one_with_no_memory_to_wait_in(tmp_path, monkeypatch):
    may_write, writers = threading.Event(), set()

    def hold(folder):
        if "checkpoints" in folder:
            writers.add(threading.current_thread() is threading.main_thread())
            assert may_write.wait(60), "training waited for the checkpoint"

    before_each_tile(monkeypatch, hold)
    monkeypatch.setattr(
        TrainingModule, "on_train_batch_end", lambda module, *_: module.global_step == 5 and may_write.set()
    )
    stored = {}
    for share, is_in_main_thread in ((0.25, False), (0, True)):
        monkeypatch.setattr(checkpoints, "_SNAPSHOT_SHARE", share)
        make_job(tmp_path / str(share), **SETTINGS)
        writers.clear()
        train_here(tmp_path / str(share))
        assert writers == {is_in_main_thread}
        folder = checkpoint_folder(str(tmp_path / str(share)), 3)
        stored[share] = whole_weights(folder) | read_tensors(f"{folder}/optimizer.safetensors")

    torch.testing.assert_close(stored[0.25], stored[0], atol=0, rtol=0)


def test_a_snapshot_copies_what_fits_its_budget_and_writes_the_rest_at_once():
    snapshot, written = checkpoints._Snapshot(budget=100), []

    for length in (15, 11, 10, 1):
        snapshot.submit(lambda values: written.append(len(values)), torch.zeros(length))

    assert (written, len(snapshot.writes)) == ([11, 1], 2)


@pytest.mark.parametrize(("failing_step", "last_step", "complete"), [(3, 4, []), (6, 6, [3])])
def test_a_failed_write_stops_the_run_and_leaves_no_manifest(tmp_path, monkeypatch, failing_step, last_step, complete):
    steps = []

    def fail(folder):
        if folder == checkpoint_folder(str(tmp_path), failing_step):
            raise OSError("No space left on device")

    def after_backward(module):
        wait_for_checkpoint()
        steps.append(module.global_step + 1)

    before_each_tile(monkeypatch, fail)
    monkeypatch.setattr(TrainingModule, "on_after_backward", after_backward)
    make_job(tmp_path, **SETTINGS)

    with pytest.raises(OSError, match="No space left"):
        train_here(tmp_path)

    assert (steps[-1], complete_checkpoints(str(tmp_path))) == (last_step, complete)
    assert not (tmp_path / OUTCOME).exists()
    assert "No space left" in Failure.read(str(tmp_path / "failures/rank-0.json")).message
