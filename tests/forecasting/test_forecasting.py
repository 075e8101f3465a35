"""Forecasters of regular series, from their rows to the registry."""

from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.datasets.opening import open_sources
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.predictor import forecast
from rec_spark.forecasting.seasonal import seasonal_anchor
from rec_spark.forecasting.spec import SeriesSpec
from rec_spark.forecasting.windows import Cuts, Panel
from rec_spark.synthetic.series import generate_demand
from tests.configs import context_of

COLUMNS = ["store", "day", "forecast", "nhits", "lstm"]


@pytest.mark.parametrize("kind", ["nhits", "lstm"])
def test_our_windows_give_the_forecasts_of_neuralforecasts_own_predict(kind):
    from neuralforecast.tsdataset import TimeSeriesDataset

    settings = {
        "name": "a",
        "series": {"frequency": 1, "horizon": 3},
        "model": {"type": kind, "width": 8, "log": False},
    }
    config = parse_config(settings)
    spec = SeriesSpec(series=config.series, scaling={}, is_anchored=False)
    network = ForecastNetwork(config.variants()[kind].model, spec).eval()
    # Both fill a window. We pad a shorter one with its mean, where neuralforecast pads it with zeros.
    values, lengths = np.random.default_rng(0).normal(9, 2, 46).astype(np.float32), np.array([25, 21])
    rows = pd.DataFrame({"unique_id": np.repeat([0, 1], lengths), "ds": range(46), "y": values})

    ours = forecast(network, Panel(values[:, None], lengths), Cuts(np.array([0, 1]), lengths))

    network.model.trainer_kwargs |= {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": 1}
    with torch.random.fork_rng():
        theirs = network.model.predict(TimeSeriesDataset.from_df(rows)[0])
    np.testing.assert_allclose(ours.ravel(), theirs.ravel(), rtol=1e-4)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        pytest.param([2, -2, 1, -1], 1, id="alike: the last season"),
        pytest.param([1, -1, 1, 0], 1, id="a missing step: the season before"),
        pytest.param([1, -1, 0.5, -0.5], 0.75 * 0.5**0.5, id="noisy: the mean season, shrunk"),
        pytest.param([1, -1, -1, 1], 0, id="unlike: the window's mean"),
    ],
)
def test_the_first_guess_follows_how_far_the_seasons_resemble_each_other(history, expected):
    history = torch.tensor([history], dtype=torch.float32)

    anchor = seasonal_anchor(history, (history != 0).float(), season=2, horizon=3)

    assert anchor[0].tolist() == pytest.approx([expected, -expected, expected], abs=2e-3)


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
            "refit": False,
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
    assert demand.result.chosen == "nhits"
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
