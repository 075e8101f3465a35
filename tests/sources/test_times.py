"""A column's times are read in one form, which is settled from all its values."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.data import ReadOptions
from rec_spark.config.series import Series
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.calendar import read_times
from rec_spark.forecasting.series import split_series
from rec_spark.forecasting.spec import SeriesSpec
from rec_spark.lake.settings import with_settings
from rec_spark.lake.spark_versions import from_arrow_table
from rec_spark.sources import times
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.values import ValueFormat
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config

TIMES = [datetime(2024, 3, 1, tzinfo=timezone.utc), datetime(2024, 3, 13, 17, tzinfo=timezone.utc)]
DAYS = [time.replace(hour=0) for time in TIMES]


def read(spark, values, **options):
    """Return each value's time and fault, and the column's form."""
    frame = from_arrow_table(spark, pa.table({"at": values})).coalesce(1)
    form = times.settled_form(frame, "at", TimeForm.declared_in(ReadOptions(**options)))
    parsed = ParsedRows(frame, [RequiredColumn("at", "time", "data.time")], ValueFormat(time=form))
    rows = frame.select(F.unix_micros(parsed.values["at"]), parsed.fault).collect()
    epoch = datetime(1970, 1, 1, tzinfo=timezone.utc)
    return [fault or epoch + timedelta(microseconds=micros) for micros, fault in rows], form


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["1709251200", "1710349200.0"], {}, TIMES),
        ([1709251200000, 1710349200000], {}, TIMES),
        ([1709251200 * 10**9, 1710349200 * 10**9], {}, TIMES),
        (["24030100", "24031317"], {}, TIMES),
        ([2024030100, 2024031317], {}, TIMES),
        ([20240301000000, 20240313170000], {}, TIMES),
        (["20240301000000000", "20240313170000000"], {}, TIMES),
        ([20240301.0, 20240313.0], {}, DAYS),
        ([1032024, 13032024], {}, DAYS),
        ([45352.0, 45364.708333333], {}, TIMES),
        ([19783, 19795], {"time_unit": "d"}, DAYS),
        (["01/03/2024 0:00", "13/03/2024 17:00"], {}, TIMES),
        (["3/1/24 12:00 AM", "3/13/24 5:00 PM"], {}, TIMES),
        (["01-03-2024", "13-03-2024"], {}, DAYS),
        (["01.03.2024 01:00:00+01:00", "13.03.2024 17:00:00Z"], {}, TIMES),
        (["March 1, 2024", "13 Mar 2024"], {}, DAYS),
        (["2024/3/1 0:00", "2024/3/13 17:00"], {}, TIMES),
        (["3/1/2024 0:00", "03/13/2024 17:00"], {"time_format": "%m/%d/%Y %H:%M"}, TIMES),
        (["1 3 2024 at 00", "13 3 2024 at 17"], {"time_format": "d M yyyy 'at' HH"}, TIMES),
        (["2024-03-01 01:00", "2024-03-13T17:00:00Z"], {"time_zone": "Europe/Berlin"}, TIMES),
        (["24030109", "24031402"], {"time_zone": "Asia/Tokyo"}, TIMES),
    ],
)
def test_spark_and_the_served_forecaster_read_a_form_alike_and_rightly(spark, values, options, expected):
    in_spark, form = read(spark, values, **options)
    served, _ = read_times(Series(frequency="h", horizon=1), pa.array(values), form, whole_days=False)

    assert in_spark == expected
    assert list(pd.to_datetime(served, utc=True)) == expected


def test_one_unit_holds_for_a_whole_column_but_for_a_recent_time_in_another(spark):
    milliseconds = [1709251200000, 1709251200001, 1709251200002, 86_400_000, 1710349200]

    *_, early, in_seconds = read(spark, milliseconds)[0]

    assert (early, in_seconds) == (datetime(1970, 1, 2, tzinfo=timezone.utc), TIMES[1])
    assert read(spark, milliseconds, time_unit="ms")[0][-1].year == 1970


def test_a_day_above_twelve_settles_a_column_however_late_it_comes(spark, monkeypatch):
    monkeypatch.setattr(times, "_VALUES_TO_SETTLE", 5)

    first, *_, stray = read(spark, ["01/03/2024"] * 9 + ["13/03/2024", "14/03/2024", "03/15/2024"])[0]

    assert first == DAYS[0]
    assert stray.startswith("at '03/15/2024' is not a time, in a column of dates with the day first")


def test_what_cannot_be_settled_names_the_key(spark):
    assert "its day or its month first; set data.time_format" in read(spark, ["01/02/2024"])[0][0]
    assert read(spark, ["soon"])[0] == ["at 'soon' is not a time; set data.time_format"]
    with pytest.raises(RecSparkError, match=r"Set data\.time_format to ddMMyyyy or to MMddyyyy"):
        read(spark, ["01022024"])
    with pytest.raises(RecSparkError, match=r"data\.time_format is 'YYYY-WW', which is neither"):
        read(spark, ["2024-01"], time_format="YYYY-WW")


def test_a_nights_ambiguous_file_is_read_as_the_earlier_ones_were(spark, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    context = context_of(ratings_config(tmp_path, tmp_path / "in", data={"time": "day", "window": "30d"}))
    for name, day in (("a", "31/03/2024"), ("b", "01/04/2024")):
        (tmp_path / f"in/{name}.csv").write_text(f"userId,movieId,rating,day\n1,1,5,{day}\n")
        ingested = ingest(context)

    assert (ingested.rows, ingested.newest) == (2, datetime(2024, 4, 1, tzinfo=timezone.utc).timestamp() * 10**6)
    assert "is read as dates with the day first" in capsys.readouterr().err


@pytest.mark.slow
def test_a_pinned_tables_compact_times_and_the_end_of_a_day_are_those_of_the_zone(spark, tmp_path):
    rows = pa.table(
        {"userId": [1, 2, 3], "movieId": [1] * 3, "rating": [1] * 3, "hour": [24030100, 24030223, 24030300]}
    )
    spark.createDataFrame(rows).write.format("delta").save(str(tmp_path / "in"))
    data = {"time": "hour", "time_zone": "Asia/Tokyo", "window": "1d", "as_of": "2024-03-02"}
    settings = ratings_config(tmp_path, tmp_path / "in", data=data)

    Pipeline(settings).ingest()

    context = context_of(settings)
    assert [row.userId for row in IngestedTables(context, context.ingested_for_inference()).rows().collect()] == [2]
    assert spark.conf.get("spark.sql.session.timeZone") == "UTC"


def test_nanoseconds_are_times_in_a_session_that_was_not_set_up_for_them(spark, tmp_path):
    shown = pd.date_range("2024-03-01", periods=4)
    pd.DataFrame({"userId": 1, "movieId": 2, "rating": 3, "shown": shown}).to_parquet(tmp_path / "a.parquet")
    context = context_of(ratings_config(tmp_path, tmp_path / "a.parquet", data={"where": "shown >= '2024-03-03'"}))

    with with_settings(spark, {"spark.sql.legacy.parquet.nanosAsLong": "false"}):
        rows = IngestedTables(context, ingest(context)).rows()

    assert sorted(rows.toPandas().shown) == list(shown[2:])


@pytest.mark.parametrize("start", ["2024-03-29", "2024-10-25"])
@pytest.mark.parametrize("frequency", ["h", "6h", "D"])
@pytest.mark.parametrize("written", ["offsets", "typed", "local"])
def test_a_change_of_the_clocks_makes_no_gap(start, frequency, written):
    count = {"h": 80, "6h": 14, "D": 5}[frequency]
    steps = pd.date_range(start, periods=count + 2, freq=frequency, tz="Europe/Berlin")
    known = {"offsets": steps.astype(str), "typed": steps, "local": steps.strftime("%Y-%m-%d %H:%M")}[written][:count]
    known = known.drop_duplicates()
    form = TimeForm(zone="Europe/Berlin" if written == "local" else None)
    spec = SeriesSpec(series=Series(frequency=frequency, horizon=2), scaling={}, time_form=form)
    columns = {"unique_id": pa.repeat("a", len(known)), "ds": pa.array(known), "y": pa.array(np.ones(len(known)))}

    (series,) = split_series(spec, columns, ahead=True)

    assert list(pd.to_datetime(series.next_times, utc=True)) == list(steps[count:])
    with pytest.raises(RecSparkError, match="has a gap"):
        without_one = np.delete(np.arange(len(known)), 2)
        list(split_series(spec, {name: each.take(without_one) for name, each in columns.items()}, ahead=True))


@pytest.mark.slow
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_a_single_series_across_a_clock_change_is_served_as_it_was_trained(spark, in_process, tmp_path, zone):
    import mlflow

    hours = pd.date_range("2024-03-29 12:00", periods=64, freq="h", tz="Europe/Berlin")
    rows = pd.DataFrame({"ds": hours[:60].strftime("%d/%m/%Y %H:%M" + ("" if zone else "%z")), "y": np.arange(60) % 7})
    rows.to_csv(tmp_path / "load.csv", index=False)
    settings = {
        "name": "load",
        "mlflow": {"gate": False},
        "workspace": str(tmp_path),
        "data": {"source": str(tmp_path / "load.csv"), "time_zone": zone},
        "series": {"frequency": "h", "horizon": 4},
        "model": {"type": "nhits", "width": 16},
        "train": {"max_steps": 4, "eval_every": 2, "reader": "arrow"},
    }
    pipeline = Pipeline(settings)
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)

    batch = pipeline.forecast().orderBy("ds").toArrow().to_pandas()

    assert list(batch.ds) == list(hours[60:])
    for request in (rows, rows.assign(ds=hours[:60])):
        served = model.predict(request)
        assert list(pd.to_datetime(served.ds, utc=True)) == list(hours[60:])
        assert served.forecast.tolist() == pytest.approx(batch.forecast.tolist())
