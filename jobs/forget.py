"""The `forget` command for spark-submit. It takes the arguments of `rec-spark forget`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["forget", *sys.argv[1:]]))
