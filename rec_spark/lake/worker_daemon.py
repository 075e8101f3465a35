"""The parent of a local session's Python workers: PySpark's own daemon, with less to do before each task."""

import sys
import zipimport


def main() -> None:
    # Before each task, PySpark has Python list every archive on the path again, though none of them can change.
    zipimport.zipimporter.invalidate_caches = lambda self: None  # type: ignore[method-assign]
    # Spark puts its zipped copy of PySpark first, which has no bytecode. The installed package is the same code.
    sys.path.sort(key=lambda entry: entry.endswith((".zip", ".jar")))
    from pyspark.daemon import manager

    manager()


if __name__ == "__main__":
    main()
