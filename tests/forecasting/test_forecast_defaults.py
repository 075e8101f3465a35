"""A forecaster with no option set, on a nightly export of an hourly log that has an unreadable row."""

from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.forecasting.evaluation import measure_with_baselines
from rec_spark.forecasting.family import Forecasters
from rec_spark.forecasting.inputs import ingested_rows, rows_to_forecast_from
from rec_spark.forecasting.selection import selection_of
from rec_spark.forecasting.series import split_series
from rec_spark.forecasting.spec import SeriesSpec, spec_of
from rec_spark.lake.settings import with_settings
from rec_spark.workspace.manifests import EvaluateManifest, IngestManifest, PrepareManifest, TrainManifest
from rec_spark.workspace.model_copies import model_with_alias
from tests.configs import context_of
from tests.ranks import launch_here

pytestmark = pytest.mark.slow
# The export ran at 03:00 on Monday 4 March.
HOURS = pd.date_range("2024-01-01", "2024-03-04 02:00", freq="h")
NEXT_DAYS = list(pd.date_range("2024-03-04", periods=7))
STORES = [f"store_{number}" for number in range(8)]


@pytest.fixture(scope="module")
def stores(spark, tmp_path_factory):
    """Each sells about 960 units a day, but none on Sundays. The last week is much noisier than the others."""
    folder = tmp_path_factory.mktemp("stores")
    generator = np.random.default_rng(0)
    log = pd.DataFrame([(store, hour) for store in STORES for hour in HOURS], columns=["store", "time"])
    days = (log.time - HOURS[0]).dt.days
    levels = 1 + generator.uniform(-1, 1, (8, 64)) * np.where(np.arange(64) >= 56, 0.3, 0.02)
    log["units"] = 40 * levels[log.index // len(HOURS), days] * (log.time.dt.dayofweek < 6)
    text = log.to_csv(index=False)
    (folder / "log.csv").write_text(text + "store_0,2024-01-10 12:30:00,many\n")
    roles = {"id": "store", "time": "time", "target": "units", "frequency": "D", "season": 7, "horizon": 7}
    settings = {
        "name": "stores",
        "workspace": str(folder / "work"),
        "data": {"source": str(folder / "log.csv"), "max_rejected": 0.01},
        "series": roles | {"aggregate": "sum", "gaps": "zero", "quantiles": [0.1, 0.5, 0.9]},
        "model": {"type": "nhits", "width": 8},
        "train": {"max_steps": 2, "reader": "arrow"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = Pipeline(settings).run()
    context = context_of(settings)
    trained = context.result_of(TrainManifest)
    return SimpleNamespace(
        settings=settings,
        log=log,
        result=result,
        context=context,
        chosen=context.bundle(trained),
        served=context.bundle(trained.to_register),
        tables=IngestedTables(context, context.result_of(IngestManifest)),
    )


def days_and_sales(forecasts):
    sales = forecasts.groupby(pd.to_datetime(forecasts.time)).forecast.median()
    return list(sales.index), (sales > 600).tolist()


def test_the_figures_come_from_steps_that_neither_chose_nor_calibrated(stores):
    assert stores.result.metrics_split == "test"
    assert stores.result.metrics["coverage"] < 0.5


def test_no_coverage_is_reported_on_the_steps_that_calibrated(stores):
    config = stores.context.config
    rows = ingested_rows(stores.tables, config, spec_of(stores.chosen))

    results = measure_with_baselines(rows, "validation", stores.chosen, series_count=8, metric=config.gate_metric)

    assert "wql" in results.methods["model"]
    assert "coverage" not in results.methods["model"]
    assert [each.value for each in results.slices if each.by == "origin"] == ["1", "2", "3"]


def test_the_served_model_learns_from_every_step_and_is_calibrated_on_the_latest(stores):
    before, after = (selection_of(bundle).factors["baseline"] for bundle in (stores.chosen, stores.served))

    assert spec_of(stores.served).series.held_out == {"validation": 0, "test": 0}
    assert after[0] > 2 * before[0]


def test_the_gate_gets_paired_intervals_against_the_baseline_and_the_champion(stores):
    context = stores.context
    evaluated = context.result_of(EvaluateManifest)
    champion = model_with_alias(context, "champion").before_refit(context)

    paired = Forecasters(context, context.config).compare(
        stores.tables.ingested, context.result_of(PrepareManifest), "test", stores.chosen, champion
    )

    low, high = evaluated.differences["baseline"]["wql"]
    assert low <= evaluated.metrics["wql"] - evaluated.metrics["baseline_wql"] <= high
    assert not evaluated.could_be_luck
    assert paired.differences["champion"]["wql"] == pytest.approx((0, 0))
    assert paired.intervals["champion"]["wql"] == pytest.approx(evaluated.intervals["model"]["wql"])


def test_the_unfinished_day_is_not_learned_from_and_the_rejected_rows_day_is_missing(stores):
    spec = spec_of(stores.chosen)
    rows = ingested_rows(stores.tables, stores.context.config, spec)
    table = rows.frame.where("store = 'store_0'").toArrow()
    columns = {name: table[name].combine_chunks() for name in spec.series.columns}

    (series,) = split_series(spec, columns, ahead=False, newest=rows.newest)

    assert len(series.times) == 63
    assert np.flatnonzero(np.isnan(series.values[:, 0])).tolist() == [9]


def test_the_unfinished_day_is_forecast_from_an_input_and_by_the_registered_model(stores, tmp_path):
    conf, history, output = (tmp_path / name for name in ("conf.yaml", "history.csv", "forecasts.csv"))
    conf.write_text(yaml.safe_dump(stores.settings))
    stores.log.to_csv(history, index=False)

    assert main(["forecast", str(conf), "--input", str(history), "--output", str(output)]) == 0
    batch = pd.read_csv(output)
    served = mlflow.pyfunc.load_model(stores.result.model_uri).predict(stores.log)

    assert days_and_sales(batch) == days_and_sales(served) == (NEXT_DAYS, [True] * 6 + [False])


def test_the_days_do_not_depend_on_the_callers_zone(spark, stores):
    with with_settings(spark, {"spark.sql.session.timeZone": "America/New_York"}):
        batch = Pipeline(stores.settings).forecast().toPandas()
    in_new_york = stores.log.time.dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    served = mlflow.pyfunc.load_model(stores.result.model_uri).predict(stores.log.assign(time=in_new_york))

    assert days_and_sales(batch) == days_and_sales(served) == (NEXT_DAYS, [True] * 6 + [False])


def test_a_mistyped_year_is_refused_before_any_step_is_filled(spark, tmp_path):
    rows = pd.DataFrame({"ds": [*pd.date_range("2024-01-01", periods=60), pd.Timestamp("2025-02-01")], "y": 1.0})
    series = {"frequency": "D", "horizon": 7, "gaps": "zero"}
    pipeline = Pipeline(
        {"name": "a", "workspace": str(tmp_path), "series": series, "model": {"type": "nhits"}}, source=rows
    )
    pipeline.ingest()

    with pytest.raises(RecSparkError, match="at 2025-02-01, far after the other rows"):
        pipeline.prepare()


def test_an_inputs_rejected_row_is_no_zero_and_one_with_no_time_is_refused(spark, tmp_path):
    settings = {"name": "a", "workspace": str(tmp_path), "data": {"max_rejected": 0.5}, "model": {"type": "nhits"}}
    context = context_of(settings | {"series": {"frequency": 1, "horizon": 1, "gaps": "zero"}})
    spec = SeriesSpec(series=context.config.series, scaling={})

    def read(*rows):
        frame = spark.createDataFrame([("1", "5"), ("4", "7"), *rows], "ds string, y string")
        return rows_to_forecast_from(context, context.config, spec, frame, None).frame.toArrow()

    table = read(("2", "many"))
    (series,) = split_series(spec, {name: table[name].combine_chunks() for name in table.column_names}, ahead=False)

    np.testing.assert_array_equal(series.values[:, 0], [5, np.nan, 0, 7])
    with pytest.raises(RecSparkError, match=r"1 rejected row.* no readable unique_id or ds"):
        read(("two", "6"))
