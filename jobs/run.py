"""The `run` command for spark-submit. It takes the arguments of `rec-spark run`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
