"""A wrapper for neuralforecast's networks, which scales each window and computes the loss."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError, suggestion
from rec_spark.forecasting.series import SeriesSpec

# With `log`, the asinh transform is linear below this share of a window's mean magnitude, and logarithmic above it.
_KNEE = 0.1
# This is added to the MASE scale, so that a window whose history repeats exactly does not outweigh all the others.
_MIN_MASE_SCALE = 0.02


class ForecastNetwork(nn.Module):
    def __init__(self, options: Mapping[str, Any], spec: SeriesSpec, *, seed: int = 0) -> None:
        super().__init__()
        series = spec.series
        self.input_size = options["input_size"]
        self.horizon = series.horizon
        self.season = series.season
        self.log = options["log"]
        self.loss = options["loss"]
        self._channel_counts = [1, len(series.future), len(series.past), len(series.static)]
        self.model = _build_model(options, series, seed=seed)

    def forward(self, windows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Forecast windows: [W, L + H, C], mask [W, L + H] -> forecasts [W, H], and the loss of each, [W, H]."""
        target, future, past, static = windows.split(self._channel_counts, dim=2)
        observed = mask.clone()
        observed[:, self.input_size :] = 0
        observed_count = observed.sum(1, keepdim=True).clamp(min=1)
        mean_magnitude = (target[:, :, 0].abs() * observed).sum(1, keepdim=True) / observed_count
        knee = torch.where(mean_magnitude > 0, _KNEE * mean_magnitude, 1)[:, :, None]
        if self.log:
            target = torch.asinh(target / knee)
        scaled_target = self.model.scaler.transform(target, observed[:, :, None])

        inputs = {
            "insample_y": (scaled_target * observed[:, :, None])[:, : self.input_size],
            "insample_mask": observed[:, : self.input_size, None],
            "futr_exog": future,
            "hist_exog": past[:, : self.input_size],
            "stat_exog": static[:, self.input_size - 1],
        }
        output = self.model(inputs).float()
        forecasts = self.model.scaler.inverse_transform(output.detach())
        if self.log:
            forecasts = torch.sinh(forecasts.clamp(-20, 20)) * knee
        return forecasts[:, :, 0], self._losses(output, scaled_target, observed)

    def _losses(self, output: Tensor, scaled_target: Tensor, observed: Tensor) -> Tensor:
        """Compute each step's loss: [W, H, 1], [W, L + H, 1], [W, L + H] -> [W, H]."""
        errors = (output - scaled_target[:, self.input_size :])[:, :, 0]
        if self.loss == "mse":
            return errors.square()
        if self.loss != "mase" or self.season >= self.input_size:
            return errors.abs()
        # MASE divides by the mean error of the seasonal naive forecast on the window's history.
        both_observed = (observed[:, self.season :] * observed[:, : -self.season])[:, :, None]
        seasonal_changes = scaled_target[:, self.season :] - scaled_target[:, : -self.season]
        summed_naive_error = (seasonal_changes.abs() * both_observed).sum(1)
        # The mean is smoothed with one more step, whose error is one standard deviation.
        mean_naive_error = (summed_naive_error + 1) / (both_observed.sum(1) + 1)
        return errors.abs() / (mean_naive_error + _MIN_MASE_SCALE)


def _build_model(options: Mapping[str, Any], series: Series, *, seed: int) -> Any:
    from neuralforecast.models import LSTM, NHITS

    fixed_arguments = {
        "h": series.horizon,
        "input_size": options["input_size"],
        "futr_exog_list": list(series.future),
        "hist_exog_list": list(series.past),
        "stat_exog_list": list(series.static),
        "scaler_type": "standard",
        "random_seed": seed,
    }
    width = options["width"]
    dropout = options["dropout"]
    model_class, default_arguments = {
        "nhits": (NHITS, {"mlp_units": 3 * [[width, width]], "dropout_prob_theta": dropout}),
        "lstm": (LSTM, {"encoder_hidden_size": width, "decoder_hidden_size": width, "encoder_dropout": dropout}),
    }[options["type"]]
    reserved = {*fixed_arguments, "recurrent", "loss", "trainer_kwargs"}
    allowed = set(inspect.signature(model_class).parameters) - reserved
    if unknown := sorted(set(options["options"]) - allowed):
        raise RecSparkError(f"model.options has {unknown[0]!r}, which cannot be set.{suggestion(unknown[0], allowed)}")
    # The constructor seeds every random generator in the process, and logs that it did.
    logging.getLogger("lightning_fabric.utilities.seed").setLevel(logging.WARNING)
    with isolate_rng(include_cuda=False):
        return model_class(**fixed_arguments, **(default_arguments | options["options"]))
