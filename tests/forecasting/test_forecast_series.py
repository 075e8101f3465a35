"""Rows become series: their times, gaps, transactions and covariates."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rec_spark import RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.config.series import Series
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.covariates import fit_covariates
from rec_spark.forecasting.cycles import cycle_features, cycles_for
from rec_spark.forecasting.inputs import rows_to_forecast_from, with_plan
from rec_spark.forecasting.rows import SeriesRows
from rec_spark.forecasting.series import split_series
from rec_spark.forecasting.spec import SeriesSpec
from tests.configs import context_of

NAN = float("nan")


def all_series(columns, *, fitted=None, **settings):
    spec = SeriesSpec(series=Series(**{"frequency": 1, "horizon": 2} | settings), scaling={}, **fitted or {})
    count = len(columns["ds"])
    columns = {"unique_id": ["a"] * count, "y": [1.0] * count} | columns
    return list(split_series(spec, {name: pa.array(values) for name, values in columns.items()}, ahead=True))


def history(series, channel=0):
    return pytest.approx(series.values[: len(series.times), channel].tolist(), nan_ok=True)


@pytest.mark.parametrize("gaps", ["refuse", "zero"])
@pytest.mark.parametrize(
    ("frequency", "times", "following"),
    [
        (5, [20, 10, 15], [25, 30]),
        ("15min", ["2024-01-01 23:30", "2024-01-01 23:45"], ["2024-01-02 00:00", "2024-01-02 00:15"]),
        ("W", ["2024-01-01", "2024-01-08"], ["2024-01-15", "2024-01-22"]),
        ("B", ["2024-01-04", "2024-01-05"], ["2024-01-08", "2024-01-09"]),
        ("M", ["2023-12-01", "2024-01-01"], ["2024-02-01", "2024-03-01"]),
        ("M", ["2023-12-31", "2024-01-31"], ["2024-02-29", "2024-03-31"]),
        ("Q", ["2024-03-31", "2024-06-30"], ["2024-09-30", "2024-12-31"]),
        ("BME", ["2024-03-29", "2024-04-30", "2024-05-31"], ["2024-06-28", "2024-07-31"]),
        ("BMS", ["2024-05-01", "2024-06-03", "2024-07-01"], ["2024-08-01", "2024-09-02"]),
        ("M", ["2024-01-30", "2024-02-29", "2024-03-30"], ["2024-04-30", "2024-05-30"]),
        ("ME", ["2024-01-15", "2024-02-02", "2024-03-15"], ["2024-04-15", "2024-05-15"]),
        ("BQE-DEC", ["2023-09-29", "2023-12-29", "2024-03-29", "2024-06-28"], ["2024-09-30", "2024-12-31"]),
        ("QE", ["2023-02-10", "2023-04-01", "2023-08-10"], ["2023-11-10", "2024-02-10"]),
        ("A", ["2020-12-31", "2021-12-31", "2022-12-30"], ["2023-12-29", "2024-12-31"]),
        ("W-FRI", ["2024-01-05", "2024-01-12"], ["2024-01-19", "2024-01-26"]),
    ],
)
def test_times_go_on_at_their_frequency(frequency, times, following, gaps):
    (series,) = all_series({"ds": times}, frequency=frequency, gaps=gaps)

    assert list(series.next_times) == (following if frequency == 5 else list(pd.to_datetime(following)))


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"ds": [1, 2, 4]}, {}, "has a gap: at the frequency 1, it needs a row at 3. Set series.gaps"),
        ({"ds": [1, 2, 3], "y": [1.0, None, 3.0]}, {}, "lacks y at 2. Set series.gaps"),
        ({"ds": [1, 2, 2]}, {}, "has more than one row at 2.*series.aggregate"),
        ({"ds": [1], "y": [None]}, {}, "has no value of y"),
        ({"ds": [0, 7]}, {"gaps": "zero", "frequency": 5}, "has a row at 7, which at the frequency 5 is not"),
        ({"ds": ["2024-01-01", "2024-01-10"]}, {"gaps": "missing", "frequency": "W"}, "has a row at 2024-01-10"),
        ({"ds": [0, 10**9]}, {"gaps": "zero"}, "has 1,000,000,001 steps"),
        ({"ds": [1, 2, 3], "y": [1, 2, None], "x": [1, 1, 1]}, {"future": "x"}, "lacks its future covariate x at 4"),
        ({"ds": [1, 3], "x": ["a", "a"]}, {"future": "x", "categorical": "x", "gaps": "zero"}, "lacks its future"),
        ({"ds": [1, 2], "x": [1, None]}, {"past": "x"}, "lacks x at 2"),
        ({"ds": [1, 2], "x": [1, 2]}, {"static": "x"}, "has 2 values of the static covariate x"),
    ],
)
def test_a_faulty_series_is_named(columns, settings, message):
    with pytest.raises(RecSparkError, match=f"The series a {message}"):
        all_series(columns, **settings)


@pytest.mark.parametrize(
    ("gaps", "old", "new", "following"),
    [("zero", [5, 0, 0, 7, 0, 0], [9], [7, 8]), ("missing", [5, NAN, NAN, 7], [9], [5, 6])],
)
def test_zeros_run_from_a_series_first_row_to_the_newest_of_all_and_missing_steps_do_not(gaps, old, new, following):
    columns = {"unique_id": ["old"] * 4 + ["new"], "ds": [1, 2, 4, 9, 6], "y": [5, None, 7, None, 9]}

    old_series, new_series = all_series(columns, gaps=gaps)

    assert (old, new) == (history(old_series), history(new_series))
    assert old_series.next_times.tolist() == following


@given(
    st.sampled_from([("h", "h"), ("6h", "6h"), ("D", "D"), ("B", "B"), ("W", "W-MON"), ("M", "MS"), ("Q", "QE")]),
    # pandas knows no summer time after 2037, which 70 quarters must not reach.
    st.sampled_from(["2014-03-28", "2014-10-24"]),
    st.sampled_from(["UTC", "Europe/Berlin"]),
    # pandas knows no summer time after 2037, which is 54 quarters on.
    st.sets(st.integers(1, 48), min_size=1),
)
def test_gaps_are_filled_as_pandas_reindexes_across_a_change_of_the_clocks(frequencies, start, zone, kept):
    positions = [0, *sorted(kept)]
    steps = pd.date_range(start, periods=positions[-1] + 3, freq=frequencies[1], tz=zone)
    values = pd.Series(np.arange(1.0, len(positions) + 1), steps[positions])

    (series,) = all_series({"ds": values.index, "y": values.to_numpy()}, frequency=frequencies[0], gaps="zero")

    assert values.reindex(steps[:-2], fill_value=0).tolist() == history(series)
    assert list(pd.to_datetime(series.next_times, utc=True)) == list(steps[-2:])


@given(
    st.sampled_from([("h", "h"), ("D", "D"), ("B", "B"), ("W", "W-MON"), ("M", "MS"), ("Q", "QS")]),
    st.lists(st.integers(0, 300 * 24 * 60), min_size=1, max_size=30),
)
def test_transactions_are_summed_as_pandas_resamples_them_in_local_time(frequencies, minutes):
    times = pd.Timestamp("2024-01-01", tz="Europe/Berlin") + pd.to_timedelta(minutes, unit="min")
    units = pd.Series(np.arange(1.0, len(times) + 1), times)
    columns, fitted = {"ds": times, "y": units.to_numpy()}, {"time_form": TimeForm(zone="Europe/Berlin")}

    (series,) = all_series(columns, fitted=fitted, frequency=frequencies[0], gaps="zero", aggregate="sum")

    expected = units.resample(frequencies[1], label="left", closed="left").sum()
    expected = expected[expected.cumsum() > 0].loc[: expected[expected > 0].index[-1]]
    assert expected.tolist() == history(series)
    assert list(pd.to_datetime(series.times, utc=True)) == list(expected.index)


@given(
    st.sampled_from("MQY"),
    st.sampled_from(["UTC", "America/New_York"]),
    st.lists(st.dictionaries(st.integers(0, 20), st.floats(0, 0.999), min_size=1), min_size=2, max_size=2),
)
def test_any_day_stands_for_its_period_as_in_pandas(frequency, zone, places):
    periods = pd.period_range("2001-01-01", periods=23, freq=frequency)
    rows = [
        (name, (periods[n].start_time + share * (periods[n].end_time - periods[n].start_time)).floor("D"), n + 1.0)
        for name, shares in zip("ab", places, strict=True)
        for n, share in shares.items()
    ]
    names, days, values = zip(*rows, strict=True)
    columns = {"unique_id": names, "ds": [str(day) for day in days], "y": values}
    fitted, last = {"time_form": TimeForm(zone=zone), "whole_days": True}, int(max(values))

    both = all_series(columns, fitted=fitted, frequency=frequency, gaps="zero")

    for series, shares in zip(both, places, strict=True):
        assert [(n + 1) * (n in shares) for n in range(min(shares), last)] == history(series)
        assert list(pd.DatetimeIndex(series.next_times).to_period(frequency)) == list(periods[last : last + 2])


def test_a_last_row_on_another_day_is_never_left_out_of_training():
    def trained_on(frequency, days):
        spec = SeriesSpec(series=Series(frequency=frequency, horizon=1, gaps="missing"), scaling={})
        columns = {"unique_id": pa.repeat("a", 3), "ds": pa.array(days), "y": pa.array([1, 2, 3])}
        return history(next(split_series(spec, columns, ahead=False)))

    assert trained_on("M", ["2024-01-31", "2024-02-29", "2024-03-29"]) == [1, 2, 3]
    with pytest.raises(RecSparkError, match="has a row at 2024-01-18"):
        trained_on("W", ["2024-01-05", "2024-01-12", "2024-01-18"])


MONTHS = ["2024-01-31", "2024-02-15", "2024-04-30"]


@pytest.mark.parametrize(
    ("columns", "settings", "advice", "mended", "expected"),
    [
        ({"ds": [1, 3]}, {}, "Set series.gaps to zero", {"gaps": "zero"}, [1, 0, 1]),
        ({"ds": [1, 3]}, {}, "or to missing", {"gaps": "missing"}, [1, NAN, 1]),
        ({"ds": [1, 3]}, {}, "check series.frequency", {"frequency": 2}, [1, 1]),
        ({"ds": [1, 2, 3], "y": [1, None, 3]}, {}, "Set series.gaps to zero", {"gaps": "zero"}, [1, 0, 3]),
        ({"ds": [1, 1, 2]}, {}, "set series.aggregate to sum", {"aggregate": "sum"}, [2, 1]),
        ({"ds": [0, 10**9]}, {"gaps": "zero"}, "Check series.frequency", {"frequency": 10**9}, [1, 1]),
        ({"ds": MONTHS}, {"frequency": "M"}, "at 2024-03-31. Set series.gaps", {"gaps": "zero"}, [1, 1, 0, 1]),
        ({"ds": MONTHS}, {"frequency": "Q"}, "step of 2024-02-15.*aggregate to sum", {"aggregate": "sum"}, [2, 1]),
        ({"ds": ["2024-01-05", "2024-01-11"]}, {"frequency": "W"}, "aggregate to sum", {"aggregate": "sum"}, [1, 1]),
        ({"ds": ["2024-01-05", "2024-01-06"]}, {"frequency": "B"}, "Check series.freq", {"frequency": "D"}, [1, 1]),
        ({"ds": [1, 2], "x": [1, 2]}, {"static": "x"}, "series.past instead", {"static": [], "past": "x"}, [1, 1]),
        ({"ds": [1, 2], "x": [1, 2]}, {"future": "x"}, "series.past instead", {"future": [], "past": "x"}, [1, 1]),
        ({"ds": [1, 2], "x": [1, None]}, {"past": "x"}, "leave it out of the covariates", {"past": []}, [1, 1]),
    ],
)
def test_the_advice_of_a_refusal_mends_the_series(columns, settings, advice, mended, expected):
    with pytest.raises(RecSparkError, match=advice):
        all_series(columns, **settings)

    (series,) = all_series(columns, **settings | mended)

    assert expected == history(series)


def test_an_absent_step_keeps_the_last_price_and_weather_but_is_no_holiday():
    columns = {
        "ds": [1, 1, 3, 4],
        "price": [2, 4, 5, 6],
        "weather": ["rain", "rain", "sun", "hail"],
        "holiday": [None, "fair", None, None],
    }
    categories = {"weather": ("sun", "rain"), "holiday": (None, "fair")}
    settings = {"past": ["price", *categories], "categorical": list(categories), "gaps": "zero", "aggregate": "sum"}

    (series,) = all_series(columns, fitted={"categories": categories}, **settings)

    assert series.values[:4].T.tolist() == [[2, 0, 1, 1], [3, 3, 5, 6], [2, 2, 1, 0], [2, 1, 1, 1]]


@pytest.mark.parametrize(
    ("frequency", "length", "cycles"),
    [
        (1, 999, ()),
        ("h", 700, ("day", "week")),
        ("D", 220, ("week",)),
        ("D", 730, ("week", "month", "year")),
        ("M", 36, ("year",)),
        ("Y", 50, ()),
    ],
)
def test_calendar_features_follow_from_the_frequency_and_the_length(frequency, length, cycles):
    assert cycles_for(Series(frequency=frequency, horizon=1), length) == cycles


def test_calendar_features_can_be_turned_off():
    assert cycles_for(Series(frequency="D", horizon=1, calendar=False), 730) == ()


def test_a_calendar_feature_is_the_angle_of_a_time_within_its_cycle():
    features = cycle_features(("day", "month"), np.array(["2023-02-15T00:00", "2023-02-01T06:00"], "datetime64[us]"))

    angle = 2 * np.pi / 28 / 4
    np.testing.assert_allclose(features, [[0, 1], [1, 0], [0, np.sin(angle)], [-1, np.cos(angle)]], atol=1e-9)


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ({"quantiles": [0.1, 0.1]}, "a level is given twice"),
        ({"quantiles": [10, 90]}, "less than 1"),
        ({"categorical": ["kind"]}, "must also be in `future`"),
        ({"origins": 2, "validation": 4}, "either `origins` or `validation`"),
        ({"frequency": "W-WED", "aggregate": "sum"}, "weeks from Monday, so write W"),
        ({"stride": 3}, "cannot exceed `horizon`"),
    ],
)
def test_a_mistaken_series_section_is_explained(series, message):
    with pytest.raises(RecSparkError, match=message):
        parse_config({"name": "a", "series": {"frequency": 1, "horizon": 2} | series, "model": {"type": "nhits"}})


def test_covariates_are_fitted_on_the_training_steps_of_long_series_and_on_all_of_a_short_one(spark):
    series = Series(frequency=1, horizon=2, gaps="zero", past=["price", "kind"], categorical=["kind"])
    rows = [("a", 1, 1.0, 2.0, "x"), ("a", 3, 1.0, 4.0, "x"), ("a", 6, 1.0, 99.0, "late"), ("new", 6, 1.0, 6.0, None)]
    frame = spark.createDataFrame(rows, "unique_id string, ds long, y double, price double, kind string")

    spec, _ = fit_covariates(SeriesRows(frame, newest=6), SeriesSpec(series=series, scaling={}))

    assert spec.scaling == {"price": pytest.approx((4, np.std([2, 4, 6])))}
    assert spec.categories == {"kind": ("x", None)}


def test_a_plan_replaces_the_future_rows_and_its_other_days_and_series_are_unused(spark):
    series = Series(frequency="D", horizon=1, future=["promotion"])
    first, second = date(2024, 1, 1), date(2024, 1, 2)
    past = spark.createDataFrame(
        [(7, first, 5.0, 0.0), (7, second, None, 0.0)], "unique_id int, ds date, y double, promotion double"
    )
    plan = spark.createDataFrame(
        [(name, day, 1.0) for name in ("7", "8", "other") for day in (first, second)],
        "unique_id string, ds date, promotion double",
    )

    rows = with_plan(past, plan, series, newest=None).orderBy("ds").drop("ds").collect()

    assert list(map(tuple, rows)) == [(7, 5, 0), (7, None, 1)]


def test_absent_and_future_steps_take_a_side_tables_values_from_before_them(spark, tmp_path):
    prices = tmp_path / "prices.csv"
    prices.write_text(
        "unique_id,since,price\na,2023-12-01,1\na,2024-01-01 12:00,2\na,2024-01-04 12:00,3\na,2024-02-01,4\n"
    )
    settings = {
        "name": "a",
        "workspace": str(tmp_path / "work"),
        "data": {"joins": [{"source": str(prices), "key": "unique_id", "time": "since"}]},
        "series": {"frequency": "D", "horizon": 2, "gaps": "zero", "future": ["price"]},
        "model": {"type": "nhits"},
    }
    context = context_of(settings)
    spec = SeriesSpec(series=context.config.series, scaling={"price": (0, 1)})
    history = spark.createDataFrame(
        [("a", date(2024, 1, day), 5.0) for day in (1, 3)], "unique_id string, ds date, y double"
    )

    rows = rows_to_forecast_from(context, context.config, spec, history, None).frame.orderBy("ds").collect()

    assert [(row.y, row.price) for row in rows] == [(5, 1), (None, 2), (5, 2), (None, 2), (None, 3)]
