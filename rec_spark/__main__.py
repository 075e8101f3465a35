import sys

from rec_spark.cli import main

sys.exit(main())
