"""A model whose last rank gets `kill -9` at the moment that the variable DOOM names, or whose ranks hang."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

from rec_spark.models.wide_deep import WideDeep
from rec_spark.training import shards

MOMENT, _, COUNT = os.environ.get("DOOM", "").partition(":")
passed = []


def reach(moment):
    if moment == MOMENT and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        passed.append(moment)
        if len(passed) == int(COUNT):
            os.kill(os.getpid(), signal.SIGKILL)


def wait_for_checkpoint():
    for thread in threading.enumerate():
        if thread.name.startswith("checkpoint"):
            thread.join()


def hang_or_fail():
    """Wait in C, where no Python handler runs, as a rank does in CUDA. Under `fail`, the last rank raises instead."""
    Path(COUNT, f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))
    if MOMENT == "fail" and os.environ["RANK"] == "1":
        while not Path(COUNT, "pid-0").exists():
            time.sleep(0.05)
        raise ValueError("the true cause")
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


class Doomed(WideDeep):
    def forward(self, embeddings, numeric):
        if self.training:
            if MOMENT:
                # Which checkpoints a killed run leaves must not depend on the disk's speed.
                wait_for_checkpoint()
            reach("step")
            if MOMENT in ("fail", "hang"):
                hang_or_fail()
        return super().forward(embeddings, numeric)


def write_tile_then_reach(*arguments, write=shards.write_tile, **options):
    write(*arguments, **options)
    reach("tile")


if MOMENT == "tile":
    shards.write_tile = write_tile_then_reach
