"""Training a forecaster. A row of the encoded table is a whole series, so no rank ever has a part of one."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from rec_spark import storage
from rec_spark.forecasting.metrics import ForecastMetrics
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.predictor import forecast
from rec_spark.forecasting.spec import FILE_NAME, VALUES, SeriesSpec
from rec_spark.forecasting.windows import Cuts, Panel
from rec_spark.readers.batches import Batch
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed
from rec_spark.training.pinning import pinned

# This share of the training windows loses some of its past, so that the network learns to forecast a new series.
_SHARE_SHORTENED = 0.05


class ForecastLearner(Learner):
    network: ForecastNetwork
    metrics: ForecastMetrics
    clip_norm = 1.0
    has_unused_parameters = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.spec = SeriesSpec.read(storage.join(job.features, FILE_NAME))
        self.column_types = {VALUES: "float32"}
        self.metrics = ForecastMetrics(self.spec.series, self.spec.series.held_out["validation"])
        self.network = ForecastNetwork(job.model, self.spec, seed=job.train.seed)
        # CUDA's autocast runs an LSTM in float16 even under bfloat16, and its gradients are too small for that.
        self.needs_float32_on_gpu = job.model["type"] == "lstm"

    def collate(self, batch: Batch, *, seed: Seed | None) -> Panel | tuple[int, Tensor, Tensor]:
        width = self.spec.width
        panel = Panel(batch.columns[VALUES].reshape(-1, width), batch.lengths[VALUES] // width)
        if seed is None:
            return panel
        series_count = len(panel.lengths)
        if series_count == 0:
            # A rank with no series still takes part in the backward pass.
            panel = Panel(np.zeros((2, width), np.float32), np.array([2]))
        windows, mask = training_windows(self.network, panel, self.job.model["windows"], np.random.default_rng(seed))
        tensors = pinned({"windows": windows, "mask": mask}, self.device)
        return series_count, tensors["windows"], tensors["mask"]

    def feed(self, batches: Iterable[Any]) -> Iterator[Any]:
        return iter(batches)

    def summed_loss(self, inputs: tuple[int, Tensor, Tensor]) -> Tensor:
        series_count, windows, mask = inputs
        windows, mask = windows.to(self.device, non_blocking=True), mask.to(self.device, non_blocking=True)
        _, mean_loss = self.network(windows, mask)
        return series_count * mean_loss

    def measure(self, inputs: Panel, totals: np.ndarray) -> None:
        if len(inputs.lengths):
            self.metrics.add(totals, inputs, forecast(self.network, inputs, self.metrics.cuts(inputs)))


def training_windows(
    network: ForecastNetwork, panel: Panel, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw windows and their mask. Where a series is long enough, one has a whole horizon, and a whole past or half."""
    series_indices = generator.integers(len(panel.lengths), size=count)
    lengths = panel.lengths[series_indices]
    last_cuts = np.where(lengths > 2 * network.horizon, lengths - network.horizon, np.maximum(lengths - 1, 1))
    steps = generator.integers(np.clip(last_cuts // 2, 1, network.input_size), last_cuts + 1)
    windows, mask = panel.windows(Cuts(series_indices, steps), network.input_size, network.horizon)
    if network.is_anchored:
        for index in np.flatnonzero(generator.random(count) < _SHARE_SHORTENED):
            start = network.input_size - round(network.input_size ** generator.random())
            windows[index, :start] = mask[index, :start] = 0
    return windows, mask
