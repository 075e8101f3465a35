"""The `recommend` stage for spark-submit. It takes the arguments of `rec-spark recommend`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["recommend", *sys.argv[1:]]))
