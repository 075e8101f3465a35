"""The `refresh` command for spark-submit. It takes the arguments of `rec-spark refresh`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["refresh", *sys.argv[1:]]))
