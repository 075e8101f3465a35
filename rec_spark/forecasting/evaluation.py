"""Measure a forecaster on each series' held-out steps beside the baselines, and chart a few of its forecasts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.series import BASELINES, MEDIAN, SEASONAL_NAIVE
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.backtests import Backtest
from rec_spark.forecasting.baselines import FLAT
from rec_spark.forecasting.frames import map_series, series_key
from rec_spark.forecasting.metrics import ForecastMetrics
from rec_spark.forecasting.rows import SeriesRows
from rec_spark.forecasting.selection import BLEND, network_names, selection_of
from rec_spark.forecasting.spec import spec_of
from rec_spark.forecasting.windows import Panel
from rec_spark.metrics.definitions import Metric
from rec_spark.workspace.manifests import Chart, EvaluationResults, Slice
from rec_spark.workspace.omissions import Omissions

_PLOTTED_SERIES = 6
# The plotted series are the first of so many that are long enough to be held out.
_CANDIDATES_TO_PLOT = 200
# A chart shows this many horizons of history before the forecast starts.
_PLOTTED_HORIZONS = 3


def measure_with_baselines(
    rows: SeriesRows, split_name: str, bundle: Bundle, *, series_count: int, metric: Metric
) -> EvaluationResults:
    """`model` is the method that gives the forecasts. The networks are also named if it is not the only one."""
    networks = network_names(bundle)
    chosen = selection_of(bundle).baseline or networks[0]
    backtest = Backtest.of_split(bundle, spec_of(bundle).series, split_name, rows)
    measured = backtest.metric_totals(
        rows, list(dict.fromkeys([*networks, *BASELINES, chosen, FLAT])), series_count=series_count
    )
    against_flat = _paired_results(backtest.metrics, {"model": measured[chosen], FLAT: measured.pop(FLAT)})
    gains = map(metric.merit, against_flat.differences[FLAT].get(metric.name, ()))
    totals = {"model": measured[chosen]} | {
        name: measured[name] for name in measured if name != BLEND and (name != chosen or [name] != networks)
    }
    omissions = Omissions()
    charts: tuple[Chart, ...] = ()
    with omissions.optional("the charts"):
        charts = _charts(rows, backtest, list(dict.fromkeys([chosen, *networks])))
    return _paired_results(
        backtest.metrics,
        totals,
        slices=_slices(backtest.metrics, totals),
        charts=charts,
        chosen={SEASONAL_NAIVE: "seasonal_naive", BLEND: "blend"}.get(chosen, chosen),
        could_be_luck=any(gain <= 0 for gain in gains),
        omitted=omissions.reasons,
    )


def _paired_results(metrics: ForecastMetrics, totals: Mapping[str, np.ndarray], **fields: Any) -> EvaluationResults:
    return EvaluationResults.with_intervals(
        {name: metrics.summarize(method_totals) for name, method_totals in totals.items()},
        {name: metrics.replicates(method_totals) for name, method_totals in totals.items()},
        **fields,
    )


def _slices(metrics: ForecastMetrics, totals: Mapping[str, np.ndarray]) -> tuple[Slice, ...]:
    """Origins are numbered from the earliest, and both they and the steps ahead from 1."""
    return tuple(
        Slice(
            by=by,
            value=f"{members.start + 1} to {members.stop}" if len(members) > 1 else str(members.stop),
            count=metrics.count(totals["model"], group),
            methods={name: metrics.summarize(method_totals, group) for name, method_totals in totals.items()},
        )
        for group, (by, members) in enumerate(metrics.groups)
    )


def _charts(rows: SeriesRows, backtest: Backtest, methods: list[str]) -> tuple[Chart, ...]:
    key = series_key(rows.frame, backtest.series)
    first_keys = rows.frame.select(key.alias("key")).distinct().orderBy("key").limit(_CANDIDATES_TO_PLOT)
    candidates = rows.frame.where(key.isin([row["key"] for row in first_keys.collect()]))

    def draw(columns: Columns) -> Iterator[list[pa.Array]]:
        for names, panel in backtest.panels(columns):
            charts = []
            for name, start, length in sorted(zip(names, panel.starts, panel.lengths, strict=True))[:_PLOTTED_SERIES]:
                chart = _chart(name, Panel.of([panel.values[start : start + length]]), backtest, methods)
                charts.append((name, chart.model_dump_json()))
            yield [pa.array(values) for values in zip(*charts, strict=True)]

    workers = backtest.predictor.workers(candidates.sparkSession)
    drawn = map_series(candidates, backtest.series, draw, ["string", "string"], workers=workers).toDF("name", "chart")
    return tuple(Chart.model_validate_json(row["chart"]) for row in drawn.orderBy("name").take(_PLOTTED_SERIES))


def _chart(name: str, panel: Panel, backtest: Backtest, methods: list[str]) -> Chart:
    """Chart one series' actual values, each method's median a horizon at a time, and the first method's intervals."""
    series, step_count = backtest.series, backtest.step_count
    actual = panel.values[-(step_count + _PLOTTED_HORIZONS * series.horizon) :, 0].astype(float)
    known = np.flatnonzero(~np.isnan(actual))
    lines = {"actual": ((known + step_count - len(actual)).tolist(), actual[known].tolist())}

    cuts = panel.cuts_before_end(np.arange(step_count, 0, -series.horizon))
    steps = [float(step) for step in range(step_count)]
    at_level = {}
    for method in methods:
        forecasts = np.concatenate(backtest.predictor().quantiles(method, panel, cuts))[:step_count]
        at_level[method] = dict(zip(series.levels, forecasts.T.tolist(), strict=True))
        lines[method.removeprefix("_")] = (steps, at_level[method][MEDIAN])
    levels = series.levels
    bands = {
        f"{100 * low:g}% to {100 * high:g}%": (steps, at_level[methods[0]][low], at_level[methods[0]][high])
        for low, high in zip(levels[: len(levels) // 2], reversed(levels), strict=False)
    }
    return Chart(title=name, axes=("steps from the forecast's start", series.target), lines=lines, bands=bands)
