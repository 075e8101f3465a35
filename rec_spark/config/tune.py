"""The `tune` section."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from rec_spark.config.section import Section


class Range(Section):
    """The numbers between two bounds. They are whole if both bounds are."""

    low: int | float
    """The least."""
    high: int | float
    """The greatest."""
    log: bool = False
    """Draw them evenly on a logarithmic scale."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must not be above `high`, and with `log` it must be above 0")
        return self


class Tune(Section):
    """What `rec-spark tune` searches. It seeks the best `train.monitor` on the validation split."""

    trials: PositiveInt = 10
    """How many settings to try in all. Raising it continues the study."""
    space: dict[str, Range | Annotated[tuple[Any, ...], Field(min_length=1)]] = {}
    """Keys of `model` or `train`, each with a list of choices or a range, as in
    `train.learning_rate: {low: 0.0001, high: 0.01, log: true}`."""
    prune: bool = True
    """Stop a trial that is worse than the median of the finished ones at the same step."""

    @field_validator("space")
    @classmethod
    def _same_data(cls, space: dict[str, Any]) -> dict[str, Any]:
        for key in space:
            if not key.startswith(("model.", "models.", "train.")) or key == "train.monitor":
                raise ValueError(f"{key!r} cannot be searched: trials share their data and their metric")
        return space
