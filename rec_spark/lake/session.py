"""Get a Spark session: the active one, the one that spark-submit set up, or a new local one with Delta."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path

import psutil
import pyspark
from filelock import FileLock
from packaging.version import Version
from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.errors import RecSparkError

_EXTENSIONS = "spark.sql.extensions"
DELTA_SETTINGS = {
    _EXTENSIONS: "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
# The code that Spark generates for a wide row is larger than the JVM will JIT-compile by default.
_JAVA_OPTIONS = "-XX:+IgnoreUnrecognizedVMOptions -XX:-DontCompileHugeMethods -XX:+UseTransparentHugePages"


def delta_package() -> str:
    """Return the Maven coordinates of the Delta JAR that suits the installed pyspark and delta-spark."""
    delta, spark = Version(version("delta-spark")), Version(version("pyspark"))
    spark_suffix = f"_{spark.major}.{spark.minor}" if delta >= Version("4.1") else ""
    return f"io.delta:delta-spark{spark_suffix}_2.13:{delta}"


def submit_flags() -> str:
    conf_flags = [f"--conf {key}={value}" for key, value in DELTA_SETTINGS.items()]
    return " ".join([f"--packages {delta_package()}", *conf_flags])


def get_session(*, verbose: bool = False, paths: Iterable[str] = ()) -> SparkSession:
    """Return the active session, or start one. A new local session is set up to reach `paths`."""
    spark = SparkSession.getActiveSession()
    if spark is None and ("SPARK_REMOTE" in os.environ or "DATABRICKS_RUNTIME_VERSION" in os.environ):
        spark = SparkSession.builder.getOrCreate()
    if spark is None and "PYSPARK_GATEWAY_PORT" in os.environ:
        # spark-submit has started the JVM, so it is too late to choose a master, memory or JARs.
        pyspark.SparkContext._ensure_initialized()
        _require_delta(DELTA_SETTINGS[_EXTENSIONS])
        quiet = {} if verbose else {"spark.log.level": "OFF"}
        return _start({**DELTA_SETTINGS, **quiet})
    if spark is None:
        on_s3 = any(path.startswith(("s3://", "s3a://")) for path in paths)
        return local_session(verbose=verbose, settings=_s3_settings() if on_s3 else None)
    if not is_connect(spark) and "DATABRICKS_RUNTIME_VERSION" not in os.environ:
        _require_delta(spark.conf.get(_EXTENSIONS, "") or "")
    return spark


def local_session(*, verbose: bool = False, settings: dict[str, str] | None = None) -> SparkSession:
    """Start a session on this machine's cores. The first one ever started fetches Delta's JARs from Maven."""
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    cores = os.cpu_count() or 1
    memory_mb = min(1024 + 768 * cores, psutil.virtual_memory().total // 2**21)
    all_settings = {
        **DELTA_SETTINGS,
        "spark.master": "local[*]",
        "spark.app.name": "rec_spark",
        "spark.jars.packages": delta_package(),
        "spark.driver.memory": f"{memory_mb}m",
        "spark.driver.defaultJavaOptions": _JAVA_OPTIONS,
        # Parquet fills this much of a dictionary before it gives up on a column of rare ids.
        "spark.hadoop.parquet.dictionary.page.size": str(2**17),
        "spark.log.level": "WARN" if verbose else "OFF",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.session.timeZone": "UTC",
        # pandas writes times in nanoseconds, which Spark otherwise refuses to read.
        "spark.sql.legacy.parquet.nanosAsLong": "true",
        # The defaults suit a cluster, and on one machine spend seconds on empty tasks.
        "spark.sql.shuffle.partitions": str(2 * cores),
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": str(2 * cores),
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        **(settings or {}),
    }
    # Two sessions that fetch JARs at once spoil each other's downloads.
    with FileLock(storage.host_cache() / "session.lock"), tempfile.TemporaryFile() as log:
        try:
            with nullcontext() if verbose else _output_to(log.fileno()):
                return _start(all_settings)
        except Exception as error:
            log.seek(0)
            lines = [line for line in log.read().decode(errors="replace").splitlines() if not line.startswith("\tat ")]
            cause = (lines or [str(error)])[-1].strip()[:300]
            raise RecSparkError(f"Spark did not start: {cause}\nRun `rec-spark doctor`.") from error


def _start(settings: dict[str, str]) -> SparkSession:
    """Start a session, and keep any SIGINT (Ctrl-C) handler that the program has set.

    A SparkContext installs a handler, which calls the JVM from within the interrupted call, and fails there.
    """
    handler = signal.getsignal(signal.SIGINT)
    pyspark.SparkContext.getOrCreate(pyspark.SparkConf().setAll(list(settings.items())))
    if callable(handler) and handler not in (signal.default_int_handler, signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, handler)
    return SparkSession.builder.config(map=dict(settings)).getOrCreate()


def _s3_settings() -> dict[str, str]:
    """Give Hadoop's S3 client the endpoint and region from AWS's environment variables. It reads the keys itself."""
    jar = next(Path(pyspark.__file__).parent.glob("jars/hadoop-client-api-*.jar"))
    hadoop_version = jar.stem.rpartition("-")[2]
    settings = {
        "spark.jars.packages": f"{delta_package()},org.apache.hadoop:hadoop-aws:{hadoop_version}",
        "spark.hadoop.fs.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem",
    }
    if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
        settings |= {"spark.hadoop.fs.s3a.endpoint": endpoint, "spark.hadoop.fs.s3a.path.style.access": "true"}
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        settings["spark.hadoop.fs.s3a.endpoint.region"] = region
    return settings


def is_local(spark: SparkSession) -> bool:
    master = spark.conf.get("spark.master", "") or ""
    return master == "local" or master.startswith("local[")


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
    spark.sparkContext.setCheckpointDir(folder)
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
