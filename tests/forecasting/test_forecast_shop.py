"""A shop's transactions, with side tables and a new product, from the example config to the registered model."""

import base64
import json
import re
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline
from rec_spark.synthetic.series import generate_shop
from tests.commands import CHECKOUT
from tests.ranks import launch_here

pytestmark = pytest.mark.slow
QUANTILES = ["forecast_q10", "forecast_q50", "forecast_q90"]
DAYS = pd.date_range("2024-01-01", periods=140 + 14)


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    tables = generate_shop(products=30, days=140)
    for name, rows in tables.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    tables["holidays"] = tables["holidays"].astype({"time": "datetime64[ns]"})

    def open_pipeline(**train):
        overrides = {"model": {"type": "lstm", "width": 16}, "train": {"reader": "arrow", **train}}
        return Pipeline.from_yaml(CHECKOUT / "conf/shop_sales.yaml", overrides=overrides)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        pipeline = open_pipeline(max_steps=200, learning_rate=0.02, refit=False)
        result = pipeline.run()
        report = (folder / "work/shop_sales/report.html").read_text()
        summary = json.loads((folder / "work/shop_sales/summary.json").read_text())
        stored = ordered(pipeline.forecast().toPandas())
        yield SimpleNamespace(
            open=open_pipeline,
            pipeline=pipeline,
            result=result,
            report=report,
            summary=summary,
            stored=stored,
            **tables,
        )


def ordered(forecasts):
    forecasts = forecasts.assign(time=pd.to_datetime(forecasts.time).dt.as_unit("ns"))
    return forecasts.sort_values(["product", "time"], ignore_index=True)[["product", "time", "forecast", *QUANTILES]]


def request_of(shop):
    """The transactions, and a row with the covariates for each product and day."""
    days = shop.products.merge(pd.DataFrame({"time": DAYS}), how="cross").merge(shop.holidays, how="left")
    return pd.concat([shop.transactions, days], ignore_index=True)


def daily_sales(shop):
    days = shop.transactions.assign(time=shop.transactions.time.dt.normalize())
    sales = days.pivot_table("units", "time", "product", "sum").reindex(DAYS[:140])
    return sales.fillna(0).where(sales.ffill().notna())


def test_the_network_beats_the_baselines_with_calibrated_quantiles_on_the_test_steps(shop):
    metrics = shop.result.metrics
    counts = {(data.by, data.value): data.count for data in shop.result.slices}

    assert shop.result.chosen == "lstm"
    assert metrics["wql"] < 0.9 * metrics["seasonal_quantiles_wql"] < metrics["baseline_wql"]
    assert 0.75 < metrics["coverage"] < 0.92
    assert counts == {("origin", "1"): 29 * 14} | {("step ahead", str(step)): 29 for step in range(1, 15)}


def test_the_new_product_is_counted_and_forecast_like_the_others(shop):
    absent_steps = int((daily_sales(shop) == 0).sum().sum())

    assert shop.summary["counts"] == {"series": 30, "too_short_to_hold_out": 1, "absent_steps": absent_steps}
    assert shop.stored.time.tolist() == 30 * list(DAYS[140:])
    assert shop.stored[shop.stored["product"] == "product_29"].forecast.mean() > 2
    assert (np.diff(shop.stored[QUANTILES], prepend=0) >= 0).all()


def test_the_registered_model_gives_the_same_quantiles_and_times(shop):
    served = mlflow.pyfunc.load_model(shop.result.model_uri).predict(request_of(shop))

    pd.testing.assert_frame_equal(ordered(served), shop.stored, atol=1e-3, rtol=0)


def test_a_plan_for_all_days_and_more_products_replaces_the_calendars_future(shop):
    plan = pd.MultiIndex.from_product([[*shop.products["product"], "unknown"], DAYS], names=["product", "time"])

    planned = ordered(shop.pipeline.forecast(future=plan.to_frame(index=False).assign(holiday="fair")).toPandas())

    is_ordinary = ~shop.stored.time.isin(shop.holidays.time) & (shop.stored.time.dt.dayofweek < 6)
    assert planned[["product", "time"]].equals(shop.stored[["product", "time"]])
    assert planned.forecast[is_ordinary].sum() > 2 * shop.stored.forecast[is_ordinary].sum()


def test_the_report_draws_the_bands_and_the_backtest(shop):
    images = dict(re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', shop.report))

    assert b"10% to 90%" in base64.b64decode(images["product_0"])
    assert "wql by step ahead" in images


def test_a_baseline_that_beats_the_network_is_served_even_after_a_refit_and_the_user_is_told(shop, capsys):
    result = shop.open(max_steps=1, refit=True).run()

    served = ordered(mlflow.pyfunc.load_model(result.model_uri).predict(request_of(shop)))

    last_weeks = daily_sales(shop).product_0[-91:]
    medians = last_weeks.groupby(last_weeks.index.dayofweek).median()
    assert served.forecast[:14].tolist() == medians[DAYS[140:].dayofweek].tolist()
    assert result.chosen == "seasonal_quantiles"
    assert result.metrics["wql"] == result.metrics["seasonal_quantiles_wql"] < result.metrics["lstm_wql"]
    assert "The forecasts will be each season's own quantiles" in capsys.readouterr().err
