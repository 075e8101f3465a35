"""The `audience` command for spark-submit. It takes the arguments of `rec-spark audience`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["audience", *sys.argv[1:]]))
