"""The `tune` stage for spark-submit. It takes the arguments of `rec-spark tune`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))
