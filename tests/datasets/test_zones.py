"""A pipeline keeps the time zone of its first ingest, whatever the session's is later."""

from datetime import date

import pandas as pd
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.settings import with_settings
from rec_spark.lake.zones import ZONE_SETTING, midnights_as_dates, session_zone
from rec_spark.sources.spark_values import parsed_time
from rec_spark.workspace.manifests import IngestManifest
from tests.configs import context_of, ratings_config


def test_a_later_ingest_in_another_zone_ends_its_day_where_the_first_did(spark, tmp_path):
    rows = pd.DataFrame({"userId": [1, 2], "movieId": 1, "rating": [1, 5], "at": ["2024-03-01", "2024-03-02"]})
    settings = ratings_config(tmp_path, data={"time": "at", "as_of": "2024-03-02"})
    Pipeline(settings, source=rows[:1]).ingest()

    with with_settings(spark, {ZONE_SETTING: "Asia/Tokyo"}):
        Pipeline(settings, source=rows).ingest()
        zone_afterwards = session_zone(spark)

    ingested = context_of(settings).result_of(IngestManifest)
    assert pd.to_datetime([ingested.newest, ingested.period.end], unit="us").day.tolist() == [2, 3]
    assert (ingested.time_zone, ingested.newest % (86_400 * 10**6), zone_afterwards) == ("UTC", 0, "Asia/Tokyo")


def test_the_zone_starts_no_session(tmp_path):
    context = context_of(ratings_config(tmp_path))

    with context.in_time_zone("Asia/Tokyo"):
        assert "spark" not in vars(context)


@pytest.mark.parametrize(
    ("text", "form", "expected"),
    [
        ("2024-03-01 12:00:00.5", TimeForm(zone="Europe/Berlin"), "2024-03-01 11:00:00.5"),
        ("45352.5", TimeForm(unit="spreadsheet"), "2024-03-01 03:00"),
    ],
)
def test_a_lazy_frame_reads_its_times_in_the_zone_in_which_it_was_made(spark, tmp_path, text, form, expected):
    context = context_of(ratings_config(tmp_path, data={"time": "at"}))
    with context.in_time_zone("Asia/Tokyo"):
        frame = context.spark.createDataFrame([(text,)], "at string")
        frame = frame.select(F.unix_micros(parsed_time(frame, "at", form)))
        frame = context.with_zone_fixed(frame)

    assert pd.Timestamp(frame.first()[0], unit="us") == pd.Timestamp(expected)


def test_the_midnights_of_the_callers_session_are_its_days(spark):
    frame = spark.sql("SELECT TIMESTAMP '2024-03-01 00:00:00+09:00' AS day")

    assert midnights_as_dates(frame, "day", "Asia/Tokyo").first()[0] == date(2024, 3, 1)
    assert midnights_as_dates(frame, "day", "Europe/Berlin").dtypes == [("day", "timestamp")]
