"""Forecasters, from rows to series to the registry."""

from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from utilsforecast import losses

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.config.series import Series
from rec_spark.datasets.opening import open_sources
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.predictor import forecast
from rec_spark.forecasting.series import SeriesSpec, split_series
from rec_spark.forecasting.windows import ForecastMetrics, Panel
from rec_spark.synthetic.series import generate_demand
from tests.configs import context_of

COLUMNS = ["store", "day", "forecast", "nhits", "lstm"]


def one_series(times, *, frequency=1, y=None, min_length=2, **more):
    roles = {role: [role] for role in more}
    spec = SeriesSpec(series=Series(frequency=frequency, horizon=2, **roles), scaling={})
    columns = {"unique_id": ["a"] * len(times), "ds": times, "y": y or [1.0] * len(times), **more}
    (actual,) = split_series(
        spec, {name: pa.array(values) for name, values in columns.items()}, min_length=min_length, ahead=True
    )
    return actual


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
    ],
)
def test_times_go_on_at_their_frequency(frequency, times, following):
    actual = one_series(times, frequency=frequency).next_times

    assert list(actual) == (following if frequency == 5 else list(pd.to_datetime(following)))


@pytest.mark.parametrize(
    ("times", "more", "message"),
    [
        ([1, 2, 4], {}, "has a gap: at the frequency 1, it needs a row at 3"),
        ([1, 2, 3], {"y": [1.0, None, 3.0]}, "lacks y at 2"),
        ([1, 2, 2], {}, "has more than one row at 2"),
        ([1, 2], {"min_length": 3}, "is too short: it has 2 value"),
        ([1, 2, 3], {"y": [1.0, 2.0, None], "future": [1, 1, 1]}, "lacks its future covariate future at 4"),
        ([1, 2], {"past": [1, None]}, "lacks past at 2"),
        ([1, 2], {"static": [1, 2]}, "has 2 values of the static covariate static"),
    ],
)
def test_a_faulty_series_is_named(times, more, message):
    with pytest.raises(RecSparkError, match=f"The series a {message}"):
        one_series(times, **more)


def test_the_metrics_and_the_seasonal_naive_equal_utilsforecasts():
    values = np.random.default_rng(0).gamma(5, size=(3, 20)).astype(np.float32)
    panel, metrics = Panel.of(list(values[:, :, None])), ForecastMetrics(held_out=6, season=4)
    totals = np.zeros(metrics.size)

    metrics.add(totals, panel, panel.seasonal_naive(*panel.held_out_cuts(6, 6), season=4, horizon=6))

    rows = pd.DataFrame({"unique_id": np.repeat(range(3), 20), "ds": np.tile(range(20), 3), "y": values.ravel()})
    train, held = rows[rows.ds < 14], rows[rows.ds >= 14].assign(naive=values[:, [10, 11, 12, 13, 10, 11]].ravel())
    expected = {
        "mase": losses.mase(held, ["naive"], 4, train).naive.mean(),
        "smape": 200 * losses.smape(held, ["naive"]).naive.mean(),
        "mae": losses.mae(held, ["naive"]).naive.mean(),
        "rmse": losses.mse(held, ["naive"]).naive.mean() ** 0.5,
    }
    assert metrics.summarize(totals) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["nhits", "lstm"])
