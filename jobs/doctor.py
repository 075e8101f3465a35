"""The checks and the self-test for spark-submit. It takes the arguments of `rec-spark doctor`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
