"""The `register` stage for spark-submit. It takes the arguments of `rec-spark register`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["register", *sys.argv[1:]]))
