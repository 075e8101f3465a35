"""Get a Spark session: the active one, the one that spark-submit set up, or a new local one with Delta."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache

import pyspark
from filelock import FileLock
from packaging.version import Version
from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.installation import DELTA_FOR_SPARK, installed_versions, is_on_databricks, spark_release
from rec_spark.lake.local_jvm import JAVA_OPTIONS, PACKAGES, LocalJvm
from rec_spark.lake.object_stores import object_store_settings
from rec_spark.lake.settings import setting
from rec_spark.lake.spark_versions import scala_version
from rec_spark.lake.streams import is_topic, kafka_package
from rec_spark.machine import usable_cores, usable_memory
from rec_spark.terminal import warn

_EXTENSIONS = "spark.sql.extensions"
DELTA_SETTINGS = {
    _EXTENSIONS: "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
_TIME_SETTINGS = {
    # Days, and so a row's split, must not depend on where the job runs.
    "spark.sql.session.timeZone": "UTC",
}
_LOCAL_FOLDER = "spark.local.dir"
_NEWEST_TESTED = list(DELTA_FOR_SPARK)[-1]
_SPEED_SETTINGS = {
    # The JVM never compiles a method above 8,000 bytes, which the code for a whole stage of wide rows would be.
    "spark.sql.codegen.hugeMethodLimit": "8000",
    # A Python worker's arrays would otherwise go back to the kernel after each batch, and be faulted in again.
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(2**25),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(2**27),
    "spark.executorEnv.GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_JAVA_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions -XX:+UseTransparentHugePages "
    # Spark checks for nulls and stays within bounds itself, so Arrow need not do so for every value.
    "-Darrow.enable_unsafe_memory_access=true -Darrow.enable_null_check_for_get=false"
)
# The optimizing compiler takes more time than it saves, until a job has run for minutes.
_SMALL_JOB_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m"
_SMALL_JOB_SETTINGS = {
    JAVA_OPTIONS: f"{_JAVA_OPTIONS} {_SMALL_JOB_JAVA_OPTIONS}",
}
_job_settings: dict[str, str] = {}


def delta_package() -> str:
    """Return the Maven coordinates of the Delta JAR for the running Spark, which need not be the one that pip knows."""
    release = spark_release(pyspark.__version__)
    delta = Version(DELTA_FOR_SPARK.get(release) or DELTA_FOR_SPARK[_NEWEST_TESTED])
    # A program that imports `delta` needs the JAR of that version.
    if (installed := installed_versions().get("delta-spark", delta)).major == delta.major:
        delta = max(delta, installed)
    spark_suffix = f"_{release}" if delta >= Version("4.1") else ""
    return f"io.delta:delta-spark{spark_suffix}_{scala_version(release)}:{delta}"


def submit_flags() -> str:
    conf_flags = [f"--conf {key}={value}" for key, value in DELTA_SETTINGS.items()]
    return " ".join([f"--packages {delta_package()}", *conf_flags])


def get_session(*, verbose: bool = False, paths: Iterable[str] = ()) -> SparkSession:
    """Return the active session, or start one. A new local session is set up to reach `paths`."""
    # The client must not be too old either. It may be newer than its server, as those of Databricks are.
    spark_release(pyspark.__version__)
    spark = _active_or_new_session(verbose=verbose, paths=paths)
    _check_version(spark.version)
    return spark


@cache
def _check_version(spark_version: str) -> None:
    if spark_release(spark_version) not in DELTA_FOR_SPARK:
        warn(f"rec_spark has been tested with Spark up to {_NEWEST_TESTED}, and this is {spark_version}.")


def _active_or_new_session(*, verbose: bool, paths: Iterable[str]) -> SparkSession:
    spark = SparkSession.getActiveSession()
    if spark is None and ("SPARK_REMOTE" in os.environ or is_on_databricks()):
        spark = SparkSession.builder.getOrCreate()
    if spark is None and "PYSPARK_GATEWAY_PORT" in os.environ:
        # spark-submit has started the JVM, so it is too late to choose a master, memory or JARs.
        pyspark.SparkContext._ensure_initialized()
        _require_delta(DELTA_SETTINGS[_EXTENSIONS])
        return _start(settings_to_add(dict(pyspark.SparkConf().getAll()), verbose=verbose))
    if spark is None:
        paths = list(paths)
        settings = object_store_settings(paths)
        if any(map(is_topic, paths)):
            settings[PACKAGES] = ",".join(filter(None, [settings.get(PACKAGES), kafka_package()]))
        return local_session(verbose=verbose, settings=settings)
    if not (is_connect(spark) or is_on_databricks()):
        _require_delta(setting(spark, _EXTENSIONS))
    return spark


def expect_small_job() -> None:
    """Have a local session that this process starts later trade its speed on many rows for a quick start."""
    _job_settings.update(_SMALL_JOB_SETTINGS)


def would_start_local_session() -> bool:
    has_other_spark = is_on_databricks() or {"SPARK_REMOTE", "PYSPARK_GATEWAY_PORT"} & os.environ.keys()
    return not has_other_spark and SparkSession.getActiveSession() is None


def settings_to_add(submitted: Mapping[str, str], *, verbose: bool) -> dict[str, str]:
    """Return what to add to the settings that spark-submit was given. None of those is replaced."""
    defaults = DELTA_SETTINGS | _TIME_SETTINGS | _SPEED_SETTINGS | ({} if verbose else {"spark.log.level": "OFF"})
    if submitted.get("spark.master", "").partition("[")[0] == "local":
        defaults[_LOCAL_FOLDER] = _private_folder()
    settings = {key: value for key, value in defaults.items() if key not in submitted}
    extensions = [name.strip() for name in submitted.get(_EXTENSIONS, "").split(",") if name.strip()]
    return settings | {_EXTENSIONS: ",".join(dict.fromkeys([*extensions, DELTA_SETTINGS[_EXTENSIONS]]))}


def local_session(*, verbose: bool = False, settings: dict[str, str] | None = None) -> SparkSession:
    """Start a session on this machine's cores. The first one ever started fetches Delta's JARs from Maven."""
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    cores = usable_cores()
    memory_mb = min(1024 + 768 * (os.cpu_count() or 1), usable_memory() // 2**21)
    all_settings = {
        **DELTA_SETTINGS,
        **_TIME_SETTINGS,
        **_SPEED_SETTINGS,
        "spark.master": f"local[{cores}]",
        _LOCAL_FOLDER: _private_folder(),
        "spark.app.name": "rec_spark",
        "spark.driver.memory": f"{memory_mb}m",
        JAVA_OPTIONS: _JAVA_OPTIONS,
        # Parquet fills this much of a dictionary before it gives up on a column of rare ids.
        "spark.hadoop.parquet.dictionary.page.size": str(2**17),
        "spark.log.level": "WARN" if verbose else "OFF",
        "spark.python.daemon.module": "rec_spark.lake.worker_daemon",
        # With one user, no session's classes need a loader of their own, through which every task would look.
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        # The defaults suit a cluster, and on one machine spend seconds on empty tasks.
        "spark.sql.shuffle.partitions": str(2 * cores),
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": str(2 * cores),
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        **_job_settings,
        **(settings or {}),
    }
    all_settings[PACKAGES] = ",".join(filter(None, [delta_package(), all_settings.get(PACKAGES)]))
    jvm = LocalJvm(all_settings)
    all_settings = jvm.settings()
    # Two sessions that fetch JARs at once spoil each other's downloads.
    lock = FileLock(storage.host_cache() / "session.lock") if PACKAGES in all_settings else nullcontext()
    with lock, tempfile.TemporaryFile() as log:
        try:
            with nullcontext() if verbose else _output_to(log.fileno()):
                spark = _start(all_settings)
        except Exception as error:
            log.seek(0)
            lines = [line for line in log.read().decode(errors="replace").splitlines() if not line.startswith("\tat ")]
            cause = (lines or [str(error)])[-1].strip()[:300]
            raise RecSparkError(f"Spark did not start: {cause}\nRun `rec-spark doctor`.") from error
    jvm.record(spark)
    return spark


def _private_folder() -> str:
    """Return a folder for Spark's shuffle files, which hold rows, and which Spark itself lets every user read."""
    folder = storage.host_cache() / "spark"
    folder.mkdir(mode=0o700, exist_ok=True)
    return str(folder)


