"""A rank's entry point. TorchDistributor calls `main`; so does `torchrun --module rec_spark.training.rank RUN`."""

import os
import sys
import time
import traceback

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.training.job import FAILURES, Failure


def main(run: str) -> None:
    """Train the job in the folder `run`. It returns nothing: all local ranks would pickle that into one file."""
    try:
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


if __name__ == "__main__":
    main(storage.absolute(sys.argv[1]))
