"""The `similar` command for spark-submit. It takes the arguments of `rec-spark similar`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["similar", *sys.argv[1:]]))
