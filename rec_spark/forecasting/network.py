"""One of neuralforecast's networks, with the scaling of its windows."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from rec_spark.errors import RecSparkError, suggestion
from rec_spark.forecasting.series import SeriesSpec

# Values are taken to a scale that is linear below this share of a window's mean size, and logarithmic above it.
_KNEE = 0.1
# Keeps a window whose past repeats exactly from outweighing all the others.
_LEAST_ERROR = 0.02


class ForecastNetwork(nn.Module):
    def __init__(self, options: Mapping[str, Any], spec: SeriesSpec, *, seed: int = 0) -> None:
        from neuralforecast.models import LSTM, NHITS

        super().__init__()
        series, width = spec.series, options["width"]
        self.input_size, self.horizon, self.log = options["input_size"], series.horizon, options["log"]
        self.loss, self.season = options["loss"], series.season
        self._channels = [1, len(series.future), len(series.past), len(series.static)]
        shared = {
            "h": series.horizon,
            "input_size": self.input_size,
            "futr_exog_list": list(series.future),
            "hist_exog_list": list(series.past),
            "stat_exog_list": list(series.static),
            "scaler_type": "standard",
            "random_seed": seed,
        }
        kind, own = {
            "nhits": (NHITS, {"mlp_units": 3 * [[width, width]], "dropout_prob_theta": options["dropout"]}),
            "lstm": (
                LSTM,
                {"encoder_hidden_size": width, "decoder_hidden_size": width, "encoder_dropout": options["dropout"]},
            ),
        }[options["type"]]
        allowed = set(inspect.signature(kind).parameters) - {*shared, "recurrent", "loss", "trainer_kwargs"}
        if unknown := sorted(set(options["options"]) - allowed):
            raise RecSparkError(
                f"model.options has {unknown[0]!r}, which cannot be set.{suggestion(unknown[0], allowed)}"
            )
        # The constructor seeds every generator in the process, and says so.
        logging.getLogger("lightning_fabric.utilities.seed").setLevel(logging.WARNING)
        with isolate_rng(include_cuda=False):
            self.model = kind(**shared, **(own | options["options"]))

    def forward(self, windows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """[W, L + H, C] and [W, L + H] -> the forecasts [W, H], and the loss of each."""
        target, future, past, static = windows.split(self._channels, dim=2)
        seen = mask.clone()
        seen[:, self.input_size :] = 0
        size = (target[:, :, 0].abs() * seen).sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(min=1)
        knee = torch.where(size > 0, _KNEE * size, 1)[:, :, None]
        scaler = self.model.scaler
        scaled = scaler.transform(torch.asinh(target / knee) if self.log else target, seen[:, :, None])
        inputs = {
            "insample_y": (scaled * seen[:, :, None])[:, : self.input_size],
            "insample_mask": seen[:, : self.input_size, None],
            "futr_exog": future,
            "hist_exog": past[:, : self.input_size],
            "stat_exog": static[:, self.input_size - 1],
        }
        output = self.model(inputs).float()
        forecasts = scaler.inverse_transform(output.detach())
        forecasts = torch.sinh(forecasts.clamp(-20, 20)) * knee if self.log else forecasts
        errors = (output - scaled[:, self.input_size :])[:, :, 0]
        if self.loss != "mase" or self.season >= self.input_size:
            return forecasts[:, :, 0], errors.square() if self.loss == "mse" else errors.abs()
        both_seen = (seen[:, self.season :] * seen[:, : -self.season])[:, :, None]
        naive = ((scaled[:, self.season :] - scaled[:, : -self.season]).abs() * both_seen).sum(1)
        # The prior is as much as one step with an error of one deviation.
        return forecasts[:, :, 0], errors.abs() / ((naive + 1) / (both_seen.sum(1) + 1) + _LEAST_ERROR)
