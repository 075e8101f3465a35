"""Turn Spark's exceptions into short messages."""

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
_DAMAGED_FILE = re.compile(r"(?:FAILED_READ_FILE[\w.]*|CANNOT_READ_FILE_FOOTER)\][^\n]*? file:? (\S+?)\.? ")


@contextmanager
def short_spark_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        text = str(error)
        # Our own error, raised in a worker, comes back inside a traceback.
        if our_error := re.search(r"rec_spark\.errors\.RecSparkError: (.*)", text):
            raise RecSparkError(our_error[1]) from error
        if missing := _MISSING_FILE.search(text):
            raise RecSparkError(
                f"The file {missing[1]} is gone, as happens when a Delta table is vacuumed after its version was "
                f"pinned. {PIN_AGAIN}"
            ) from error
        if damaged := _DAMAGED_FILE.search(text):
            raise RecSparkError(
                f"The file {damaged[1]} is damaged, or is not in the format that its name or data.format gives: "
                f"{root_cause(text)}"
            ) from error
        raise RecSparkError(f"Spark failed while {doing}: {root_cause(text)}") from error


def is_missing_file(error: Exception) -> bool:
    return _MISSING_FILE.search(str(error)) is not None


def root_cause(text: str) -> str:
    python_errors = re.findall(r"^\w[\w.]*(?:Error|Exception): .*", text, re.MULTILINE)
    java_causes = re.findall(r"^(?:Caused by)?: (?:[\w$]+\.)*(.*)", text, re.MULTILINE)
    if python_errors and "Traceback" in text:
        cause = python_errors[0]
    elif java_causes:
        cause = java_causes[-1]
    else:
        cause = next(iter(text.strip().splitlines()), "")
    return re.sub(r"\[[A-Z_.]+\] | ?SQLSTATE.*", "", cause)[:600]
