"""The JVM of a local session, which starts sooner for what earlier sessions have left in the host's cache."""

import atexit
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlparse

from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.lake.class_archive import ClassArchive, jvm_cache
from rec_spark.lake.settings import setting
from rec_spark.lake.spark_versions import CLASS_PATH_SETTING

PACKAGES = "spark.jars.packages"
JAVA_OPTIONS = "spark.driver.defaultJavaOptions"


class LocalJvm:
    """Puts the JARs that Ivy resolved before on the class path, and maps their classes from an archive."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = dict(settings)
        self._packages = settings[PACKAGES]
        self._class_list = jvm_cache() / f"{uuid.uuid4().hex}.classes"
        self._java = shutil.which("java", path=f"{home}/bin" if (home := os.environ.get("JAVA_HOME")) else None)
        # Spark ships JARs to separate executors only as packages. And several packages may bring libraries that must
        # not come before Spark's own.
        self._is_plain = settings["spark.master"].partition("[")[0] == "local" and "," not in self._packages
        self._is_plain &= CLASS_PATH_SETTING is not None

    def settings(self) -> dict[str, str]:
        """Return the settings to start the session with."""
        settings = dict(self._settings)
        if not self._is_plain:
            return settings
        options = [f"-XX:DumpLoadedClassList={self._class_list}"]
        if archive := self._archive():
            del settings[PACKAGES]
            # Spark lists its folder of settings before its JARs, and an archive covers nothing after a folder.
            settings[str(CLASS_PATH_SETTING)] = os.pathsep.join(archive.class_path)
            options += archive.java_options()
        settings[JAVA_OPTIONS] += "".join(f" {json.dumps(option, ensure_ascii=False)}" for option in options)
        return settings

    def record(self, spark: SparkSession) -> None:
        """Keep what the session has resolved, and at the program's end what it has loaded, for the next one."""
        if not self._is_plain:
            return
        if self._archive() is None:
            uris = setting(spark, "spark.jars").split(",")
            jars = [unquote(urlparse(uri).path) for uri in uris]
            # The user's own `spark.jars` are in that list too. Ivy names each JAR after its group.
            delta_jars = [jar for jar in jars if Path(jar).name.startswith("io.delta_")]
            with storage.atomic_write(str(self._resolved_file)) as file:
                file.write(json.dumps(delta_jars).encode())
        atexit.register(self._update_archive)

    @property
    def _resolved_file(self) -> Path:
        return jvm_cache() / f"{self._packages.replace(':', '_')}.json"

    def _archive(self) -> ClassArchive | None:
        """Return None unless the package's JARs have been resolved, and are still there."""
        try:
            jars = json.loads(self._resolved_file.read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            return None
        if not (self._java and jars and all(map(os.path.exists, jars))):
            return None
        spark_jars = os.path.join(os.path.realpath(_find_spark_home()), "jars", "*")
        return ClassArchive(self._java, [spark_jars, *jars], heap=self._settings["spark.driver.memory"])

    def _update_archive(self) -> None:
        # The cache may have been removed, or be full, and the program's work is done.
        with suppress(OSError):
            if archive := self._archive():
                archive.update_in_background(self._class_list)
