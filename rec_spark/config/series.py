"""The `series` section: which columns form the time series, and how far ahead they are forecast."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from rec_spark.config.section import Section, as_list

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
