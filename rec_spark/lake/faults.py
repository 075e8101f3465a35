"""Spark's failures as short messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from rec_spark.errors import RecSparkError

PIN_AGAIN = (
    "Run `rec-spark ingest` to read the source as it is now, with no data.version that has been vacuumed, "
    "and then run this again."
)
_MISSING_FILE = re.compile(r"(?:FILE_NOT_EXIST\][^\n]*? file|FileNotFoundException: File) (\S*/[^\n]*?\.parquet)")


@contextmanager
def short_spark_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        text = str(error)
        # Our own error, raised in a worker, comes back inside a traceback.
        if ours := re.search(r"rec_spark\.errors\.RecSparkError: (.*)", text):
            raise RecSparkError(ours[1]) from error
        if missing := _MISSING_FILE.search(text):
            raise RecSparkError(
                f"The file {missing[1]} is gone, as happens when a Delta table is vacuumed after its version was "
                f"pinned. {PIN_AGAIN}"
            ) from error
        raise RecSparkError(f"Spark failed while {doing}: {_root_cause(text)}") from error


def _root_cause(text: str) -> str:
    in_python = re.findall(r"^\w[\w.]*(?:Error|Exception): .*", text, re.MULTILINE) if "Traceback" in text else []
    in_java = re.findall(r"^(?:Caused by)?: (?:[\w$]+\.)*(.*)", text, re.MULTILINE)
    cause = (in_python[:1] or in_java[-1:] or text.strip().splitlines() or [""])[0]
    return re.sub(r" ?SQLSTATE.*", "", cause)[:600]
