"""The `evaluate` stage for spark-submit. It takes the arguments of `rec-spark evaluate`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
