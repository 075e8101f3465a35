"""The `score` stage for spark-submit. It takes the arguments of `rec-spark score`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["score", *sys.argv[1:]]))
