"""Which counting features a model has, and what their columns are called."""

from rec_spark.config.features import Numeric
from rec_spark.records import Record
from rec_spark.tasks.several_labels import FittedLabel

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


def duration_text(seconds: int) -> str:
    return next(f"{seconds // length}{unit}" for unit, length in _UNITS.items() if seconds % length == 0)


class FittedCount(Record):
    """The counts of one key. Durations are in seconds."""

    by: tuple[str, ...]
    period: int
    """A row sees the events before the start of its period."""
    windows: tuple[int, ...]
    labels: tuple[FittedLabel, ...] = ()
    """The labels that get a rate. A key's rate is drawn toward the label's mean."""
    kind: tuple[str, str] | None = None
    """With `data.events`, the column of the kinds, and the only kind that is counted."""

    @property
    def name(self) -> str:
        return "_x_".join(self.by) + (f"_{self.kind[1]}" if self.kind else "")

    @property
    def event_columns(self) -> list[str]:
        """The numbers of events: in all time, and then in each window."""
        return [f"{self.name}_events", *(f"{self.name}_events_{duration_text(window)}" for window in self.windows)]

    @property
    def age_columns(self) -> list[str]:
        return [f"{self.name}_seconds_since_first", f"{self.name}_seconds_since_last"]

    @property
    def rate_columns(self) -> list[str]:
        return [f"{self.name}_{label.column}_rate" for label in self.labels]

    @property
    def columns(self) -> list[str]:
        return [*self.event_columns, *self.age_columns, *self.rate_columns]

    def numeric_entries(self) -> list[Numeric]:
        """Declare the columns as features. They are null for a key with no events, which the fills make up for."""
        rates = zip(self.rate_columns, self.labels, strict=True)
        return [
            *(Numeric(column=name, fill=0, log=True) for name in self.event_columns),
            *(Numeric(column=name, log=True) for name in self.age_columns),
            *(Numeric(column=name, fill=label.mean, log=False) for name, label in rates),
        ]
