"""`rec-spark run`, which gets `kill -9` in one stage: after its outputs are written, and before its manifest is."""

import os
import signal
import sys

from rec_spark import Pipeline
from rec_spark.stages import runs
from rec_spark.workspace.context import Context
from tests.ranks import launch_here


def record_or_die(context, manifest, record=Context.write_manifest):
    if sys.argv[2] == manifest.STAGE:
        os.kill(os.getpid(), signal.SIGKILL)
    return record(context, manifest)


if __name__ == "__main__":
    Context.write_manifest, runs.launch = record_or_die, launch_here
    Pipeline.from_yaml(sys.argv[1]).run()
