"""The `clean` command for spark-submit. It takes the arguments of `rec-spark clean`."""

import sys

from rec_spark.cli import main

if __name__ == "__main__":
    sys.exit(main(["clean", *sys.argv[1:]]))
