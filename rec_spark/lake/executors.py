"""Check that a cluster's executors have rec_spark, and share the workspace with the driver."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.session import is_connect

_MOST_TASKS = 64
_SECONDS_FOR_MARKER = 5
_SHARE_IT = "Set `workspace` to a place that every host shares: a volume, an object store or a network file system."


@dataclass(frozen=True)
class ExecutorReport:
    host: str
    fault: str | None
    versions: dict[str, str]


def probe_executors(spark: SparkSession, folder: str, *, slots: int | None = None) -> list[ExecutorReport]:
    """Have tasks read a file in `folder` and write another. With `slots`, that many run at once, on every executor."""
    probe_folder = storage.join(folder, f"probe-{uuid.uuid4().hex[:12]}")
    marker = storage.join(probe_folder, "driver")

    # Spark sends this function by value, and it names no module of ours, so it also runs where rec_spark is missing.
    def probe(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        import socket

        (task,) = (number for batch in batches for number in batch["id"].to_pylist())
        fault, versions = None, {}
        try:
            from rec_spark import installation, storage

            versions = dict(installation.installed_versions())
            # A mounted store may show one host's new file to another a moment later.
            deadline = time.monotonic() + _SECONDS_FOR_MARKER
            while not storage.exists(marker) and time.monotonic() < deadline:
                time.sleep(0.2)
            storage.read_bytes(marker)
            storage.open_file(storage.join(probe_folder, str(task)), "wb").close()
        except ImportError as error:
            fault = f"cannot import rec_spark ({error}). Install it on the executors too."
        except FileNotFoundError:
            fault = f"does not see the files that the driver writes there. {_SHARE_IT}"
        except Exception as error:
            fault = f"cannot read and write there ({type(error).__name__}: {error}). {_SHARE_IT}"
        report = {"host": socket.gethostname(), "fault": fault, "versions": versions}
        yield pa.record_batch([[json.dumps(report, default=str)]], ["report"])

    task_count = slots or (2 if is_connect(spark) else min(spark.sparkContext.defaultParallelism, _MOST_TASKS))
    storage.open_file(marker, "wb").close()
    try:
        tasks = spark.range(task_count, numPartitions=task_count)
        rows = tasks.mapInArrow(probe, "report string", barrier=slots is not None).collect()
    finally:
        storage.remove(probe_folder)
    return [ExecutorReport(**json.loads(row["report"])) for row in rows]


def require_shared(workspace: str, reports: list[ExecutorReport]) -> None:
    if faulty := [report for report in reports if report.fault]:
        hosts = listing(sorted({report.host for report in faulty}), most=5)
        raise RecSparkError(f"The workspace is {workspace}, but an executor on {hosts} {faulty[0].fault}")
