"""The `stream` command for spark-submit. It takes the arguments of `rec-spark stream`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["stream", *sys.argv[1:]]))
