"""A forecaster's config."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.root import Config, Variant
from rec_spark.config.section import Section, as_list
from rec_spark.config.train import DenseTrain

FORECAST_METRICS = ("mase", "smape", "mae", "rmse")
UNITS = ("s", "min", "h", "D", "B", "W", "M", "Q", "Y")
_SPELLINGS = {"H": "h", "d": "D", "w": "W", "MS": "M", "ME": "M", "QS": "Q", "QE": "Q", "YS": "Y", "YE": "Y"}
Columns = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class Series(Section):
    """What is forecast."""

    id: str = "unique_id"
    """The column that names a row's series."""
    time: str = "ds"
    """The column with a row's time: a whole number, a date or a timestamp."""
    target: str = "y"
    """The column to forecast. It is empty in the rows after a series' end, which hold its future covariates."""
    layout: Literal["long", "wide"] = "long"
    """A `wide` file has a row for each series: its id, then its values in order, as M4 publishes them."""
    frequency: PositiveInt | str
    """The step between times: a number where they are numbers, or else such as `15min`, `h`, `D`, `B` (weekdays), `W`,
    `M`, `Q` or `Y`."""
    horizon: Annotated[int, Field(gt=0, le=10_000)]
    """How many steps to forecast."""
    season: PositiveInt = 1
    """The steps in a season, for MASE and the seasonal naive forecast."""
    validation: NonNegativeInt | None = None
    """The last steps of each series that are held out for validation. By default one horizon."""
    test: NonNegativeInt = 0
    """The steps after those that are held out for the test."""
    future: Columns = ()
    """Numeric covariates that are known ahead, such as a price or a holiday."""
    past: Columns = ()
    """Numeric covariates that are known only up to the last target."""
    static: Columns = ()
    """Numeric covariates with one value for a series."""

    @field_validator("frequency")
    @classmethod
    def _one_spelling(cls, frequency: int | str) -> int | str:
        if isinstance(frequency, int) or frequency.isdigit():
            return max(int(frequency), 1)
        match = re.fullmatch(r"([1-9]\d*)? ?([A-Za-z]+)", frequency)
        if not match or (unit := _SPELLINGS.get(match[2], match[2])) not in UNITS:
            raise ValueError(f"{frequency!r} is not a frequency. Write a number, or one of {', '.join(UNITS)}")
        return f"{match[1] or 1}{unit}"

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("a column can have only one role")
        return self

    @property
    def columns(self) -> list[str]:
        return [self.id, self.time, self.target, *self.future, *self.past, *self.static]

    @property
    def has_dates(self) -> bool:
        return isinstance(self.frequency, str)

    @property
    def held_out(self) -> dict[str, int]:
        return {"validation": self.horizon if self.validation is None else self.validation, "test": self.test}


class ForecasterOptions(Section):
    """One of neuralforecast's networks."""

    type: Literal["nhits", "lstm"]
    """`nhits` or `lstm`."""
    input_size: PositiveInt | None = None
    """The past steps that the model sees. By default 7 horizons for NHITS and 2 for LSTM, and at least two seasons."""
    width: PositiveInt | None = None
    """The width of the hidden layers. By default 512 for NHITS and 128 for LSTM."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of activations that is dropped in training."""
    windows: PositiveInt = 256
    """The windows that one process draws from its batch of series in each step."""
    log: bool = True
    """Work on a scale that is logarithmic for large values, so that errors count in proportion."""
    loss: Literal["mase", "mae", "mse"] = "mase"
    """On values that are scaled within each window. `mase` weighs a window the more, the more regular its past."""
    options: dict[str, Any] = {}
    """More arguments of neuralforecast's class, such as `n_pool_kernel_size`."""
    train: dict[str, Any] = {}
    """Keys of `train` that differ for this model."""


class ForecastTrain(DenseTrain):
    """Here a row of a batch is a whole series."""

    max_steps: PositiveInt | None = 3000
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 0.001
    decay: Literal["none", "linear", "cosine"] = "cosine"
    eval_every: PositiveInt | None = 250
    patience: PositiveInt | None = None


class ForecastConfig(Config):
    """A pipeline that trains one forecaster, or compares several."""

    FAMILY = "rec_spark.forecasting.family:Forecasters"

    series: Series
    model: ForecasterOptions | None = None
    models: dict[str, ForecasterOptions] = {}
    """In place of `model`, several by name. The output has a column for each."""
    train: ForecastTrain = ForecastTrain()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if bool(self.model) == bool(self.models):
            raise ValueError("give either `model` or `models`")
        taken = {name.lower() for name in (*self.series.columns[:2], "forecast", "model_version", "model", "baseline")}
        for name in self.models:
            if name.lower() in taken or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
                raise ValueError(f"models has the name {name!r}, which cannot name a column of the output")
        if self.data.validation or self.data.test or self.data.time:
            raise ValueError("a forecaster takes these from series.validation, series.test and series.time")
        if (self.data.window or self.data.as_of) and not self.series.has_dates:
            raise ValueError("data.window and --as-of need times that are dates")
        if len(self.models) > 1 and not self.series.held_out["validation"]:
            raise ValueError("choosing among `models` needs series.validation")
        self.variants()
        return self

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return FORECAST_METRICS

    @property
    def group(self) -> str | None:
        return self.series.id

    @property
    def time_column(self) -> str | None:
        return self.series.time if self.series.has_dates else None

    @property
    def number_patterns(self) -> list[str]:
        return ["*"] if self.series.layout == "wide" else super().number_patterns

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        series = self.series
        return [
            RequiredColumn(series.id, "key", "series.id"),
            RequiredColumn(series.time, "time" if series.has_dates else "step", "series.time"),
            RequiredColumn(series.target, "number", "series.target"),
            *(
                RequiredColumn(name, "number", f"series.{key}")
                for key in ("future", "past", "static")
                for name in getattr(series, key)
            ),
        ]

    def preparation(self) -> object:
        return self.series

    def variants(self) -> dict[str, Variant]:
        variants, series = {}, self.series
        for name, own in ({self.model.type: self.model} if self.model else self.models).items():
            horizons, width = (7, 512) if own.type == "nhits" else (2, 128)
            sizes = {
                "input_size": own.input_size or max(horizons * series.horizon, 2 * series.season),
                "width": own.width or width,
            }
            train = ForecastTrain.model_validate(self.train.model_dump(exclude_unset=True) | own.train)
            variants[name] = Variant(own.model_dump(mode="json", exclude={"train"}) | sizes | {"name": name}, train)
        return variants
