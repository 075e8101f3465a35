"""The `outcomes` command for spark-submit. It takes the arguments of `rec-spark outcomes`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["outcomes", *sys.argv[1:]]))
