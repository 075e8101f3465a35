"""The `series` section: which columns form the time series, and how far ahead they are forecast."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from rec_spark.config.section import Section, as_list

DEFAULT_ID = "unique_id"
ONLY_SERIES = "all"
"""The id of the series in rows that have no id column."""
UNITS = ("s", "min", "h", "D", "B", "W", "M", "Q", "Y")
_UNIT_ALIASES = {"H": "h", "d": "D", "w": "W", "MS": "M", "ME": "M", "QS": "Q", "QE": "Q", "YS": "Y", "YE": "Y"}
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
    `15min`, `h`, `D`, `B` (weekdays), `W`, `M`, `Q` or `Y`."""
    horizon: Annotated[int, Field(gt=0, le=10_000)]
    """The number of time steps to forecast."""
    season: PositiveInt = 1
    """The number of time steps in a season, for MASE and the seasonal naive baseline."""
    validation: NonNegativeInt | None = None
    """The number of time steps at the end of each series that are held out for validation. The default is one
    horizon."""
    test: NonNegativeInt = 0
    """The number of time steps that are held out for the test split. They come after the validation steps."""
    future: Columns = ()
    """The numeric covariates whose future values are known, such as a price or a holiday."""
    past: Columns = ()
    """The numeric covariates that are known only up to the last observed target."""
    static: Columns = ()
    """The numeric covariates that are constant within a series."""

    @field_validator("frequency")
    @classmethod
    def _normalize_frequency(cls, frequency: int | str) -> int | str:
        if isinstance(frequency, int) or frequency.isdigit():
            return max(int(frequency), 1)
        match = re.fullmatch(r"([1-9]\d*)? ?([A-Za-z]+)", frequency)
        if not match or (unit := _UNIT_ALIASES.get(match[2], match[2])) not in UNITS:
            raise ValueError(f"{frequency!r} is not a frequency. Write a number, or one of {', '.join(UNITS)}")
        return f"{match[1] or 1}{unit}"

    @model_validator(mode="after")
    def _check_one_role_each(self) -> Self:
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
        """The number of time steps that each split holds out."""
        validation = self.horizon if self.validation is None else self.validation
        return {"validation": validation, "test": self.test}
