"""The settings with which a local Spark session reaches an object store, as fsspec does from the same variables."""

import os
from collections.abc import Iterable
from pathlib import Path

import pyspark


def object_store_settings(paths: Iterable[str]) -> dict[str, str]:
    """Return the Hadoop clients to fetch for these paths, with their settings. A cluster has its own."""
    schemes = {path.partition("://")[0] for path in paths}
    settings_by_client = {}
    if schemes & {"s3", "s3a"}:
        settings_by_client["hadoop-aws"] = _s3_settings()
    if schemes & {"abfs", "abfss"}:
        settings_by_client["hadoop-azure"] = _abfs_settings()
    if not settings_by_client:
        return {}
    jar = next(Path(pyspark.__file__).parent.glob("jars/hadoop-client-api-*.jar"))
    hadoop_version = jar.stem.rpartition("-")[2]
    packages = [f"org.apache.hadoop:{client}:{hadoop_version}" for client in settings_by_client]
    settings = {f"spark.hadoop.{key}": value for by_key in settings_by_client.values() for key, value in by_key.items()}
    return settings | {"spark.jars.packages": ",".join(packages)}


def _s3_settings() -> dict[str, str]:
    """Give Hadoop's S3 client the endpoint and region from AWS's environment variables. It reads the keys itself."""
    settings = {"fs.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem"}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
        settings |= {"fs.s3a.endpoint": endpoint, "fs.s3a.path.style.access": "true"}
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        settings["fs.s3a.endpoint.region"] = region
    return settings


def _abfs_settings() -> dict[str, str]:
    if "AZURE_STORAGE_ACCOUNT_KEY" not in os.environ:
        return {}
    # Hadoop expands the variable itself, so the key is on no command line and in no log.
    return {"fs.azure.account.key": "${env.AZURE_STORAGE_ACCOUNT_KEY}"}
