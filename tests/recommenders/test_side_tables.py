"""Side tables that change, stop matching, or lose their old versions."""

import os
import time

import numpy as np
import pandas as pd
import pytest

from rec_spark import RecSparkError
from rec_spark.config.columns import RequiredColumn
from rec_spark.datasets.inference_inputs import inference_input, open_input, production_rows
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.lake.settings import with_settings
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config

START = 1_700_000_000
RATINGS = pd.DataFrame({"userId": np.arange(60), "movieId": 1, "rating": 4, "timestamp": START + np.arange(60)})
USERS = pd.DataFrame({"userId": np.arange(60), "age": 30.0})
AGE = [RequiredColumn("age", "number", "The model")]


def context_in(folder, join, **data):
    RATINGS.to_csv(folder / "ratings.csv", index=False)
    data = {"time": "timestamp", "joins": [{"source": str(folder / "users.csv"), "key": "userId"} | join], **data}
    features = {"categorical": ["userId", "movieId"], "numeric": ["age"]}
    return context_of(
        ratings_config(folder, folder / "ratings.csv", data=data, features=features, model={"type": "dcn"})
    )


def test_a_table_of_todays_totals_is_refused_since_no_event_may_see_it(spark, tmp_path):
    USERS.assign(updated="2024-06-01").to_csv(tmp_path / "users.csv", index=False)

    with pytest.raises(RecSparkError, match=r"60 of 60 rows have no match.*an earlier updated"):
        ingest(context_in(tmp_path, {"time": "updated"}))


def test_a_side_table_that_stops_matching_is_refused_but_a_few_new_ids_are_not(spark, tmp_path):
    USERS.to_csv(tmp_path / "users.csv", index=False)
    context = context_in(tmp_path, {"static": True})
    ingest(context)

    def ages_of(ids):
        source = open_input(context, spark.createDataFrame(pd.DataFrame({"userId": ids})), AGE)
        return [row.age for row in inference_input(context, source, AGE).typed().collect()]

    assert ages_of([100, 101]) == [None, None]
    with pytest.raises(RecSparkError, match=r"60 of 60 rows have no match.*0% of the ingested rows"):
        ages_of([f"u{number}" for number in range(60)])
    USERS.assign(userId="u" + USERS.userId.astype(str)).to_csv(tmp_path / "users.csv", index=False)
    with pytest.raises(RecSparkError, match="no longer has any userId"):
        ages_of([1])
    USERS[:5].to_csv(tmp_path / "users.csv", index=False)
    with pytest.raises(RecSparkError, match=r"55 of 60 rows have no match.*ingest --force"):
        ingest(context)


def test_a_backfill_reads_a_delta_side_table_as_it_was_on_its_day(spark, tmp_path):
    table = tmp_path / "users"
    for age in (30.0, 31.0):
        spark.createDataFrame(USERS.assign(age=age)).write.format("delta").mode("overwrite").save(str(table))
    # Delta takes a commit's time from its file.
    os.utime(table / "_delta_log" / f"{0:020}.json", (START, START))
    context = context_in(tmp_path, {"source": str(table), "static": True}, as_of="2023-12-01")

    rows = IngestedTables(context, ingest(context)).rows()

    assert {row.age for row in rows.collect()} == {30.0}


def test_inference_reads_the_latest_version_once_the_pinned_one_is_vacuumed(spark, tmp_path):
    table = str(tmp_path / "ratings")
    spark.createDataFrame(RATINGS).write.format("delta").save(table)
    context = context_of(ratings_config(tmp_path, table))
    ingest(context)
    spark.createDataFrame(RATINGS[:7]).write.format("delta").mode("overwrite").save(table)
    time.sleep(0.01)
    with with_settings(spark, {"spark.databricks.delta.retentionDurationCheck.enabled": "false"}):
        spark.sql(f"VACUUM delta.`{table}` RETAIN 0 HOURS").collect()

    assert len(production_rows(context, []).collect()) == 7
