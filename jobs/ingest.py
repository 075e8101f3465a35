"""The `ingest` stage for spark-submit. It takes the arguments of `rec-spark ingest`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["ingest", *sys.argv[1:]]))
