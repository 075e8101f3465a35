"""The `forecast` stage for spark-submit. It takes the arguments of `rec-spark forecast`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["forecast", *sys.argv[1:]]))
