"""The product's parent of Spark's workers, with torch loaded.

Spark ends a worker that fails or stays idle, as many do in the tests, and each new one would import torch again.
"""

import torch  # noqa: F401

from rec_spark.lake.worker_daemon import main

if __name__ == "__main__":
    main()
