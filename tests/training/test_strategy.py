"""`TorchRecStrategy` with a LightningModule that knows nothing else of rec_spark."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from safetensors.torch import load_file

from rec_spark import RecSparkError
from rec_spark.training.state_files import read_state, write_state
from rec_spark.training.strategy import TorchRecStrategy
from tests.lightning_user import ROWS, STEPS_PER_EPOCH, Clicks, global_batch, run
from tests.ranks import torchrun

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    torchrun(2, "tests.lightning_user", folder)
    return folder


@pytest.fixture
def one_rank():
    """Lightning leaves its process group and its variables behind."""
    with mock.patch.dict(os.environ):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


def plain_logits(epochs):
    module = Clicks(device="cpu")
    optimizers = [
        torch.optim.Adam(module.top.parameters(), lr=0.01),
        torch.optim.Adagrad(module.tables.parameters(), lr=0.1, eps=1e-3),
    ]
    for step in range(epochs * STEPS_PER_EPOCH):
        module.zero_grad()
        module.loss(*global_batch(step)).backward()
        for optimizer in optimizers:
            optimizer.step()
    return module(*global_batch(1000)[:2]).detach()


def test_two_ranks_each_hold_a_shard_and_train_as_plain_pytorch_does(two_ranks):
    results = [load_file(two_ranks / f"rank-{rank}.out") for rank in range(2)]

    assert [result["shards"].item() for result in results] == [1, 1]
    for result in results:
        torch.testing.assert_close(result["logits"], plain_logits(epochs=2), atol=1e-5, rtol=0)
    assert not torch.allclose(plain_logits(epochs=2), plain_logits(epochs=3), atol=1e-3)


def test_model_checkpoint_keeps_one_folder_with_no_pickle(two_ranks):
    (checkpoint,) = two_ranks.glob("*.ckpt")

    assert checkpoint.name == "epoch=1.ckpt"
    assert {path.suffix for path in checkpoint.rglob("*.*")} == {".json", ".safetensors", ".npy"}


def test_one_rank_resumes_the_checkpoint_of_two_with_both_optimizers(two_ranks, one_rank, tmp_path):
    run(tmp_path, ranks=1, epochs=3, resume_from=two_ranks / "epoch=1.ckpt")

    torch.testing.assert_close(load_file(tmp_path / "rank-0.out")["logits"], plain_logits(epochs=3), atol=1e-5, rtol=0)


def test_a_checkpoint_of_other_tables_is_refused(two_ranks, one_rank, tmp_path, monkeypatch):
    monkeypatch.setitem(ROWS, "user", 50)

    with pytest.raises(RecSparkError, match=r"'user': \(50, 8\).*in the checkpoint.*'user': \(40, 8\)"):
        run(tmp_path, ranks=1, epochs=3, resume_from=two_ranks / "epoch=1.ckpt")


def test_tables_that_have_weights_already_are_refused(one_rank):
    trainer = Trainer(accelerator="cpu", devices=1, strategy=TorchRecStrategy(), barebones=True, max_epochs=1)

    with pytest.raises(RecSparkError, match="would discard the weights"):
        trainer.fit(Clicks(device="cpu"), [0])


def test_nested_state_survives_without_pickle_and_an_object_is_refused_by_its_location(tmp_path):
    state = {"a": {0: {"step": torch.tensor(3.0)}, "betas": (0.9, None)}, "b": [float("inf"), {"tensor": "x"}, True]}

    write_state(str(tmp_path / "state"), state)

    assert read_state(str(tmp_path / "state")) == state
    with pytest.raises(RecSparkError, match=r"state\['a'\]\[1\] is a object"):
        write_state(str(tmp_path / "state"), {"a": [0, object()]})
