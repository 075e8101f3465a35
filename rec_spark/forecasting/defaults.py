"""The defaults that follow from the prepared series."""

from typing import Any

from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.root import Variant
from rec_spark.config.series import Series
from rec_spark.forecasting.spec import SeriesSpec

_INPUT_HORIZONS = 7
# A longer training or a wider network learns a small data set by heart.
_VALUES_PER_STEP = 100
_MIN_STEPS = 1000
_NHITS_WIDTH_BY_LEAST_VALUES = {0: 128, 150_000: 256, 300_000: 512}
_LSTM_MODEL = {"width": 64, "windows": 128}
_LSTM_TRAIN = {"learning_rate": 0.003}


def data_variants(config: ForecastConfig, spec: SeriesSpec, *, series_count: int) -> dict[str, Variant]:
    training_length = spec.training_length or 1
    value_count = series_count * training_length
    steps = max(round(value_count // _VALUES_PER_STEP, -2), _MIN_STEPS)
    nhits_width = max(width for least, width in _NHITS_WIDTH_BY_LEAST_VALUES.items() if value_count >= least)

    variants = {}
    for name, (model, train) in config.variants().items():
        options = config.model or config.models[name]
        is_lstm = options.network == "lstm"
        defaults: dict[str, Any] = {"input_size": default_input_size(config.series, training_length)}
        defaults |= _LSTM_MODEL if is_lstm else {"width": nhits_width}
        given = options.model_dump(exclude_unset=True, exclude_none=True)
        model = model | {key: value for key, value in defaults.items() if key not in given}
        train_defaults = {"max_steps": min(steps, train.max_steps or steps)} | (_LSTM_TRAIN if is_lstm else {})
        variants[name] = Variant(model, train.with_defaults(train_defaults))
    return variants


def default_input_size(series: Series, training_length: int) -> int:
    """Return seven horizons, or two seasons if that is more, but leave half of a series' origins a whole input.

    Where that is less than a season, as with two years of weeks, it is one season if the series have it.
    """
    before_last_horizon = max(training_length - series.horizon, training_length // 2, 1)
    wanted = max(_INPUT_HORIZONS * series.horizon, 2 * series.season)
    size = max(min(wanted, before_last_horizon // 2), min(series.season, before_last_horizon))
    return size - size % series.season if size > series.season else size
