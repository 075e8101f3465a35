"""A local Spark Connect server, and a client with the limits of Databricks's serverless compute."""

import shlex
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from pyspark.errors import AnalysisException

from rec_spark.lake.session import get_session, submit_flags
from rec_spark.training.rank import free_port
from tests.commands import BIN, serving

ALLOWED_SETTINGS = {
    "spark.databricks.execution.timeout",
    "spark.sql.ansi.enabled",
    "spark.sql.files.maxPartitionBytes",
    "spark.sql.legacy.timeParserPolicy",
    "spark.sql.session.timeZone",
    "spark.sql.shuffle.partitions",
    # Apache's client reads this one for itself.
    "spark.python.sql.dataFrameDebugging.enabled",
}


def _for_allowed_settings(method):
    def guarded(conf, key, *arguments):
        if key not in ALLOWED_SETTINGS:
            raise AnalysisException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")
        return method(conf, key, *arguments)

    return guarded


def _refuse(*_, **__):
    raise AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] This is not supported on serverless compute.")


@contextmanager
def serverless_session(folder):
    """Yield the session, and a mapping that gets each Python worker's peak resident megabytes."""
    from pyspark.sql.connect.conf import RuntimeConf
    from pyspark.sql.connect.dataframe import DataFrame

    port = free_port()
    settings = ["spark.connect.grpc.binding.address=127.0.0.1", f"spark.connect.grpc.binding.port={port}"]
    flags = [part for setting in [*settings, "spark.log.level=OFF"] for part in ("--conf", setting)]
    server = ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "--master", "local[2]"]
    command = [BIN / "spark-submit", *server, *shlex.split(submit_flags()), *flags, "spark-internal"]
    with serving(*command, port=port, cwd=folder) as process, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_REMOTE", f"sc://127.0.0.1:{port}")
        patch.setenv("DATABRICKS_RUNTIME_VERSION", "client.6.0")
        patch.setattr("pyspark.__version__", "4.3.0.dev0")
        for name in ("get", "set", "unset"):
            patch.setattr(RuntimeConf, name, _for_allowed_settings(getattr(RuntimeConf, name)))
        for name in ("cache", "persist", "checkpoint", "localCheckpoint"):
            patch.setattr(DataFrame, name, _refuse)
        spark = get_session()
        with _peaks_of_workers(process.pid) as peaks:
            yield spark, peaks
        spark.stop()


@contextmanager
def _peaks_of_workers(server):
    peaks, ended = {}, threading.Event()

    def watch():
        while not ended.wait(0.5):
            for process in psutil.Process(server).children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):
                    if "pyspark.daemon" in process.parent().cmdline():
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) // 1024

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        ended.set()
        thread.join()
