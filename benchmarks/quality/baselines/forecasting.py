"""The seasonal naive forecast."""

import numpy as np
import pandas as pd

from benchmarks.quality.measures import SEASON


def seasonal_naive(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each series' last season, repeated."""
    last_seasons = train.groupby("unique_id").tail(SEASON).groupby("unique_id").y.agg(list)
    forecasts = [
        steps.assign(forecast=np.resize(last_seasons[name], len(steps))) for name, steps in test.groupby("unique_id")
    ]
    return pd.concat(forecasts)
