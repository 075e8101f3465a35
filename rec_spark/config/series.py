"""The `series` section: which columns form the time series, and how far ahead they are forecast."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from typing_extensions import Self

from rec_spark.config.section import FROM_THE_DATA, Section, as_list
from rec_spark.metrics.definitions import FORECAST_METRICS, QUANTILE_LOSS, Metric

DEFAULT_ID = "unique_id"
ONLY_SERIES = "all"
"""The id of the series in rows that have no id column."""
UNITS = ("s", "min", "h", "D", "B", "W", "M", "Q", "Y")
# pandas' names. Which day of a month stands for it follows from the rows.
_UNIT_ALIASES = {"S": "s", "T": "min", "H": "h", "d": "D", "w": "W"} | {
    f"{business}{letter}{side}": unit
    for letter, unit in {"M": "M", "Q": "Q", "Y": "Y", "A": "Y"}.items()
    for business in ("", "B")
    for side in ("", "S", "E")
}
# The anchors with which pandas' periods are those over which a log is summed.
_CALENDAR_ANCHORS = r"W-SUN|B?[QYA](E?-DEC|S-JAN)"
MEDIAN = 0.5
SEASONAL_NAIVE, SEASONAL_QUANTILES = BASELINES = ("baseline", "seasonal_quantiles")
"""The names of the simple methods among the metrics."""
Columns = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class Series(Section):
    """This section says which columns form the time series, and how far ahead they are forecast."""

    id: str = DEFAULT_ID
    """The column that identifies a row's series. A source with only one series needs none."""
    time: str = "ds"
    """The column that holds a row's time: an integer, a date or a timestamp."""
    target: str = "y"
    """The column to forecast. Leave it empty in the rows after the end of a series, which supply its future
    covariates."""
    layout: Literal["long", "wide"] = "long"
    """The layout of the source. A `long` source has a row for each time step. A `wide` source has a row for each
    series, with its id and then its values in order, as in the M4 data set."""
    frequency: PositiveInt | str
    """The interval between time steps. If the times are integers, it is an integer. Otherwise it is a frequency such as
    `15min`, `h`, `D`, `B` (weekdays), `W`, `M`, `Q` or `Y`, or pandas' name for one, such as `BME` or `W-FRI`."""
    horizon: Annotated[int, Field(gt=0, le=10_000)]
    """The number of time steps to forecast."""
    season: PositiveInt = 1
    """The number of time steps in a season, for MASE, the baselines and the networks' seasonal inputs."""
    gaps: Literal["refuse", "zero", "missing"] = "refuse"
    """What a step with no row, or with an empty target, means. `zero` counts it as 0, up to the newest target of all
    the series. `missing` leaves it out of the input, the loss and the metrics."""
    aggregate: Literal["none", "sum"] = "none"
    """With `sum`, the rows are a log of transactions, and the target is summed over each step. An unfinished last
    step is forecast. With `none`, a series has at most one row for a step."""
    quantiles: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(max_length=99)] = ()
    """The levels to forecast, such as `[0.1, 0.5, 0.9]`. Each adds a column such as `forecast_q10`, and `forecast` is
    then the median."""
    validation: Annotated[NonNegativeInt | None, FROM_THE_DATA] = None
    """The number of time steps at the end of each series that are held out for validation. The default is one
    horizon, or what `origins` needs."""
    origins: Annotated[PositiveInt | None, FROM_THE_DATA] = None
    """The number of times from which the validation steps are forecast, in place of `validation`. With `quantiles` and
    long enough series, the default is three, half a horizon apart."""
    stride: PositiveInt | None = None
    """The number of time steps from one origin of a backtest to the next. It is at most one horizon, the default."""
    fallback: bool = True
    """Whether `forecast` comes from a baseline if that does better than every network on validation."""
    test: Annotated[NonNegativeInt | None, FROM_THE_DATA] = None
    """The number of time steps that are held out for the test split. They come after the validation steps. The default
    is one horizon if the series are [long enough](forecasting.md#backtests-and-the-choice-of-a-method), or else 0."""
    future: Columns = ()
    """The covariates whose future values are known, such as a price or a holiday."""
    past: Columns = ()
    """The covariates that are known only up to the last observed target."""
    static: Columns = ()
    """The covariates that are constant within a series."""
    categorical: Columns = ()
    """Those of the covariates that are categories, such as a store's type or a holiday's name. The others are
    numbers."""
    calendar: bool = True
    """Whether the networks see each step's place in the day, the week, the month and the year, as far as the frequency
    and the series' lengths allow."""

    @model_validator(mode="before")
    @classmethod
    def _check_anchor(cls, keys: Any) -> Any:
        frequency = str(keys.get("frequency")) if isinstance(keys, dict) and keys.get("aggregate") == "sum" else ""
        if re.search(r"-[A-Z]{3}$", frequency) and not re.search(_CALENDAR_ANCHORS, frequency):
            raise ValueError(f"a log is summed by calendar periods and weeks from Monday, so write {frequency[:-4]}")
        return keys

    @field_validator("frequency")
    @classmethod
    def _normalize_frequency(cls, frequency: int | str) -> int | str:
        if isinstance(frequency, int) or frequency.isdigit():
            return max(int(frequency), 1)
        match = re.fullmatch(r"([1-9]\d*)? ?([A-Za-z]+)(-[A-Z]{3})?", frequency)
        if not match or (unit := _UNIT_ALIASES.get(match[2], match[2])) not in UNITS:
            raise ValueError(f"{frequency!r} is not a frequency. Write a number, or one of {', '.join(UNITS)}")
        return f"{match[1] or 1}{unit}"

    @field_validator("quantiles")
    @classmethod
    def _sort_quantiles(cls, levels: tuple[float, ...]) -> tuple[float, ...]:
        if len(set(map(level_name, levels))) < len(levels):
            raise ValueError("a level is given twice")
        return tuple(sorted(levels))

    @model_validator(mode="after")
    def _check_origins(self) -> Self:
        if self.origins and self.validation is not None:
            raise ValueError("give either `origins` or `validation`, since each follows from the other")
        if self.stride and self.stride > self.horizon:
            raise ValueError("`stride` cannot exceed `horizon`, since some held-out steps would never be forecast")
        return self

    @model_validator(mode="after")
    def _check_one_role_each(self) -> Self:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("a column can have only one role")
        if others := [name for name in self.categorical if name not in self.covariates]:
            raise ValueError(f"`categorical` names {others[0]!r}, which must also be in `future`, `past` or `static`")
        if taken := [name for name in (self.id, self.time) if name.lower() in self.quantile_columns]:
            raise ValueError(f"{taken[0]!r} is the name of a quantile's column in the output")
        return self

    @property
    def columns(self) -> list[str]:
        return [self.id, self.time, self.target, *self.covariates]

    @property
    def covariates(self) -> list[str]:
        return [*self.future, *self.past, *self.static]

    @property
    def levels(self) -> list[float]:
        """The levels that are computed, in order. The median is always among them."""
        return sorted({*self.quantiles, MEDIAN})

    @property
    def quantile_columns(self) -> list[str]:
        return [f"forecast_{level_name(level)}" for level in self.quantiles]

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics by which forecasters can be compared. The first is the default."""
        return (QUANTILE_LOSS, *FORECAST_METRICS) if self.quantiles else FORECAST_METRICS

    @property
    def has_dates(self) -> bool:
        return isinstance(self.frequency, str)

    @property
    def held_out(self) -> dict[str, int]:
        """The number of time steps that each split holds out."""
        validation = self.validation
        if validation is None:
            validation = self.horizon + ((self.origins or 1) - 1) * (self.stride or self.horizon)
        return {"validation": validation, "test": self.test or 0}

    @property
    def length_to_hold_out(self) -> int:
        """The fewest steps that a series needs to be measured: the held-out ones, and some to train on."""
        return sum(self.held_out.values()) + min(self.season, self.horizon) + 1

    def forecast_columns(self, networks: list[str]) -> list[str]:
        """Return the output's columns of values. If there are several networks, each has one for its median."""
        return ["forecast", *self.quantile_columns, *(networks if len(networks) > 1 else ())]

    def without_covariates(self) -> Self:
        return self.model_copy(update=dict.fromkeys(("future", "past", "static", "categorical"), ()))


def level_name(level: float) -> str:
    """Name a quantile by its percentage: `q10` for 0.1, and `q97_5` for 0.975."""
    return "q" + f"{100 * level:.4f}".rstrip("0").removesuffix(".").replace(".", "_")
