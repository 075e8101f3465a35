"""The `tune` section."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator, model_validator
from typing_extensions import Self

from rec_spark.config.section import Section


class Range(Section):
    """A range of numbers to sample from. If both bounds are integers, only integers are sampled."""

    low: int | float
    """The lower bound."""
    high: int | float
    """The upper bound."""
    log: bool = False
    """Whether to sample uniformly on a logarithmic scale."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must not be above `high`, and with `log` it must be above 0")
        return self


class Tune(Section):
    """`rec-spark tune` searches these hyperparameters for the best `train.monitor` on the validation split."""

    trials: PositiveInt = 10
    """The total number of trials. Raising it continues the existing study."""
    space: dict[str, Range | Annotated[tuple[Any, ...], Field(min_length=1)]] = {}
    """The search space. It maps keys of `model` or `train` to a list of choices or a range, as in `train.learning_rate:
    {low: 0.0001, high: 0.01, log: true}`."""
    prune: bool = True
    """Whether to stop a trial early if it is worse than the median of the finished trials at the same step."""

    @field_validator("space")
    @classmethod
    def _check_searchable(cls, space: dict[str, Any]) -> dict[str, Any]:
        for key in space:
            if not key.startswith(("model.", "models.", "train.")) or key == "train.monitor":
                raise ValueError(f"{key!r} cannot be searched: trials share their data and their metric")
        return space
