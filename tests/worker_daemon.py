"""The product's parent of Spark's workers, with the large libraries loaded.

Spark ends a worker that fails or stays idle, as many do in the tests, and each new one would import these again.
"""

import gc

import pandas  # noqa: F401
import pyarrow.compute  # noqa: F401
import torch  # noqa: F401

from rec_spark.lake.worker_daemon import main

if __name__ == "__main__":
    # A worker collects its garbage after each task, and need not look through these modules.
    gc.freeze()
    main()
