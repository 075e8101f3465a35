"""Where series end and what is held out of them, decided without Spark."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rec_spark import RecSparkError
from rec_spark.config.series import Series
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.endings import SortedTimes, end_of_whole_steps, refuse_strays
from rec_spark.forecasting.held_out import settled_split
from rec_spark.forecasting.metrics import ForecastMetrics
from rec_spark.forecasting.series import request_rows, split_series
from rec_spark.forecasting.spec import REJECTED_TARGET, SeriesSpec
from rec_spark.forecasting.windows import Panel
from rec_spark.metrics.intervals import difference_intervals

BERLIN = "Europe/Berlin"


def spec_of(frequency, zone="UTC", **settings):
    series = Series(**{"frequency": frequency, "horizon": 2, "gaps": "zero", "aggregate": "sum"} | settings)
    return SeriesSpec(series=series, scaling={}, time_form=TimeForm(zone=zone))


def micros(times):
    return pd.DatetimeIndex(times).as_unit("us").asi8


def until(end, every, zone=None):
    return pd.date_range("2024-01-01", end, freq=every, tz=zone)


def till(end):
    """A shop's sales at random minutes from 9:00 to 18:00, or on a Saturday to 13:00."""
    minutes = until(end, "min")
    is_open = (minutes.hour >= 9) & (minutes.hour < np.where(minutes.dayofweek == 5, 13, 18))
    return minutes[is_open & (np.random.default_rng(0).random(len(minutes)) < 0.7)]


@pytest.mark.parametrize(
    ("frequency", "times", "end"),
    [
        pytest.param("D", until("2024-04-30 03:00", "h"), "2024-04-30", id="hours to 03:00"),
        pytest.param("D", until("2024-04-30 22:00", "h"), "2024-04-30", id="hours to 22:00"),
        pytest.param("D", until("2024-04-30 23:00", "h"), "2024-05-01", id="hours to 23:00"),
        pytest.param("D", until("2024-01-03 03:00", "h"), "2024-01-03", id="hours of three days"),
        pytest.param("D", until("2024-01-01 03:00", "h"), "2024-01-02", id="nothing to compare with"),
        pytest.param("D", until("2024-04-30", "D"), "2024-05-01", id="dates"),
        pytest.param("D", till("2024-04-30 23:00"), "2024-05-01", id="a shop that has closed"),
        pytest.param("D", till("2024-04-27 23:00"), "2024-04-28", id="a shop that closes early"),
        pytest.param("D", till("2024-04-30 15:00"), "2024-04-30", id="a shop that is open"),
        pytest.param("B", until("2024-04-26 03:00", "h"), "2024-04-26", id="weekdays"),
        pytest.param("h", until("2024-01-09 03:20", "min"), "2024-01-09 03:00", id="minutes"),
        pytest.param("W", until("2024-03-05", "D"), "2024-03-04", id="days to Tuesday"),
        pytest.param("W", until("2024-03-03", "D"), "2024-03-04", id="days to Sunday"),
        pytest.param("W", until("2024-03-01", "B"), "2024-03-04", id="weekdays to Friday"),
        pytest.param("W", until("2024-10-27", "D", BERLIN), "2024-10-28", id="a Sunday of 25 hours"),
        pytest.param("M", until("2025-02-28", "D"), "2025-03-01", id="days to February's end"),
        pytest.param("M", until("2025-03-30", "D"), "2025-03-01", id="days to 30 March"),
        pytest.param("M", until("2025-03-01", "MS"), "2025-04-01", id="months by their first days"),
        pytest.param("Y", until("2026-03-01", "MS"), "2026-01-01", id="months to March"),
    ],
)
def test_a_last_step_is_unfinished_if_the_earlier_ones_went_on_for_longer(frequency, times, end):
    calendar = spec_of(frequency, str(times.tz or "UTC")).calendar

    found = end_of_whole_steps(calendar, SortedTimes(micros(times)), micros(times)[-1], covered_until=None)

    assert pd.Timestamp(found, unit="us", tz="UTC") == pd.Timestamp(end, tz=times.tz or "UTC")


@pytest.mark.parametrize(("covered_until", "end"), [(None, 90), (95, 90), (100, 100)])
def test_a_step_that_the_log_is_known_to_cover_is_whole(covered_until, end):
    assert end_of_whole_steps(spec_of(10).calendar, SortedTimes(np.arange(93)), 92, covered_until=covered_until) == end


def series_of(spec, rows):
    columns, newest = request_rows(spec, {name: pa.array(values) for name, values in rows.items()})
    return list(split_series(spec, columns, ahead=True, newest=newest))


