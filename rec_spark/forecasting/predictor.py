"""Served forecasters. They hold no series, so each request brings its history."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.series import FILE_NAME, SeriesSpec, split_series
from rec_spark.forecasting.windows import Panel
from rec_spark.serving.devices import torch_device
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import Runtime

_WINDOWS_AT_ONCE = 1024


@torch.no_grad()
def forecast(network: ForecastNetwork, panel: Panel, owners: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """[W, H], from what each window's series has before its cut, and its future covariates."""
    device, results = next(network.parameters()).device, []
    for start in range(0, len(owners), _WINDOWS_AT_ONCE):
        own = slice(start, start + _WINDOWS_AT_ONCE)
        arrays = panel.windows(owners[own], cuts[own], network.input_size, network.horizon)
        results.append(network(*(torch.from_numpy(array).to(device) for array in arrays))[0].cpu().numpy())
    return np.concatenate(results)


class ForecastPredictor:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.spec = SeriesSpec.read(storage.join(bundle.features, FILE_NAME))
        self.networks: dict[str, ForecastNetwork] = {}
        """By name, with the best on validation first."""
        for folder in (bundle.weights, *bundle.other_models):
            options = Weights.read(storage.join(folder, MANIFEST)).model
            network = self.networks[options["name"]] = ForecastNetwork(options, self.spec)
            network.load_state_dict(read_tensors(storage.join(folder, DENSE)))
            network.to(torch_device(runtime.device)).eval()

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        series = self.spec.series
        names = [series.id, series.time, "forecast", *(self.networks if len(self.networks) > 1 else ())]
        arrays = self.next_steps(request_columns(request, series.columns))
        return (
            pa.table(arrays, names).to_pandas(date_as_object=False, coerce_temporal_nanoseconds=True)
            if arrays
            else pd.DataFrame(columns=names)
        )

    def next_steps(self, columns: Columns) -> list[pa.Array]:
        """The ids and times of each series' next horizon, the best model's forecasts, and with several, each one's."""
        series = self.spec.series
        found = list(split_series(self.spec, columns, least=series.season + 1, ahead=True))
        if not found:
            return []
        panel, times = (
            Panel.of([own.values for own in found]),
            pa.array(np.concatenate([own.next_times for own in found])),
        )
        owners, cuts = panel.held_out_cuts(series.horizon, series.horizon)
        forecasts = [
            pa.array(forecast(own, panel, owners, cuts).ravel().astype(float)) for own in self.networks.values()
        ]
        ids = columns[series.id].take(np.repeat([own.row for own in found], series.horizon))
        return [
            ids,
            times.cast(pa.date32()) if self.spec.whole_days else times,
            forecasts[0],
            *(forecasts if len(forecasts) > 1 else ()),
        ]
