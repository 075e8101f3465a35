"""Training a forecaster. A row of the encoded table is a whole series, so no rank ever has a part of one."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from rec_spark import storage
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.predictor import forecast
from rec_spark.forecasting.series import FILE_NAME, VALUES, SeriesSpec
from rec_spark.forecasting.windows import ForecastMetrics, Panel
from rec_spark.readers.batches import Batch
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed
from rec_spark.training.pinning import pinned


class ForecastLearner(Learner):
    network: ForecastNetwork
    metrics: ForecastMetrics
    clip_norm = 1.0
    has_unused_parameters = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.spec = SeriesSpec.read(storage.join(job.features, FILE_NAME))
        self.column_types = {VALUES: "float32"}
        self.metrics = ForecastMetrics(self.spec.series.held_out["validation"], self.spec.series.season)
        self.network = ForecastNetwork(job.model, self.spec, seed=job.train.seed)
        # CUDA's autocast runs an LSTM in float16 even under bfloat16, and its gradients are too small for that.
        self.needs_float32_on_gpu = job.model["type"] == "lstm"

    def collate(self, batch: Batch, *, seed: Seed | None) -> Panel | tuple[int, Tensor, Tensor]:
        network = self.network
        channels = len(self.spec.channels)
        panel = Panel(batch.columns[VALUES].reshape(-1, channels), batch.lengths[VALUES] // channels)
        if seed is None:
            return panel
        series_count = len(panel.lengths)
        if series_count == 0:
            # A rank with no series still takes part in the backward pass.
            panel = Panel(np.zeros((2, channels), np.float32), np.array([2]))
        generator = np.random.default_rng(seed)
        window_series = generator.integers(len(panel.lengths), size=self.job.model["windows"])
        # Where a series is long enough, a window has a whole horizon, and a whole past or half of the series.
        lengths = panel.lengths[window_series]
        last_cuts = np.where(lengths > 2 * network.horizon, lengths - network.horizon, lengths - 1)
        cuts = generator.integers(np.clip(last_cuts // 2, 1, network.input_size), last_cuts + 1)
        windows, mask = panel.windows(window_series, cuts, network.input_size, network.horizon)
        tensors = pinned({"windows": windows, "mask": mask}, self.device)
        return series_count, tensors["windows"], tensors["mask"]

    def feed(self, batches: Iterable[Any]) -> Iterator[Any]:
        return iter(batches)

    def summed_loss(self, inputs: tuple[int, Tensor, Tensor]) -> Tensor:
        series_count, windows, mask = inputs
        windows, mask = windows.to(self.device, non_blocking=True), mask.to(self.device, non_blocking=True)
        _, losses = self.network(windows, mask)
        horizon_mask = mask[:, self.network.input_size :]
        return series_count * (losses * horizon_mask).sum() / horizon_mask.sum()

    def measure(self, inputs: Panel, totals: np.ndarray) -> None:
        if len(inputs.lengths):
            cuts = inputs.held_out_cuts(self.metrics.held_out, self.network.horizon)
            self.metrics.add(totals, inputs, forecast(self.network, inputs, *cuts))
