"""A rank's entry point. It is started by `launch`, or by `torchrun --module rec_spark.training.rank RUN`."""

import ctypes
import os
import signal
import socket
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
    """Be one rank of the job in the folder `run`. The launcher must have set the variables that torchrun does.

    It returns nothing, since under TorchDistributor all local ranks would pickle that into one file.
    """
    try:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            die_with_parent()
            # A rank that torchrun has forked has its handler, which would never run while the rank waits for a peer.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        import_torchmetrics()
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


def only_rank_variables() -> dict[str, str]:
    """Return the environment variables that torchrun would give a job's only rank."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    return ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def import_torchmetrics() -> None:
    """Import torchmetrics, as Lightning will, but without the seconds that it spends on transformers for BERTScore."""
    if "transformers" in sys.modules:
        return
    sys.modules["transformers"] = None  # type: ignore[assignment]
    try:
        import torchmetrics  # noqa: F401
    finally:
        del sys.modules["transformers"]


def die_with_parent() -> None:
    """Have the kernel kill this process if its launcher is killed, as Spark does. An orphan would hold its GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main(storage.absolute(sys.argv[1]))
