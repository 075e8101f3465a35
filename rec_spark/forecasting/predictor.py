"""The served forecaster. It stores no series, so each request brings its own history."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.config.series import DEFAULT_ID, MEDIAN, ONLY_SERIES
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.baselines import BASELINE_METHODS, baseline_history
from rec_spark.forecasting.chronos import Chronos
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.selection import BLEND, CHRONOS, calibrated, network_names, selection_of
from rec_spark.forecasting.series import OneSeries, in_batches, request_rows, split_series
from rec_spark.forecasting.spec import SeriesSpec, spec_of
from rec_spark.forecasting.windows import Cuts, Panel
from rec_spark.serving.devices import torch_device
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import Runtime

_WINDOWS_PER_BATCH = 1024


@torch.no_grad()
def forecast(network: ForecastNetwork, panel: Panel, cuts: Cuts) -> np.ndarray:
    """Forecast each window, as [W, H, Q], from its series' steps before the cut and from its future covariates."""
    device = next(network.parameters()).device
    results = []
    for start in range(0, len(cuts.steps), _WINDOWS_PER_BATCH):
        batch = Cuts(*(part[start : start + _WINDOWS_PER_BATCH] for part in cuts))
        windows, mask = panel.windows(batch, network.input_size, network.horizon)
        forecasts, _ = network(torch.from_numpy(windows).to(device), torch.from_numpy(mask).to(device))
        results.append(forecasts.cpu().numpy())
    return panel.bounded(cuts, np.concatenate(results))


class ForecastPredictor:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.spec = spec_of(bundle)
        self.selection = selection_of(bundle)
        self.networks: dict[str, ForecastNetwork] = {}
        """The networks by name. The one that did best on validation is first."""
        self._bundle, self._device = bundle, torch_device(runtime.device)
        for folder in (bundle.weights, *bundle.other_models) if network_names(bundle) else ():
            options = Weights.read(storage.join(folder, MANIFEST)).model
            network = ForecastNetwork(options, self.spec)
            network.load_state_dict(read_tensors(storage.join(folder, DENSE)))
            self.networks[options["name"]] = network.to(self._device).eval()

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        series = self.spec.series
        names = [series.id, series.time, *series.forecast_columns(list(self.networks))]
        tables = []
        spec = self.spec
        zone = None if spec.time_form.zone == "UTC" else spec.time_form.zone
        if spec.follows_request_zone:
            spec = spec.model_copy(update={"time_form": spec.time_form.model_copy(update={"zone": None})})
        for arrays in self.next_steps(spec, *request_rows(spec, self._read(request))):
            if pa.types.is_timestamp(arrays[1].type):
                arrays[1] = arrays[1].cast(pa.timestamp("us", zone))
            tables.append(pa.table(arrays, names))
        if not tables:
            return pd.DataFrame(columns=names)
        return pa.concat_tables(tables).to_pandas(date_as_object=False, coerce_temporal_nanoseconds=True)

    def next_steps(self, spec: SeriesSpec, columns: Columns, newest: int | None) -> Iterator[list[pa.Array]]:
        """Yield, for some series at a time, the ids and times of the next horizon, and then its `forecast_columns`."""
        series = spec.series
        all_series = split_series(spec, columns, ahead=True, newest=newest)
        for batch in in_batches(all_series, numbers_each=baseline_history(series)):
            ids = columns[series.id].take(np.repeat([one_series.row for one_series in batch], series.horizon))
            times = pa.array(np.concatenate([one_series.next_times for one_series in batch]))
            if spec.whole_days:
                times = times.cast(pa.date32())
            elif series.has_dates:
                times = times.cast(pa.timestamp("us", "UTC"))
            yield [ids, times, *(pa.array(values.ravel()) for values in self._forecast_columns(batch))]

    def quantiles(self, method: str, panel: Panel, cuts: Cuts) -> np.ndarray:
        """Return the calibrated forecasts of one method, [W, H, Q]."""
        series = self.spec.series
        forecasts = self.uncalibrated(method, panel, cuts)
        if factors := self.selection.factors.get(method):
            return panel.bounded(cuts, calibrated(forecasts, series.levels, factors))
        return forecasts

    def uncalibrated(self, method: str, panel: Panel, cuts: Cuts) -> np.ndarray:
        if method in self.networks:
            return forecast(self.networks[method], panel, cuts)
        if method == BLEND:
            return np.sum(
                [weight * self.uncalibrated(each, panel, cuts) for each, weight in self.selection.weights.items()],
                axis=0,
            )
        return panel.bounded(
            cuts,
            (self._chronos.forecast if method == CHRONOS else BASELINE_METHODS[method])(self.spec.series, panel, cuts),
        )

    @cached_property
    def _chronos(self) -> Chronos:
        return Chronos(storage.join(str(self._bundle.selection), CHRONOS), str(self._device))

    def _forecast_columns(self, batch: list[OneSeries]) -> list[np.ndarray]:
        series = self.spec.series
        panel = Panel.of([one_series.values for one_series in batch])
        cuts = panel.cuts_before_end(np.array([series.horizon]))
        chosen = self.selection.baseline or next(iter(self.networks))
        others = list(self.networks) if len(self.networks) > 1 else []
        forecasts = {method: self.quantiles(method, panel, cuts) for method in {chosen, *others}}
        wanted = [(chosen, level) for level in (MEDIAN, *series.quantiles)] + [(name, MEDIAN) for name in others]
        return [forecasts[method][:, :, series.levels.index(level)] for method, level in wanted]

    def _read(self, request: pd.DataFrame) -> Columns:
        series = self.spec.series
        if series.id != DEFAULT_ID or series.id in request.columns:
            return request_columns(request, series.columns)
        columns = request_columns(request, series.columns[1:])
        return columns | {series.id: pa.repeat(ONLY_SERIES, len(columns[series.time]))}
