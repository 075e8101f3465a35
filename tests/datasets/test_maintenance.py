"""A Delta source that its platform maintains keeps its rows, their splits and the stages' results."""

import pytest
from pyspark.errors import AnalysisException

from rec_spark.config.data import ReadOptions
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.lake import tables
from rec_spark.lake.splits import ROW_HASH, ROW_ID
from rec_spark.sources.reader import SourceReader
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config

pytestmark = pytest.mark.core


def identities(context, ingested, name):
    rows = IngestedTables(context, ingested).rows().select(name, ROW_ID, ROW_HASH).collect()
    return {value: (row_id, row_hash) for value, row_id, row_hash in rows}


@pytest.mark.parametrize("refused", ["latest", "table_id"])
def test_a_materialized_view_that_has_no_history_or_detail_is_read_unpinned(spark, tmp_path, monkeypatch, refused):
    spark.range(2).write.format("delta").mode("ignore").saveAsTable("default.materialized")

    def refuse(*_, **__):
        raise AnalysisException("[EXPECT_TABLE_NOT_VIEW.NO_ALTERNATIVE] It expects a table, but this is a view.")

    monkeypatch.setattr(tables, refused, refuse)
    source = SourceReader(lambda: spark, ReadOptions(), str(tmp_path)).open("default.materialized")

    assert (source.snapshot, source.frame.count()) == (None, 2)


def test_optimize_of_a_clustered_table_with_deletion_vectors_and_column_mapping_changes_no_row_and_no_result(
    spark, tmp_path
):
    table = f"delta.`{tmp_path}/ratings`"
    spark.sql(
        f"CREATE TABLE {table} (userId long, movieId long, rating double, `my note` string) USING delta "
        "CLUSTER BY (rating, userId) "
        "TBLPROPERTIES ('delta.enableDeletionVectors' = 'true', 'delta.columnMapping.mode' = 'name')"
    )
    spark.sql(
        f"INSERT INTO {table} SELECT /*+ COALESCE(1) */ * FROM VALUES (1, 1, 5, ''), (2, 1, 4, ''), (3, 1, 9, '')"
    )
    context = context_of(ratings_config(tmp_path, tmp_path / "ratings"))
    first = identities(context, ingest(context), "rating")
    spark.sql(f"DELETE FROM {table} WHERE userId = 3")
    spark.sql(f"INSERT INTO {table} VALUES (1, 1, 1, 'again'), (1, 1, 3, 'and again')")
    grown = ingest(context)
    before = identities(context, grown, "rating")

    spark.sql(f"OPTIMIZE {table}").collect()
    optimized = ingest(context)

    assert (optimized.id, optimized.sources["train"].table.version) == (grown.id, 4)
    assert identities(context, optimized, "rating") == before
    # The user's three ratings of one film share the first one's split, and can still be put in an order.
    assert {rating: row_id for rating, (row_id, _) in before.items()} == {
        **dict.fromkeys([1, 3, 5], first[5][0]),
        4: first[4][0],
    }
    assert len({row_hash for _, row_hash in before.values()}) == 4


@pytest.mark.parametrize("has_row_ids", [True, False])
def test_where_only_their_order_tells_rows_apart_a_result_outlasts_optimize_only_with_row_tracking(
    spark, tmp_path, has_row_ids
):
    table = f"delta.`{tmp_path}/ratings`"
    spark.sql(
        f"CREATE TABLE {table} USING delta TBLPROPERTIES ('delta.enableRowTracking' = '{str(has_row_ids).lower()}') "
        "AS SELECT 1 AS userId, 1 AS movieId, 1 AS rating, 9 - id AS visit FROM range(0, 6, 1, 2)"
    )
    context = context_of(ratings_config(tmp_path, tmp_path / "ratings", data={"where": "visit > 0"}))
    first = ingest(context)

    spark.sql(f"OPTIMIZE {table} ZORDER BY (visit)").collect()
    optimized = ingest(context)

    assert (optimized.id == first.id) == has_row_ids
    if has_row_ids:
        assert identities(context, optimized, "visit") == identities(context, first, "visit")
