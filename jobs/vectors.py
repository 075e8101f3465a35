"""The `vectors` command for spark-submit. It takes the arguments of `rec-spark vectors`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["vectors", *sys.argv[1:]]))
