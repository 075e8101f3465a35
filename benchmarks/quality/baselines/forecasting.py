"""The seasonal naive forecast, and each weekday's own quantiles."""

import numpy as np
import pandas as pd

from benchmarks.quality.measures import QUANTILES, SEASON, weighted_quantile_loss

_WEEKS = 13
_WEEKS_TO_TRY = (3, 4, 6, 9, 13, 18, 26, 35)


def seasonal_naive(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each series' last season, repeated."""
    last_seasons = train.groupby("unique_id").tail(SEASON).groupby("unique_id").y.agg(list)
    forecasts = [
        steps.assign(forecast=np.resize(last_seasons[name], len(steps))) for name, steps in test.groupby("unique_id")
    ]
    return pd.concat(forecasts)


def weekday_quantiles(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The quantiles of a product's sales on the same weekday, over the last 13 weeks."""
    return _from_last_weeks(train, test, _WEEKS)


def tuned_weekday_quantiles(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The same over the number of weeks that does best on the last training days, as many as the test has."""
    days = pd.date_range(end=train.date.max(), periods=test.date.nunique()).strftime("%Y-%m-%d")
    fitting = train[train.date < days[0]]
    every_day = pd.MultiIndex.from_product([fitting["product"].unique(), days], names=["product", "date"])
    validation = train.set_index(["product", "date"]).reindex(every_day, fill_value=0).reset_index()

    def validation_loss(weeks: int) -> float:
        return weighted_quantile_loss(fitting, validation, _from_last_weeks(fitting, validation, weeks))

    return _from_last_weeks(train, test, min(_WEEKS_TO_TRY, key=validation_loss))


def last_week(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The seasonal naive forecast, at every level."""
    return _from_last_weeks(train, test, 1)


def _from_last_weeks(train: pd.DataFrame, test: pd.DataFrame, weeks: int) -> pd.DataFrame:
    days = pd.date_range(end=train.date.max(), periods=7 * weeks)
    by_day = train.assign(date=pd.to_datetime(train.date)).pivot_table("units", "date", "product")
    by_weekday = by_day.reindex(days).fillna(0).groupby(days.dayofweek)
    wanted = pd.MultiIndex.from_arrays([pd.to_datetime(test.date).dt.dayofweek, test["product"]])
    return test.assign(
        **{name: by_weekday.quantile(level).stack().reindex(wanted).to_numpy() for name, level in QUANTILES.items()}
    )