def test_our_windows_give_the_forecasts_of_neuralforecasts_own_predict(kind):
    from neuralforecast.tsdataset import TimeSeriesDataset

    settings = {
        "name": "a",
        "series": {"frequency": 1, "horizon": 3},
        "model": {"type": kind, "width": 8, "log": False},
    }
    config = parse_config(settings)
    network = ForecastNetwork(config.variants()[kind].model, SeriesSpec(series=config.series, scaling={})).eval()
    # Both fill a window. We pad a shorter one with its mean, where neuralforecast pads it with zeros.
    values, lengths = np.random.default_rng(0).normal(9, 2, 46).astype(np.float32), np.array([25, 21])
    rows = pd.DataFrame({"unique_id": np.repeat([0, 1], lengths), "ds": range(46), "y": values})

    ours = forecast(network, Panel(values[:, None], lengths), np.array([0, 1]), lengths)

    network.model.trainer_kwargs |= {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": 1}
    with torch.random.fork_rng():
        theirs = network.model.predict(TimeSeriesDataset.from_df(rows)[0])
    np.testing.assert_allclose(ours.ravel(), theirs.ravel(), rtol=1e-4)


def test_a_wide_file_becomes_long_rows(spark, tmp_path):
    (tmp_path / "m4.csv").write_text('"V1","V2","V3","V4"\n"H1","605","586","5.5"\n"H2","1","2",\n')
    settings = {
        "name": "a",
        "workspace": str(tmp_path),
        "data": {"source": str(tmp_path / "m4.csv")},
        "model": {"type": "nhits"},
    }

    opened = open_sources(context_of(settings | {"series": {"layout": "wide", "frequency": 1, "horizon": 1}}))["train"]

    expected = [("H1", 1, 605), ("H1", 2, 586), ("H1", 3, 5.5), ("H2", 1, 1), ("H2", 2, 2)]
    assert sorted(map(tuple, opened.readable.collect())) == expected


@pytest.fixture(scope="module")
def demand(spark, tmp_path_factory):
    """The example config with tiny networks, on two real ranks. The source ends with planned promotions."""
    folder = tmp_path_factory.mktemp("demand")
    rows = generate_demand(stores=9, days=140, ahead=7)
    rows.to_csv(folder / "demand.csv", index=False)
    small = {"width": 32, "input_size": 14, "windows": 64}
    overrides = {
        "workspace": str(folder),
        "data.source": str(folder / "demand.csv"),
        "models": {"nhits": {"type": "nhits", **small}, "lstm": {"type": "lstm", **small, "train": {"max_steps": 20}}},
        "train": {
            "processes": 2,
            "max_steps": 150,
            "learning_rate": 0.01,
            "batch_size": 4,
            "eval_every": 50,
            "reader": "arrow",
        },
    }
    pipeline = Pipeline.from_yaml("conf/forecast.yaml", overrides=overrides)
    result = pipeline.run()
    stored = ordered(pipeline.forecast().toPandas())
    return SimpleNamespace(
        pipeline=pipeline, result=result, rows=rows, stored=stored, model=mlflow.pyfunc.load_model(result.model_uri)
    )


def ordered(frame):
    return frame.assign(day=pd.to_datetime(frame.day).dt.as_unit("ns")).sort_values(
        ["store", "day"], ignore_index=True
    )[COLUMNS]


@pytest.mark.slow
def test_the_models_are_compared_and_forecast_is_the_best_on_validation(demand):
    metrics, stored = demand.result.metrics, demand.stored

    assert metrics["mase"] == metrics["nhits_mase"] < min(metrics["lstm_mase"], 0.6 * metrics["baseline_mase"])
    assert stored.forecast.tolist() == stored.nhits.tolist() != stored.lstm.tolist()
    assert stored.day.tolist() == pd.to_datetime(demand.rows[demand.rows.sales.isna()].day).tolist()


@pytest.mark.slow
def test_the_stored_history_spark_pandas_polars_and_the_reloaded_model_agree(spark, demand):
    rows = demand.rows.sample(frac=1, random_state=0)
    past, planned = rows[rows.sales.notna()], rows[rows.sales.isna()][["store", "day", "promotion"]]
    as_dict = rows.assign(day=rows.day.astype(str)).to_dict("list")

    forecasts = [
        demand.pipeline.forecast(
            spark.createDataFrame(pa.Table.from_pandas(past, preserve_index=False)), future=planned
        ).toPandas(),
        demand.pipeline.forecast(rows),
        demand.pipeline.forecast(pl.from_pandas(rows)).to_pandas(),
        demand.model.predict(rows),
        demand.model.predict(as_dict),
    ]

    for frame in forecasts:
        pd.testing.assert_frame_equal(ordered(frame), demand.stored, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_future_covariate_changes_the_forecasts_and_a_missing_one_is_named(demand):
    rows, is_ahead = demand.rows, demand.rows.sales.isna()

    without, with_promotion = (
        demand.model.predict(rows.assign(promotion=rows.promotion.mask(is_ahead, promotion))) for promotion in (0, 1)
    )

    assert (with_promotion.forecast > 1.1 * without.forecast).mean() > 0.9
    with pytest.raises(RecSparkError, match=r"The series store_\d lacks its future covariate promotion at 2024-05-20"):
        demand.pipeline.forecast(rows[~is_ahead])


@pytest.mark.slow
def test_the_registered_model_holds_no_series_and_the_report_plots_some(demand):
    folder = Path(mlflow.artifacts.download_artifacts(demand.result.model_uri))
    report = Path(demand.pipeline.config.workspace, "demand", "report.html").read_text()

    assert not [path for path in folder.rglob("*") if path.is_file() and b"store_3" in path.read_bytes()]
    assert report.count('<img alt="store_') == 6
