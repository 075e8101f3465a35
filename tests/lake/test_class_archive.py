"""The class-data archive, dumped by a real JVM from the classes of one small JAR."""

import os
import shutil
import subprocess
from pathlib import Path

import pyspark
import pytest
from filelock import FileLock

from rec_spark.lake import class_archive
from rec_spark.lake.class_archive import ClassArchive, jvm_cache
from rec_spark.lake.local_jvm import JAVA_OPTIONS, PACKAGES, LocalJvm

MAIN = "org.apache.spark.launcher.Main"
JAVA = shutil.which("java")


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("REC_SPARK_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setattr(class_archive, "_NEW_CLASSES_FOR_A_DUMP", 100)
    jar = shutil.copy(next(Path(pyspark.__file__).parent.glob("jars/spark-launcher_*.jar")), tmp_path)
    return ClassArchive(JAVA, [jar], heap="256m")


def run_java(archive, class_list):
    """Where the JVM got the main class from. As in Spark, a folder with files in it ends the class path."""
    class_path = os.pathsep.join([*archive.class_path, str(class_list.parent)])
    options = [*archive.java_options(), f"-XX:DumpLoadedClassList={class_list}", "-Xlog:class+load", "-Xmx256m"]
    log = subprocess.run([JAVA, *options, "-cp", class_path, MAIN], capture_output=True, text=True).stdout
    return log.partition(f" {MAIN} source: ")[2].splitlines()[0]


def test_the_next_jvm_maps_the_classes_that_one_has_loaded_and_causes_no_dump(archive, tmp_path):
    class_list = tmp_path / "loaded"
    assert run_java(archive, class_list).endswith(".jar")

    assert archive.update_in_background(class_list).wait() == 0

    assert run_java(archive, class_list) == "shared objects file"
    assert archive.update_in_background(class_list) is None
    assert not class_list.exists()


def test_a_dump_removes_a_killed_ones_draft_and_a_changed_jar_gets_another_archive(archive, tmp_path):
    archive.folder.mkdir()
    (archive.folder / "classes.jsa.1.draft").write_text("half of an archive")
    assert run_java(archive, tmp_path / "loaded").endswith(".jar")

    archive.update(tmp_path / "loaded")

    assert sorted(path.name for path in archive.folder.iterdir()) == ["classes.jsa", "classes.txt"]
    os.utime(archive.class_path[0], (0, 0))
    assert archive.java_options() == []


def test_no_dump_waits_for_another(archive, tmp_path):
    run_java(archive, tmp_path / "loaded")

    with FileLock(jvm_cache() / "dump.lock"):
        assert archive.update_in_background(tmp_path / "loaded").wait() == 0

    assert archive.java_options() == []


@pytest.mark.parametrize(
    ("master", "packages", "has_jar", "needs_ivy"),
    [
        ("local[2]", "a:b:1", True, False),
        ("local[2]", "a:b:1", False, True),
        ("local[2]", "a:b:2", True, True),
        ("local[2]", "a:b:1,c:d:1", True, True),
        ("local-cluster[2,1,1024]", "a:b:1", True, True),
    ],
)
def test_ivy_is_skipped_only_for_one_jvm_whose_jars_are_at_hand(archive, master, packages, has_jar, needs_ivy):
    (jar,) = archive.class_path
    (jvm_cache() / "a_b_1.json").write_text(f'["{jar}"]')
    if not has_jar:
        os.remove(jar)
    given = {"spark.master": master, PACKAGES: packages, JAVA_OPTIONS: "", "spark.driver.memory": "1g"}

    settings = LocalJvm(given).settings()

    assert (PACKAGES in settings, jar in str(settings)) == (needs_ivy, not needs_ivy)
