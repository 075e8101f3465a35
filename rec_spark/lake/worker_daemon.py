"""The parent of a local session's Python workers: PySpark's own daemon, with less to do before each task."""

import gc
import sys
import zipimport


def main() -> None:
    # Before each task, PySpark has Python list every archive on the path again, though none of them can change.
    zipimport.zipimporter.invalidate_caches = lambda self: None  # type: ignore[method-assign]
    # Spark puts its zipped copy of PySpark first, which has no bytecode. The installed package is the same code.
    sys.path.sort(key=lambda entry: entry.endswith((".zip", ".jar")))
    # Every worker needs these, and inherits them if they are imported before it is forked.
    gc.disable()
    import pandas  # noqa: F401
    import pyarrow.compute
    import pyarrow.parquet  # noqa: F401
    from pyspark.daemon import manager

    import rec_spark.lake.data_files  # noqa: F401

    # PySpark collects garbage after each task, and need not visit the modules' objects each time.
    gc.freeze()
    gc.enable()
    manager()


if __name__ == "__main__":
    main()
