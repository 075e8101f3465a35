"""Our own tables are committed without the JVM, and Delta's own reader sees the same rows."""

import pytest

from rec_spark.lake import delta_log, own_tables, tables
from rec_spark.lake.data_files import write_files
from rec_spark.lake.tables import VersionGoneError
from rec_spark.lake.tasks import ArrowRows
from tests.configs import overwrite_delta

pytestmark = pytest.mark.core


def by_delta(spark, snapshot):
    return sorted(map(tuple, snapshot.read(spark).collect()))


def by_files(spark, snapshot):
    return sorted(map(tuple, own_tables.read(spark, snapshot).collect()))


def test_every_version_has_the_same_rows_for_delta_and_for_us(spark, tmp_path):
    columns = "id, 'x' AS `a b.c`, array(named_struct('d,e', 3)) AS lists"
    columns += ", TIMESTAMP_NTZ '2024-01-02' AS ntz, map('k', 1) AS m"
    rows = spark.sql(f"SELECT {columns} FROM range(0, 3, 1, 1)")

    first = own_tables.overwrite(rows.where("id = 0"), str(tmp_path))
    with own_tables.new_files(str(tmp_path)) as folder:
        second = own_tables.append(first, write_files(ArrowRows.of_frame(rows.where("id = 1")), folder))
    third = own_tables.overwrite(spark.range(1), str(tmp_path))

    expected = list(map(tuple, rows.collect()))
    for snapshot, wanted in ((first, expected[:1]), (second, expected[:2]), (third, [(0,)])):
        assert by_delta(spark, snapshot) == by_files(spark, snapshot) == wanted


def test_a_table_that_spark_wrote_with_column_mapping_is_read_and_replaced_and_keeps_its_id(spark, tmp_path):
    old = overwrite_delta(spark.sql("SELECT 1 AS `a b`"), tmp_path, **{"delta.columnMapping.mode": "name"})
    table_id = tables.table_id(spark, old)

    new = own_tables.overwrite(spark.sql("SELECT 2 AS `a b`"), str(tmp_path))

    assert (by_files(spark, old), by_delta(spark, new), tables.table_id(spark, new)) == ([(1,)], [(2,)], table_id)


def test_a_vacuum_removes_old_versions_and_what_a_failed_task_left(spark, tmp_path):
    first, second = (own_tables.overwrite(spark.range(rows, numPartitions=1), str(tmp_path)) for rows in (1, 2))
    write_files(ArrowRows.of_frame(spark.range(9, numPartitions=1)), str(tmp_path / "0123456789ab"))

    own_tables.vacuum(spark, str(tmp_path), keep=1, needed=[0])
    assert len(list(tmp_path.rglob("*.parquet"))) == 2
    own_tables.vacuum(spark, str(tmp_path), keep=1, needed=[])

    assert by_delta(spark, second) == [(0,), (1,)]
    with pytest.raises(VersionGoneError, match="Run `rec-spark ingest`"):
        own_tables.read(spark, first)


def test_a_write_that_fails_leaves_the_table_and_no_file(spark, tmp_path):
    good = own_tables.overwrite(spark.range(1, numPartitions=1), str(tmp_path))

    with pytest.raises(KeyboardInterrupt), own_tables.new_files(str(tmp_path)) as folder:
        write_files(ArrowRows.of_frame(spark.range(9)), folder)
        raise KeyboardInterrupt

    assert (delta_log.versions(str(tmp_path)), len(list(tmp_path.rglob("*.parquet")))) == ([good.version], 1)


def test_erasing_leaves_nothing_of_the_earlier_versions_and_delta_still_opens_the_table(spark, tmp_path):
    overwrite_delta(spark.sql("SELECT 'secret' AS id"), tmp_path)
    emptied = own_tables.empty(spark, str(tmp_path))
    kept = own_tables.overwrite(spark.sql("SELECT 'other' AS id"), str(tmp_path))

    own_tables.erase_before(spark, emptied)

    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    # Under another path, Delta has nothing of the table in its cache.
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved"))
    assert by_delta(spark, kept.model_copy(update={"location": str(moved)})) == [("other",)]


def test_the_log_has_each_files_times(spark, tmp_path):
    rows = spark.sql("SELECT timestamp_seconds(id) AS at FROM range(5, 8, 1, 1)")

    (file,) = delta_log.table_files(str(tmp_path), own_tables.overwrite(rows, str(tmp_path), time="at").version).files

    assert (file.rows, file.oldest, file.newest) == (3, 5 * 10**6, 7 * 10**6)
