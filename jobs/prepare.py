"""The `prepare` stage for spark-submit. It takes the arguments of `rec-spark prepare`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
