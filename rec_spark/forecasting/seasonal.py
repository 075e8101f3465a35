"""What a window's own seasons tell a network. The history is scaled, [W, L], and is 0 where it is not `observed`."""

import torch
from torch import Tensor

_MAX_LAGS = 14
_MIN_RECURRENT_STEPS = 24
# The smoothing factor is this power of the seasons' correlation: 0.85 at a correlation of 0.99, and 0.19 at 0.9.
_SMOOTHING_POWER = 16
# An earlier season keeps some weight, so that it stands in for a missing step of the latest.
_MIN_DECAY = 1e-3


def seasonal_anchor(history: Tensor, observed: Tensor, *, season: int, horizon: int) -> Tensor:
    """Return the forecast that a network corrects, [W, H]: each step's exponentially weighted mean over the seasons.

    The more the seasons resemble each other, the more the latest one weighs, and the less the result shrinks to the
    window's mean. A regular series so starts at the seasonal naive forecast, a noisy one at its mean season, and pure
    noise at its mean.
    """
    pair_count = (observed[:, season:] * observed[:, :-season]).sum(1, keepdim=True)
    products = (history[:, season:] * history[:, :-season]).sum(1, keepdim=True)
    correlation = (products / pair_count.clamp(min=1)).clamp(0, 1)
    decay = (1 - correlation**_SMOOTHING_POWER).clamp(min=_MIN_DECAY)

    length = history.shape[1]
    steps = torch.arange(length, length + horizon, device=history.device)
    lag_count = _lag_count(length, season)
    ages = torch.arange(lag_count, device=history.device)
    weights = decay[:, :, None] ** ages * _lagged(observed, steps, season, lag_count)
    means = (_lagged(history, steps, season, lag_count) * weights).sum(2) / weights.sum(2).clamp(min=1e-6)
    return correlation.sqrt() * means


class RecurrentSteps:
    """Lays a window out for neuralforecast's LSTM, so that it runs over the latest steps and on through the horizon.

    On its own it would forecast the first step from its state of a whole horizon ago. Earlier seasons reach it as lags
    of each step, which is easier to learn than to carry them in its state.
    """

    def __init__(self, *, input_size: int, season: int, horizon: int) -> None:
        self.input_size, self.season, self.horizon = input_size, season, horizon
        self.lag_count = _lag_count(input_size, season)
        steps_without_lags = input_size - self.lag_count * season
        self.first_step = max(input_size - max(horizon, _MIN_RECURRENT_STEPS, steps_without_lags), 0)
        self.length = input_size + horizon - self.first_step
        self.width = self.lag_count + 4

    def inputs(self, history: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Return each step's target, [W, length, 1], which ahead is the last season's, and its features."""
        steps = torch.arange(self.first_step, self.input_size + self.horizon, device=history.device)
        lags = _lagged(history, steps, self.season, self.lag_count)
        is_observed = _lagged(observed, steps, self.season, self.lag_count)
        counts = is_observed.sum(2, keepdim=True).clamp(min=1)
        means = lags.sum(2, keepdim=True) / counts
        spreads = ((lags - means).abs() * is_observed).sum(2, keepdim=True) / counts
        lead = ((steps - self.input_size + 1).clamp(min=0) / self.horizon)[None, :, None].expand(len(history), -1, 1)
        targets = torch.cat([history[:, self.first_step :], lags[:, -self.horizon :, 0]], dim=1)
        return targets[:, :, None], torch.cat([lags, means, spreads, lead, (lead > 0).float()], dim=2)


def _lag_count(length: int, season: int) -> int:
    return max(min(length // season, _MAX_LAGS), 1)


def _lagged(history: Tensor, steps: Tensor, season: int, count: int) -> Tensor:
    """Return, as [W, steps, count], the latest earlier values of the history at the same step of the season."""
    length = history.shape[1]
    latest = torch.where(steps < length, steps - season, length - season + (steps - length) % season)
    positions = latest[:, None] - season * torch.arange(count, device=steps.device)
    return history[:, positions.clamp(min=0)] * (positions >= 0)
