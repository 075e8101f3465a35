"""A wrapper for neuralforecast's networks, which scales each window, embeds its categories and computes the loss."""

import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from rec_spark.errors import RecSparkError, suggestion
from rec_spark.forecasting.seasonal import RecurrentSteps, seasonal_anchor
from rec_spark.forecasting.spec import UNKNOWN_CATEGORY, SeriesSpec

# With `log`, the asinh transform is linear below this share of a window's mean magnitude, and logarithmic above it.
_KNEE = 0.1
# This is added to the MASE scale, so that a window whose history repeats exactly does not outweigh all the others.
_MIN_MASE_SCALE = 0.02
# A window of at least so many values that are all equal is forecast to stay as it is.
_MIN_CONSTANT_STEPS = 4
_MAX_EMBEDDING_WIDTH = 8
# This share of the training windows has a covariate's categories hidden, so that the unknown one is learned.
_CATEGORY_DROPOUT = 0.02


class ForecastNetwork(nn.Module):
    def __init__(self, options: Mapping[str, Any], spec: SeriesSpec, *, seed: int = 0) -> None:
        super().__init__()
        self.series = series = spec.series
        self.input_size = options["input_size"]
        self.horizon = series.horizon
        self.season = series.season
        self.log = options["log"]
        self.loss = options["loss"]
        self.is_anchored = spec.is_anchored
        self.recurrence = None
        if self.is_anchored and options["type"] == "lstm":
            self.recurrence = RecurrentSteps(input_size=self.input_size, season=self.season, horizon=self.horizon)

        sizes = {name: len(spec.categories.get(name, ())) + 1 for name in series.categorical}
        widths = {name: min(math.ceil(math.sqrt(size)), _MAX_EMBEDDING_WIDTH) for name, size in sizes.items()}
        self.embeddings = nn.ModuleList(nn.Embedding(sizes[name], widths[name]) for name in series.categorical)
        for weights in self.embeddings.parameters():
            nn.init.normal_(weights, std=0.3)
        input_widths = {
            role: sum(widths.get(name, 1) for name in getattr(series, role)) for role in ("future", "past", "static")
        }
        input_widths["future"] += 2 * len(spec.cycles) + (self.recurrence.width if self.recurrence else 0)
        input_widths["past"] += series.gaps == "missing"
        self.model = self._build_model(options, input_widths, seed=seed)

    def forward(self, windows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Forecast windows: [W, L + H, C], mask [W, L + H] -> forecasts [W, H, Q], and their mean loss."""
        target = windows[:, :, :1]
        observed = mask.clone()
        observed[:, self.input_size :] = 0
        knee = self._knee(target[:, :, 0], observed)[:, :, None]
        warped = torch.asinh(target / knee) if self.log else target
        scaled_target = self.model.scaler.transform(warped, observed[:, :, None])

        history = (scaled_target[:, :, 0] * observed)[:, : self.input_size]
        output = self._predict(history, observed[:, : self.input_size], windows)
        forecasts = self.model.scaler.inverse_transform(output.detach())
        if self.log:
            forecasts = torch.sinh(forecasts.clamp(-20, 20)) * knee
        weights = mask[:, self.input_size :, None]
        if self.is_anchored:
            # Such a window has no scale. Nor has one that is all missing.
            highest = target.masked_fill(observed[:, :, None] == 0, -math.inf).amax(1, keepdim=True)
            lowest = target.masked_fill(observed[:, :, None] == 0, math.inf).amin(1, keepdim=True)
            counts = observed.sum(1)[:, None, None]
            is_constant = (highest == lowest) & ((counts >= _MIN_CONSTANT_STEPS) | (highest == 0))
            forecasts = torch.where(is_constant, highest, forecasts)
            weights = weights * ~is_constant * (counts > 0)
        return forecasts, self._mean_loss(output, scaled_target, observed, weights)

    def _knee(self, target: Tensor, observed: Tensor) -> Tensor:
        count = observed.sum(1, keepdim=True).clamp(min=1)
        mean_magnitude = (target.abs() * observed).sum(1, keepdim=True) / count
        # Where zeros are common, small values are noise, which a logarithm would magnify.
        zero_share = ((target == 0) * observed).sum(1, keepdim=True) / count if self.is_anchored else 0
        return torch.where(mean_magnitude > 0, (_KNEE + 2 * zero_share) * mean_magnitude, 1)

    def _predict(self, history: Tensor, observed: Tensor, windows: Tensor) -> Tensor:
        """Return scaled forecasts, [W, H, Q], from the scaled history, [W, L], and the windows' covariates."""
        series = self.series
        calendar = windows[:, :, 1 + len(series.covariates) :]
        future = torch.cat([self._covariates(windows, series.future), calendar], dim=2)
        past = self._covariates(windows[:, : self.input_size], series.past)
        if series.gaps == "missing":
            past = torch.cat([past, 1 - observed[:, :, None]], dim=2)
        static = self._covariates(windows[:, self.input_size - 1 : self.input_size], series.static)[:, 0]
        targets = history[:, :, None]
        if self.recurrence:
            first_step = self.recurrence.first_step
            targets, seasonal_features = self.recurrence.inputs(history, observed)
            future = torch.cat([future[:, first_step:], seasonal_features], dim=2)
            past = torch.cat([past[:, first_step:], past.new_zeros(len(past), self.horizon, past.shape[2])], dim=1)

        inputs = {
            "insample_y": targets,
            "insample_mask": observed[:, :, None],
            "futr_exog": future,
            "hist_exog": past,
            "stat_exog": static,
        }
        output = self.model(inputs).float()
        if not self.is_anchored:
            return output
        if not self.recurrence:
            # NHITS adds the last value, and would have to learn to take its noise away again.
            output = output - targets[:, -1:]
        return output + seasonal_anchor(history, observed, season=self.season, horizon=self.horizon)[:, :, None]

    def _covariates(self, windows: Tensor, names: tuple[str, ...]) -> Tensor:
        """Return the named channels, with each category as its embedding."""
        parts = [windows[:, :, :0]]
        for name in names:
            channel = windows[:, :, 1 + self.series.covariates.index(name)]
            if name not in self.series.categorical:
                parts.append(channel[:, :, None])
                continue
            if self.training:
                channel = channel.masked_fill(torch.rand_like(channel[:, :1]) < _CATEGORY_DROPOUT, UNKNOWN_CATEGORY)
            parts.append(self.embeddings[self.series.categorical.index(name)](channel.long()))
        return torch.cat(parts, dim=2)

    def _mean_loss(self, output: Tensor, scaled_target: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        """The shapes are [W, H, Q], [W, L + H, 1], [W, L + H] and [W, H, 1]."""
        step_count = weights.sum().clamp(min=1)
        if self.loss == "mase" and self.season < self.input_size:
            # MASE divides by the mean error of the seasonal naive forecast on the window's history.
            both_observed = (observed[:, self.season :] * observed[:, : -self.season])[:, :, None]
            seasonal_changes = scaled_target[:, self.season :] - scaled_target[:, : -self.season]
            summed_naive_error = (seasonal_changes.abs() * both_observed).sum(1, keepdim=True)
            # The mean is smoothed with one more step, whose error is one standard deviation.
            mean_naive_error = (summed_naive_error + 1) / (both_observed.sum(1, keepdim=True) + 1)
            weights = weights / (mean_naive_error + _MIN_MASE_SCALE)
        actual = scaled_target[:, self.input_size :]
        # neuralforecast's losses divide by the sum of the weights, and where that is 0 their gradient is NaN.
        total_weight = weights.sum()
        weights = torch.where(total_weight > 0, weights, 1)
        loss = self.model.loss(y=actual, y_hat=self.model.loss.domain_map(output), mask=weights)
        return loss * total_weight / step_count

    def _build_model(self, options: Mapping[str, Any], input_widths: Mapping[str, int], *, seed: int) -> Any:
        from neuralforecast.losses.pytorch import MAE, MSE, MQLoss
        from neuralforecast.models import LSTM, NHITS

        names = {role: [f"{role}{index}" for index in range(width)] for role, width in input_widths.items()}
        point_loss = MSE() if self.loss == "mse" else MAE()
        fixed_arguments = {
            "h": self.horizon,
            "input_size": self.recurrence.length if self.recurrence else self.input_size,
            "loss": MQLoss(quantiles=self.series.levels) if self.series.quantiles else point_loss,
            "futr_exog_list": names["future"],
            "hist_exog_list": names["past"],
            "stat_exog_list": names["static"],
            "scaler_type": "standard",
            "random_seed": seed,
        }
        width = options["width"]
        dropout = options["dropout"]
        model_class, default_arguments = {
            "nhits": (NHITS, {"mlp_units": 3 * [[width, width]], "dropout_prob_theta": dropout}),
            "lstm": (LSTM, {"encoder_hidden_size": width, "decoder_hidden_size": width, "encoder_dropout": dropout}),
        }[options["type"]]
        if self.recurrence:
            # An LSTM's dropout acts between its layers.
            default_arguments |= {"encoder_n_layers": 2 if dropout else 1, "decoder_hidden_size": 2 * width}
        reserved = {*fixed_arguments, "recurrent", "trainer_kwargs"}
        allowed = set(inspect.signature(model_class).parameters) - reserved
        if unknown := sorted(set(options["options"]) - allowed):
            hint = suggestion(unknown[0], allowed)
            raise RecSparkError(f"model.options has {unknown[0]!r}, which cannot be set.{hint}")
        # The constructor seeds every random generator in the process, and logs that it did.
        logging.getLogger("lightning_fabric.utilities.seed").setLevel(logging.WARNING)
        with isolate_rng(include_cuda=False):
            return model_class(**fixed_arguments, **(default_arguments | options["options"]))
