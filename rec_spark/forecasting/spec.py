"""The fitted state that turns rows into a network's inputs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.series import Series
from rec_spark.features.fitted import numbers
from rec_spark.features.keys import canonical, id_text
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.calendar import Calendar
from rec_spark.forecasting.cycles import Cycle
from rec_spark.records import Document

FILE_NAME = "series.json"
# The column of the encoded table that holds a series' packed values.
VALUES = "steps"
UNKNOWN_CATEGORY = 0
# A value of this magnitude or more, after scaling, counts as missing.
MAX_MAGNITUDE = 1e18
# The target of a row that stands for a rejected one. It makes its step missing, whatever `series.gaps` says.
REJECTED_TARGET = -1e300


class SeriesSpec(Document):
    """It holds no series. Its `series` has the held-out steps that `prepare` settled."""

    series: Series
    scaling: dict[str, tuple[float, float]]
    """Each numeric covariate's mean and standard deviation."""
    whole_days: bool = False
    """Whether every time is a date."""
    time_form: TimeForm = TimeForm()
    """How the training rows wrote their times, which a request may do too, and the zone in which days begin."""
    follows_request_zone: bool = False
    """Whether days begin in the zone of a request's typed times instead."""
    checks_ending: bool = True
    """Whether a stray time is refused, and an unfinished last step is forecast."""
    is_anchored: bool = True
    """Whether a network corrects a seasonal first guess. If not, it is neuralforecast's as it is."""
    categories: dict[str, tuple[str | None, ...]] = {}
    """Each categorical covariate's values, the most frequent first. Their codes count from 1."""
    cycles: tuple[Cycle, ...] = ()
    """The cycles of the calendar features."""
    training_length: int | None = None
    """The median number of steps in a series before those that the config holds out."""

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.series, (self.time_form.zone if self.series.has_dates else None) or "UTC")

    @property
    def width(self) -> int:
        """The number of channels: the target, the future, past and static covariates, and the calendar features."""
        return 1 + len(self.series.covariates) + 2 * len(self.cycles)

    def encoded(self, name: str, values: pa.Array) -> np.ndarray:
        """Return a column's scaled numbers or its categories' codes, with NaN for null."""
        if name in self.series.categorical:
            texts = canonical(id_text(values, name))
            known = pa.array(self.categories.get(name, ()), pa.string())
            codes = pc.fill_null(pc.add(pc.index_in(texts, known), 1), UNKNOWN_CATEGORY).to_numpy()
            return np.where(texts.is_null().to_numpy(zero_copy_only=False), np.nan, codes)
        mean, deviation = self.scaling.get(name, (0, 1))
        return (numbers(values, name) - mean) / deviation

    def null_code(self, name: str) -> int | None:
        """Return the code of null, if it was one of a covariate's categories in training."""
        categories = self.categories.get(name, ())
        return categories.index(None) + 1 if None in categories else None


def spec_of(bundle: Bundle) -> SeriesSpec:
    return SeriesSpec.read(storage.join(bundle.features, FILE_NAME))
