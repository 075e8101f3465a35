"""The `complete` command for spark-submit. It takes the arguments of `rec-spark complete`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["complete", *sys.argv[1:]]))