def _start(settings: dict[str, str]) -> SparkSession:
    """Start a session, and keep any SIGINT (Ctrl-C) handler that the program has set.

    A SparkContext installs a handler, which calls the JVM from within the interrupted call, and fails there.
    """
    handler = signal.getsignal(signal.SIGINT)
    pyspark.SparkContext.getOrCreate(pyspark.SparkConf().setAll(list(settings.items())))
    if callable(handler) and handler not in (signal.default_int_handler, signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, handler)
    return SparkSession.builder.config(map=dict(settings)).getOrCreate()


def is_local(spark: SparkSession) -> bool:
    """Whether Spark's tasks run on this machine. Those of a Spark Connect server may not, whatever its master."""
    return not is_connect(spark) and setting(spark, "spark.master").partition("[")[0] == "local"


def is_connect(spark: object) -> bool:
    return ".connect." in type(spark).__module__


@contextmanager
def checkpoints_in(spark: SparkSession, folder: str) -> Iterator[None]:
    """Set Spark's checkpoint folder for this block, unless it has one.

    Without checkpoints, an iterative fit's lineage grows until the JVM's stack overflows.
    """
    if is_connect(spark) or spark.sparkContext.getCheckpointDir():
        yield
        return
    spark.sparkContext.setCheckpointDir(storage.for_spark(folder))
    try:
        yield
    finally:
        spark.sparkContext._jsc.sc().setCheckpointDir(None)


def _require_delta(extensions: str) -> None:
    extension = DELTA_SETTINGS[_EXTENSIONS]
    loader = pyspark.SparkContext._jvm.Thread.currentThread().getContextClassLoader()  # type: ignore[union-attr]
    has_jar = loader.getResource(extension.replace(".", "/") + ".class") is not None
    if not has_jar or extension not in extensions:
        raise RecSparkError(
            f"This Spark session has no Delta Lake. Pass these flags to spark-submit or pyspark:\n  {submit_flags()}"
        )


@contextmanager
def _output_to(descriptor: int) -> Iterator[None]:
    """Redirect stdout and stderr. A JVM that starts in this block keeps writing to `descriptor` afterwards."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        for stream in saved:
            os.dup2(descriptor, stream)
        yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)
