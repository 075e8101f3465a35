"""The `train` stage for spark-submit. It takes the arguments of `rec-spark train`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
