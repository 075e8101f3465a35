"""How many steps are held out where the config does not say, which follows from the median series' length."""

import math

from rec_spark.config.series import Series

# Quantiles are calibrated on two horizons if the median series has at least this many.
_HORIZONS_FOR_THREE_ORIGINS = 6


def possible_splits(series: Series) -> list[Series]:
    """Return every result that `settled_split` may have."""
    return [
        split.model_copy(update={"test": test})
        for split in (series, _with_three_origins(series))
        for test in (series.test or 0, series.horizon)
    ]


def settled_split(series: Series, median_length: int) -> Series:
    horizon = series.horizon
    is_validation_unset = series.validation is None and not series.origins and not series.stride
    is_long = median_length - (series.test or 0) >= _HORIZONS_FOR_THREE_ORIGINS * horizon
    if series.quantiles and is_validation_unset and is_long:
        series = _with_three_origins(series)
    if series.test is not None:
        return series
    # The model that is chosen and measured must still have a season and two horizons to learn from.
    validation = series.held_out["validation"]
    can_spare = median_length - validation - horizon >= max(series.season, horizon) + 2 * horizon
    return series.model_copy(update={"test": horizon if validation and can_spare else 0})


def _with_three_origins(series: Series) -> Series:
    return series.model_copy(update={"validation": 2 * series.horizon, "stride": math.ceil(series.horizon / 2)})
