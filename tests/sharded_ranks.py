"""What each rank of `test_sharding` does. One launch serves many tests, since a launch is mostly imports."""

import json
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rec_spark.bundle.manifest import DENSE, MANIFEST
from rec_spark.bundle.tensors import write_tensors
from rec_spark.readers.batches import Batch
from rec_spark.testing.rows import FEATURES, HISTORY_IDS, HISTORY_LENGTHS, random_rows
from rec_spark.training import shards
from rec_spark.training.fit import fit
from rec_spark.training.job import JOB, Job, checkpoint_steps, complete_checkpoints
from rec_spark.training.learner import write_now
from rec_spark.training.module import TrainingModule
from tests.doomed_model import wait_for_checkpoint
from tests.ranks import ready_learner, recorded_exchanges

# Ragged lists, and another number of rows and of lists on each rank.
LISTS = [[3, 1, 6], [2, 9, 4, 1, 5]]


def rank_rows(rank):
    rows = random_rows(FEATURES, sum(LISTS[rank]), seed=rank)
    return rows | {"label": np.random.default_rng(rank).integers(4, size=sum(LISTS[rank])).astype(np.float32)}


def save(learner, folder):
    learner.save_shards(str(folder), export="float32", submit=write_now)
    if dist.get_rank() == 0:
        write_tensors(str(folder / DENSE), learner.network.state_dict())
        learner.manifest(step=0, export="float32").write(str(folder / MANIFEST))


def built(run):
    job = Job.read(str(run / JOB))
    learner = ready_learner(job)
    save(learner, run / "initial")
    return learner


def one_step(run):
    """Record the scores and the dense gradients. Under SGD at a rate of 1, the tables move by their gradients."""
    rank, learner = dist.get_rank(), built(run)
    batch = Batch(rank_rows(rank), {"label": np.array(LISTS[rank])})
    to_score, to_train = learner.feed(learner.collate(batch, seed=None) for _ in range(2))
    with torch.no_grad():
        scores = learner(to_score)
    replicated = DistributedDataParallel(learner, broadcast_buffers=False)
    loss = learner.task.summed_loss(replicated(to_train), learner._targets(to_train), learner.job.label)
    (loss * 2 / sum(map(len, LISTS))).backward()
    gradients = {name: parameter.grad for name, parameter in learner.network.named_parameters()}
    write_tensors(str(run / f"rank-{rank}.safetensors"), {"scores": scores, **gradients})
    save(learner, run / "stepped")


def count_exchange(run):
    """Record what a step sends for 4 rows, whose histories of 6 have 24 distinct items."""
    learner = built(run)
    histories = {HISTORY_IDS: np.arange(2, 26, dtype=np.int32), HISTORY_LENGTHS: np.full(4, 6, np.int32)}
    (inputs,) = learner.feed([learner.collate(Batch(random_rows(learner.features, 4) | histories, {}), seed=None)])
    with recorded_exchanges() as exchanges:
        learner.summed_loss(inputs).backward()
    (run / f"exchanges-{dist.get_rank()}.json").write_text(json.dumps(exchanges))


def fit_with_a_slow_writer(run):
    """Rank 1 can write no tile until step 4 has ended. By then rank 0 has written its files of step 3."""
    may_write, write_tile = threading.Event(), shards.write_tile

    def write_later(*arguments, **options):
        assert dist.get_rank() == 0 or may_write.wait(60), "training waited for the checkpoint"
        write_tile(*arguments, **options)

    def after_step(module, *_):
        if module.global_step == 4:
            if dist.get_rank() == 0:
                wait_for_checkpoint()
                (run / "while-held.json").write_text(
                    json.dumps([checkpoint_steps(str(run)), complete_checkpoints(str(run))])
                )
            dist.barrier()
            may_write.set()

    with (
        mock.patch.object(shards, "write_tile", write_later),
        mock.patch.object(TrainingModule, "on_train_batch_end", after_step),
    ):
        fit(str(run))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for folder in map(Path, sys.argv[1:]):
        if folder.name.startswith("step"):
            one_step(folder)
        elif folder.name.startswith("exchange"):
            count_exchange(folder)
        elif folder.name == "held":
            fit_with_a_slow_writer(folder)
        else:
            built(folder)
            fit(str(folder))
    # A rank that exits while its peer is still in a collective can abort.
    dist.barrier()
    dist.destroy_process_group()
