"""A model whose last rank gets `kill -9` at the moment that the variable DOOM names."""

import os
import signal

from rec_spark.models.wide_deep import WideDeep
from rec_spark.training import shards

MOMENT, _, COUNT = os.environ.get("DOOM", "").partition(":")
passed = []


def reach(moment):
    if moment == MOMENT and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        passed.append(moment)
        if len(passed) == int(COUNT):
            os.kill(os.getpid(), signal.SIGKILL)


class Doomed(WideDeep):
    def forward(self, embeddings, numeric):
        if self.training:
            reach("step")
        return super().forward(embeddings, numeric)


def write_tile_then_reach(*arguments, write=shards.write_tile, **options):
    write(*arguments, **options)
    reach("tile")


if MOMENT == "tile":
    shards.write_tile = write_tile_then_reach
