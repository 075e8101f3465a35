"""Quantiles, their metrics and calibration, the baselines, and what the networks learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from utilsforecast import losses

from rec_spark.config.load import parse_config
from rec_spark.config.series import Series
from rec_spark.forecasting.baselines import seasonal_naive, seasonal_quantiles
from rec_spark.forecasting.defaults import data_variants, default_input_size
from rec_spark.forecasting.learner import training_windows
from rec_spark.forecasting.metrics import ForecastMetrics
from rec_spark.forecasting.network import ForecastNetwork
from rec_spark.forecasting.predictor import forecast
from rec_spark.forecasting.selection import calibrated, fit_factors, needed_factors
from rec_spark.forecasting.spec import SeriesSpec
from rec_spark.forecasting.windows import Panel, origin_offsets

LEVELS = [0.1, 0.5, 0.9]
NAN = float("nan")


def panel_of(*series):
    return Panel.of([np.array(values, np.float32).reshape(len(values), -1) for values in series])


def at_end(panel):
    return panel.cuts_before_end(np.array([0]))


def network_of(kind, *, categories=None, **series):
    series = {"frequency": 1, "horizon": 4, "season": 4, "quantiles": LEVELS} | series
    config = parse_config({"name": "a", "series": series, "model": {"type": kind, "width": 16, "input_size": 8}})
    spec = SeriesSpec(series=config.series, scaling={}, categories=categories or {})
    torch.manual_seed(0)
    return ForecastNetwork(data_variants(config, spec, series_count=1)[kind].model, spec).eval()


def test_the_metrics_and_the_seasonal_naive_equal_utilsforecasts():
    series = Series(frequency=1, horizon=6, season=4, quantiles=LEVELS)
    values = np.random.default_rng(0).gamma(5, size=(3, 20)).astype(np.float32)
    panel, metrics = panel_of(*values), ForecastMetrics(series, step_count=6)
    totals = np.zeros(metrics.size)

    forecasts = seasonal_naive(series, panel, metrics.cuts(panel))
    metrics.add(totals, panel, forecasts)

    rows = pd.DataFrame({"unique_id": np.repeat(range(3), 20), "ds": np.tile(range(20), 3), "y": values.ravel()})
    train, held = rows[rows.ds < 14], rows[rows.ds >= 14].assign(naive=values[:, [10, 11, 12, 13, 10, 11]].ravel())
    held = held.assign(low=forecasts[:, :, 0].ravel(), high=forecasts[:, :, 2].ravel())
    pinball = losses.mqloss(held, {"naive": ["low", "naive", "high"]}, np.array(LEVELS)).naive.mean()
    expected = {
        "wql": 2 * pinball / held.y.mean(),
        "mase": losses.mase(held, ["naive"], 4, train).naive.mean(),
        "smape": 200 * losses.smape(held, ["naive"]).naive.mean(),
        "mae": losses.mae(held, ["naive"]).naive.mean(),
        "rmse": losses.mse(held, ["naive"]).naive.mean() ** 0.5,
        "wape": (held.naive - held.y).abs().sum() / held.y.sum(),
        "bias": held.naive.sum() / held.y.sum() - 1,
        "coverage": held.y.between(held.low, held.high).mean(),
    }
    assert metrics.summarize(totals) == pytest.approx(expected, rel=1e-4)


def test_errors_are_given_for_each_origin_and_step_ahead_and_a_missing_value_has_none():
    metrics = ForecastMetrics(Series(frequency=1, horizon=2, stride=1), step_count=4)
    totals = np.zeros(metrics.size)

    # The three origins forecast 0 for (1, 2), (2, missing) and (missing, 8).
    metrics.add(totals, panel_of([5, 6, 1, 2, NAN, 8]), np.zeros((3, 2, 1)))

    errors = [(by, metrics.summarize(totals, group)["mae"]) for group, (by, _) in enumerate(metrics.groups)]
    assert errors == [("origin", 1.5), ("origin", 2), ("origin", 8), ("step ahead", 1.5), ("step ahead", 5)]
    assert (metrics.summarize(totals)["mae"], metrics.count(totals)) == (13 / 4, 4)


@pytest.mark.parametrize(
    ("stride", "steps", "offsets"),
    [(None, 4, [4]), (None, 10, [10, 6, 2]), (None, 3, [3]), (2, 8, [8, 6, 4]), (2, 7, [7, 5, 3]), (1, 3, [3])],
)
def test_origins_stop_once_the_last_step_is_forecast(stride, steps, offsets):
    assert origin_offsets(Series(frequency=1, horizon=4, stride=stride), steps).tolist() == offsets


def test_each_seasons_quantiles_are_numpys_over_thirteen_seasons_without_the_missing_values():
    values = np.random.default_rng(0).gamma(2, size=50).astype(np.float32)
    values[[20, 21, 47]] = NAN
    panel = panel_of(values)

    forecasts = seasonal_quantiles(Series(frequency=1, horizon=4, season=3, quantiles=LEVELS), panel, at_end(panel))

    expected = np.nanquantile(values[-39:].reshape(13, 3), LEVELS, axis=0).T
    np.testing.assert_allclose(forecasts[0], expected[[0, 1, 2, 0]], rtol=1e-6)


def test_the_seasonal_naive_passes_over_a_missing_value_and_gives_an_unseen_step_the_median():
    panel = panel_of([1, 2, 3, 4, NAN, 6], [10, 20])

    forecasts = seasonal_naive(Series(frequency=1, horizon=3, season=3), panel, at_end(panel))

    assert forecasts[:, :, 0].tolist() == [[4, 2, 6], [15, 10, 20]]


def test_calibration_brings_too_narrow_and_too_wide_quantiles_to_their_levels_on_new_values():
    validation, later = np.random.default_rng(0).normal(size=(2, 500, 20))
    forecasts = np.broadcast_to([-0.5, 0, 3], (500, 20, 3))

    factors = fit_factors(needed_factors(validation, forecasts, LEVELS), LEVELS)

    shares_below = (later[:, :, None] < calibrated(forecasts, LEVELS, factors)).mean(axis=(0, 1))
    np.testing.assert_allclose(shares_below, LEVELS, atol=0.015)


def test_calibration_leaves_a_quantile_of_zero_where_zeros_are_common_and_needs_enough_values():
    sales = np.random.default_rng(0).poisson(1, (100, 20))
    forecasts = np.broadcast_to([0.0, 1.0, 5.0], (100, 20, 3))

    assert fit_factors(needed_factors(sales, forecasts, LEVELS), LEVELS)[0] == 1
    assert fit_factors(needed_factors(sales[:2], forecasts[:2], LEVELS), LEVELS) == (1, 1, 1)


@pytest.mark.parametrize("kind", ["nhits", "lstm"])
def test_quantiles_are_ordered_and_are_negative_only_after_a_negative_value(kind):
    lumpy = np.random.default_rng(0).poisson(0.3, (20, 12)) * 9
    panel = panel_of([0] * 12, [40] * 12, [3], -lumpy[0] - 1, *lumpy)

    zero, flat, new, negative, *others = forecasts = forecast(network_of(kind), panel, at_end(panel))

    assert (np.diff(forecasts, axis=2) >= 0).all()
    assert (set(zero.ravel()), set(flat.ravel())) == ({0}, {40})
    assert (new[:, 2] > new[:, 0]).all()
    assert negative.min() < 0 == np.min(others)


@pytest.mark.parametrize("kind", ["nhits", "lstm"])
def test_a_masked_value_reaches_neither_the_forecast_nor_the_loss_and_a_later_one_no_forecast(kind):
    network = network_of(kind, gaps="missing")
    windows, mask = 1 + torch.rand(5, 12, 1), torch.ones(5, 12)
    mask[:, [3, 7, 9]] = 0
    forecasts, loss = network(windows, mask)

    with_other_gaps = network(windows + 5 * (1 - mask[:, :, None]), mask)
    with_other_future = network(windows + 5 * (torch.arange(12) >= 8)[:, None], mask)

    torch.testing.assert_close(with_other_gaps, (forecasts, loss))
    torch.testing.assert_close(with_other_future[0], forecasts)
    assert with_other_future[1] > loss


@pytest.mark.parametrize("quantiles", [[], LEVELS])
def test_a_batch_with_nothing_to_learn_from_has_no_gradient(quantiles):
    network = network_of("nhits", quantiles=quantiles)
    windows = training_windows(network, panel_of([0] * 20, [7]), 8, np.random.default_rng(0))

    network(*map(torch.from_numpy, windows))[1].backward()

    assert all((weights.grad == 0).all() for weights in network.parameters() if weights.requires_grad)


@pytest.mark.parametrize("kind", ["nhits", "lstm"])
def test_a_network_learns_a_categorys_effect_and_the_spread_of_the_noise(kind):
    generator = np.random.default_rng(0)
    codes = generator.integers(1, 3, (200, 40))
    sales = np.where(codes == 2, 30, 10) * generator.uniform(0.8, 1.2, codes.shape)
    steps = np.stack([sales, codes], axis=2)
    network = network_of(kind, future="day", categorical="day", categories={"day": ("plain", "fair")}, horizon=2)
    optimizer = torch.optim.Adam(network.train().parameters(), 0.01)
    training = panel_of(*steps[:, :-2])
    for _ in range(250):
        optimizer.zero_grad()
        _, loss = network(*map(torch.from_numpy, training_windows(network, training, 64, generator)))
        loss.backward()
        optimizer.step()

    panel = panel_of(*steps)
    low, median, high = forecast(network.eval(), panel, panel.cuts_before_end(np.array([2]))).transpose(2, 0, 1)

    assert np.median(median[codes[:, -2:] == 2]) > 2 * np.median(median[codes[:, -2:] == 1])
    assert 0.65 < np.mean((low <= sales[:, -2:]) & (sales[:, -2:] <= high)) < 0.95


@pytest.mark.parametrize(
    ("horizon", "season", "length", "input_size"),
    [(48, 24, 900, 336), (28, 7, 220, 91), (13, 52, 91, 52), (52, 52, 52, 26), (4, 1, 18, 7), (7, 7, 1, 1)],
    ids=["long", "nine months of days", "two years of weeks", "half of them held out", "no season", "one step"],
)
def test_the_input_size_follows_from_the_horizon_the_season_and_the_length(horizon, season, length, input_size):
    assert default_input_size(Series(frequency=1, horizon=horizon, season=season), length) == input_size


def test_a_key_that_is_set_is_kept_even_at_its_fixed_default():
    models = {"set": {"type": "lstm", "width": 128, "train": {"learning_rate": 0.001}}, "unset": {"type": "lstm"}}
    config = parse_config({"name": "a", "series": {"frequency": 1, "horizon": 2}, "models": models})

    variants = data_variants(config, SeriesSpec(series=config.series, scaling={}, training_length=99), series_count=1)

    assert [(model["width"], train.learning_rate) for model, train in variants.values()] == [(128, 0.001), (64, 0.003)]
