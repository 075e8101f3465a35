"""What each rank of `test_gpu` does. The ranks are forked after the imports, which are most of a launch."""

import json
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torchrec.distributed.train_pipeline  # noqa: F401

from rec_spark.training.fit import fit
from rec_spark.training.job import JOB, Job
from rec_spark.training.module import TrainingModule
from rec_spark.training.rank import free_port as free_port
from rec_spark.training.recommenders import sharding
from tests.ranks import recorded_exchanges
from tests.simulated_gpu import simulated_gpu

RANKS = 3


def fit_recording_steps(run, *, gpu_count):
    """Train on the simulated GPU, and write what happened from the end of each step to the end of the next."""
    with simulated_gpu(gpu_count=gpu_count) as gpu, recorded_exchanges() as exchanges:
        steps, events = {}, {"waits": gpu.waits, "milestones": gpu.milestones, "exchanges": exchanges}

        def record(name):
            steps[name] = {kind: happened[:] for kind, happened in events.items()}
            for happened in events.values():
                happened.clear()

        with mock.patch.multiple(
            TrainingModule,
            on_train_batch_end=lambda module, *_: record(module.global_step),
            on_validation_end=lambda module: record("validation"),
        ):
            fit(str(run))
    (run / f"steps-{os.environ['RANK']}.json").write_text(json.dumps(steps))


def main(rank, port, runs):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for run in runs:
        # On the driver a rank sees all the GPUs. On an executor it is a node of its own, with one.
        local_ranks = RANKS if "driver" in run.name else 1
        node, local_rank = divmod(rank, local_ranks)
        os.environ.update(LOCAL_WORLD_SIZE=str(local_ranks), LOCAL_RANK=str(local_rank), GROUP_RANK=str(node))
        with ExitStack() as stack:
            if rank:
                stack.enter_context(
                    mock.patch.object(sharding, "_plan", side_effect=AssertionError("only rank 0 plans"))
                )
            if Job.read(str(run / JOB)).train.accelerator == "gpu":
                fit_recording_steps(run, gpu_count=local_ranks)
            else:
                fit(str(run))
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        main, (free_port(), list(map(Path, sys.argv[1:]))), RANKS, start_method="fork"
    )
