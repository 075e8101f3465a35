"""The `promote` command for spark-submit. It takes the arguments of `rec-spark promote`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["promote", *sys.argv[1:]]))
