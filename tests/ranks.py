"""More rows and more ways to run a job than `rec_spark.testing` has."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import numpy as np
import torch

from rec_spark.features import layout
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import WEIGHT
from rec_spark.testing.jobs import train_here
from rec_spark.testing.rows import FEATURES, random_rows
from rec_spark.training.events import take_events
from rec_spark.training.rank import free_port as free_port

WITH_HISTORY = FEATURES.model_copy(update={"ids": (*FEATURES.ids, FEATURES.ids[1].as_history())})
RETRIEVER = {
    "type": "two_tower",
    "loss": "softmax",
    "dim": 8,
    "query": ["user", "history"],
    "candidate": ["item", "tags"],
}


def weighted_rows(features, rows, *, seed=0):
    """Random rows with weights of 0, 1 and 2."""
    weights = np.random.default_rng([seed, 1]).integers(3, size=rows).astype(np.float32)
    return random_rows(features, rows, seed=seed) | {WEIGHT: weights}


def implicit_rows(features, rows, *, seed=0):
    """Weighted rows for a softmax, with a made-up share for each item, which is the second feature."""
    encoded = weighted_rows(features, rows, seed=seed)
    return encoded | {ITEM_SHARE: (0.3 / encoded[layout.ids_column(1)]).astype(np.float32)}


def launch_here(run, placement, *, record, verbose=False):
    outcome = train_here(run)
    for events in take_events(run):
        record(events)
    return outcome


def torchrun(ranks, module, *arguments, check=True):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "--module", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def measurements(run, name):
    """The (step, value) pairs that a run has reported under `name`."""
    from rec_spark.training.events import Events

    files = sorted(Path(run, "events").glob("*.json"))
    reported = [measurement for file in files for measurement in Events.read(str(file)).measurements]
    return [(measurement.step, measurement.values[name]) for measurement in reported if name in measurement.values]


@contextmanager
def recorded_exchanges():
    """Yield a list that gets the type and the number of the elements that this rank sends in each all-to-all."""
    exchanges, all_to_all = [], torch.distributed.all_to_all_single

    def record(output, input, *arguments, **options):
        exchanges.append((str(input.dtype).removeprefix("torch."), input.numel()))
        return all_to_all(output, input, *arguments, **options)

    with mock.patch.object(torch.distributed, "all_to_all_single", record):
        yield exchanges


def ready_learner(job):
    """Do for a learner what Lightning and the strategy do before the first step. It needs a process group."""
    from rec_spark.training.hosts import detect_hardware
    from rec_spark.training.strategy import shard_module

    learner, device = resolve_name(job.learner)(job), torch.device("cpu")
    learner.configure(device, detect_hardware(device))
    shard_module(learner, device, learner.sharding_plan)
    learner.initialize()
    return learner