@pytest.mark.parametrize("gaps", ["refuse", "zero", "missing"])
def test_a_requests_unfinished_step_is_forecast_and_a_series_needs_a_whole_one(gaps):
    rows = {"unique_id": ["old"] * 33 + ["new"], "ds": [*range(33), 31], "y": [1.0] * 34}

    (series,) = series_of(spec_of(10, gaps=gaps), rows)

    assert (series.name, series.values[:3, 0].tolist(), series.next_times.tolist()) == ("old", [10] * 3, [30, 40])


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("2142-03-01", "at 2142-03-01, which is in the future"),
        ("2025-03-01", "at 2025-03-01, far after the other rows, of which the nearest is at 2024-07-18"),
        ("2014-03-01", "at 2014-03-01, far before the other rows"),
    ],
)
def test_a_mistyped_year_is_refused(stray, message):
    times = np.sort(micros([*until("2024-07-18", "D").repeat(3), stray]))

    with pytest.raises(RecSparkError, match=message):
        refuse_strays(spec_of("D").calendar, SortedTimes(times), also_early=True)


@pytest.mark.parametrize(
    "times",
    [
        pytest.param([*until("2024-07-18", "D"), "2024-08-30"], id="a summer's break"),
        pytest.param([*until("2024-03-01", "D"), *pd.date_range("2024-12-01", periods=60)], id="a second season"),
        pytest.param([*until("2024-12-01", "50D"), "2025-04-01"], id="a slow seller"),
        pytest.param(pd.date_range("2142-01-01", periods=50), id="a simulation"),
    ],
)
def test_a_plausible_gap_is_accepted(times):
    refuse_strays(spec_of("D").calendar, SortedTimes(micros(times)), also_early=True)


def test_a_request_with_a_stray_is_refused_unless_that_row_is_a_zero():
    spec, rows = spec_of(1, aggregate="none"), {"unique_id": ["a"] * 51, "ds": [*range(50), 500]}

    (series,) = series_of(spec, rows | {"y": [1.0] * 50 + [0.0]})

    assert series.next_times.tolist() == [501, 502]
    with pytest.raises(RecSparkError, match="at 500, far after the other rows"):
        series_of(spec, rows | {"y": [1.0] * 51})


def test_a_step_with_a_rejected_transaction_is_missing_and_an_absent_one_is_zero():
    rows = {"unique_id": ["a"] * 4, "ds": [1, 2, 2, 4], "y": [5, 3, REJECTED_TARGET, 7]}

    (series,) = split_series(spec_of(1), {name: pa.array(values) for name, values in rows.items()}, ahead=False)

    np.testing.assert_array_equal(series.values[:, 0], [5, np.nan, 0, 7])


@pytest.mark.parametrize(
    ("settings", "length", "validation", "test"),
    [
        ({}, 35, 7, 7),
        ({}, 34, 7, 0),
        ({"season": 52}, 79, 7, 0),
        ({"quantiles": [0.1, 0.9]}, 42, 14, 7),
        ({"test": 0}, 999, 7, 0),
        ({"validation": 0}, 999, 0, 0),
    ],
)
def test_one_more_horizon_is_held_out_where_the_series_can_spare_it(settings, length, validation, test):
    series = settled_split(Series(frequency=1, horizon=7, **settings), length)

    assert series.held_out == {"validation": validation, "test": test}


@pytest.mark.parametrize("series_count", [1, 60])
def test_the_paired_interval_tells_a_worse_forecaster_from_an_equal_one(series_count):
    generator = np.random.default_rng(0)
    values = generator.normal(100, 10, (series_count, 80, 1))
    panel, metrics = Panel.of(list(values)), ForecastMetrics(Series(frequency=1, horizon=40), step_count=40)
    groups = metrics.jackknife_groups([f"series {number}" for number in range(series_count)], series_count)
    methods, replicates = {}, {}
    for name, level in {"model": 100, "equal": 100, "worse": 120}.items():
        totals = np.zeros(metrics.size + metrics.jackknife_size)
        metrics.add(totals, panel, generator.normal(level, 1, (series_count, 40, 1)), groups)
        methods[name], replicates[name] = metrics.summarize(totals), metrics.replicates(totals)

    differences = difference_intervals(methods, replicates)

    assert differences["equal"]["mae"][0] < 0 < differences["equal"]["mae"][1]
    assert differences["worse"]["mae"][1] < 0


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"format": 1}, (False, None, False)),
        ({"format": 2, "edition": 2, "time_form": {"zone": None}}, (True, "UTC", True)),
        ({"format": 2, "edition": 2, "time_form": {"zone": BERLIN}}, (True, BERLIN, False)),
    ],
)
def test_an_earlier_releases_spec_keeps_its_meaning(tmp_path, stored, expected):
    (tmp_path / "series.json").write_text(
        json.dumps(stored | {"series": {"frequency": "D", "horizon": 2}, "scaling": {}})
    )

    spec = SeriesSpec.read(str(tmp_path / "series.json"))

    assert (spec.is_anchored, spec.time_form.zone, spec.follows_request_zone) == expected
    assert not spec.checks_ending
