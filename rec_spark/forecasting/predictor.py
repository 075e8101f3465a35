"""The served forecaster. It stores no series, so each request brings its own history."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.config.series import DEFAULT_ID, ONLY_SERIES
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.series import forecast_columns, spec_of, split_series
from rec_spark.forecasting.windows import Panel
from rec_spark.serving.devices import torch_device
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import Runtime

_WINDOWS_PER_BATCH = 1024


@torch.no_grad()
def forecast(network: ForecastNetwork, panel: Panel, series_indices: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Forecast each window, as [W, H], from its series' steps before the cut and from its future covariates."""
    device = next(network.parameters()).device
    results = []
    for start in range(0, len(series_indices), _WINDOWS_PER_BATCH):
        batch = slice(start, start + _WINDOWS_PER_BATCH)
        windows, mask = panel.windows(series_indices[batch], cuts[batch], network.input_size, network.horizon)
        forecasts, _ = network(torch.from_numpy(windows).to(device), torch.from_numpy(mask).to(device))
        results.append(forecasts.cpu().numpy())
    return np.concatenate(results)


class ForecastPredictor:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.spec = spec_of(bundle)
        self.networks: dict[str, ForecastNetwork] = {}
        """The networks by name. The one that did best on validation is first."""
        for folder in (bundle.weights, *bundle.other_models):
            options = Weights.read(storage.join(folder, MANIFEST)).model
            network = ForecastNetwork(options, self.spec)
            network.load_state_dict(read_tensors(storage.join(folder, DENSE)))
            self.networks[options["name"]] = network.to(torch_device(runtime.device)).eval()

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        series = self.spec.series
        names = [series.id, series.time, *forecast_columns(list(self.networks))]
        arrays = self.next_steps(self._read(request))
        if not arrays:
            return pd.DataFrame(columns=names)
        if pa.types.is_timestamp(arrays[1].type):
            arrays[1] = arrays[1].cast(pa.timestamp("us", self.spec.time_form.zone))
        return pa.table(arrays, names).to_pandas(date_as_object=False, coerce_temporal_nanoseconds=True)

    def next_steps(self, columns: Columns) -> list[pa.Array]:
        """Return the ids and the times of each series' next horizon, and then its `forecast_columns`."""
        series = self.spec.series
        all_series = list(split_series(self.spec, columns, min_length=series.season + 1, ahead=True))
        if not all_series:
            return []
        ids = columns[series.id].take(np.repeat([one_series.row for one_series in all_series], series.horizon))
        times = pa.array(np.concatenate([one_series.next_times for one_series in all_series]))
        if self.spec.whole_days:
            times = times.cast(pa.date32())
        elif series.has_dates:
            times = times.cast(pa.timestamp("us", "UTC"))

        panel = Panel.of([one_series.values for one_series in all_series])
        series_indices, cuts = panel.held_out_cuts(series.horizon, series.horizon)
        forecasts = [
            pa.array(forecast(network, panel, series_indices, cuts).ravel().astype(float))
            for network in self.networks.values()
        ]
        arrays = [ids, times, forecasts[0]]
        if len(forecasts) > 1:
            arrays += forecasts
        return arrays

    def _read(self, request: pd.DataFrame) -> Columns:
        series = self.spec.series
        if series.id != DEFAULT_ID or series.id in request.columns:
            return request_columns(request, series.columns)
        columns = request_columns(request, series.columns[1:])
        return columns | {series.id: pa.repeat(ONLY_SERIES, len(columns[series.time]))}
