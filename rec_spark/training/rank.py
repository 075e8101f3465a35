"""A rank's entry point. It is started by TorchDistributor, or by `torchrun --module rec_spark.training.rank RUN`."""

import ctypes
import os
import signal
import sys
import time
import traceback

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.machine import THREADS
from rec_spark.training.job import FAILURES, Failure

_PR_SET_PDEATHSIG = 1


def launched(run: str, threads: str | None) -> None:
    """`threads` is the user's own OMP_NUM_THREADS. Where they have set none, torchrun and Spark set it to 1."""
    os.environ.pop(THREADS, None)
    if threads:
        os.environ[THREADS] = threads
    main(run)


def main(run: str) -> None:
    """Train the job in the folder `run`. It returns nothing: all local ranks would pickle that into one file."""
    try:
        _die_with_launcher()
        # The driver imports this module to name it, and may be unable to import TorchRec.
        import torch.distributed

        from rec_spark.training.fit import fit

        fit(run)
        torch.distributed.destroy_process_group()
    except Exception as error:
        rank = int(os.environ.get("RANK", 0))
        message = str(error) if isinstance(error, RecSparkError) else f"{type(error).__name__}: {error}"
        failure = Failure(rank=rank, time=time.time(), message=message, trace=traceback.format_exc())
        failure.write(storage.join(run, FAILURES, f"rank-{rank}.json"))
        raise


def _die_with_launcher() -> None:
    """Have the kernel kill this rank if torchrun is killed, as Spark does to it. An orphan would hold its GPU."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main(storage.absolute(sys.argv[1]))
