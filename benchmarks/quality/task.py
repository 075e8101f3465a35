"""What a task is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from benchmarks.quality.measures import Measure
from benchmarks.quality.splits import Sources, Split


@dataclass(frozen=True)
class Model:
    """One of ours."""

    name: str
    """It names the model's files."""
    title: str
    overrides: dict[str, Any] = field(default_factory=dict)
    """The keys that differ from the task's settings. A section that is given whole replaces the task's."""


@dataclass(frozen=True)
class Baseline:
    title: str
    predict: Callable[..., pd.DataFrame]
    """It takes the training rows, the test rows without their labels, and a seed."""
    uses_seed: bool = True
    reads_items: bool = False
    """Whether `predict` also takes the task's `items`, by that name."""

    @property
    def name(self) -> str:
        return self.predict.__name__


Method = Model | Baseline


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    data: str
    split: Callable[[Sources], Split]
    label: str
    """The test rows' column that is hidden from the baselines."""
    measures: tuple[Measure, ...]
    settings: dict[str, Any]
    """Our config, apart from its name, its paths and its seeds."""
    output: Literal["score", "recommend", "audience", "complete", "forecast"]
    models: tuple[Model, ...]
    baselines: tuple[Baseline, ...]
    published: dict[str, dict[str, float]] = field(default_factory=dict)
    """Figures that others measured, by method and then by measure."""
    items: Callable[[Sources], pd.DataFrame] | None = None
    """It gives a side table of the items. If that has the column `is_new`, only the new items are ranked."""
    is_slow: bool = False
    """Whether a run takes several minutes on two cores. Such a task has one seed."""

    def config_of(self, model: Model, overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a model's settings, and all its overrides."""
        sections = {key: value for key, value in model.overrides.items() if "." not in key}
        return self.settings | sections, overrides | {
            key: value for key, value in model.overrides.items() if "." in key
        }

    def seeds(self, method: Method, count: int) -> range:
        if self.is_slow or (isinstance(method, Baseline) and not method.uses_seed):
            return range(1)
        return range(count)
