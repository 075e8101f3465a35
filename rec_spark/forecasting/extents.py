"""Where each series' steps lie once its gaps are filled, as a frame with a row for each series."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from rec_spark.features.fitted import Columns
from rec_spark.forecasting.frames import map_series
from rec_spark.forecasting.series import in_batches, split_series
from rec_spark.forecasting.spec import SeriesSpec

_COLUMNS = {
    "name": ("string", pa.string()),
    "length": ("long", pa.int64()),
    "absent_steps": ("long", pa.int64()),
    "training_end": ("long", pa.int64()),
    "held_out_times": ("array<long>", pa.list_(pa.int64())),
}


def series_extents(rows: DataFrame, spec: SeriesSpec, *, newest: int | None) -> DataFrame:
    """Return each series' `name`, `length`, `absent_steps`, `training_end` and `held_out_times`.

    The times are as `time_number` gives them. `training_end` is the last instant before the held-out steps, or, for a
    series with none, the time of its last step.
    """
    series = spec.series.without_covariates()
    targets_only = spec.model_copy(update={"series": series, "cycles": ()})

    def describe(columns: Columns) -> Iterator[list[pa.Array]]:
        for batch in in_batches(split_series(targets_only, columns, ahead=False, newest=newest)):
            extents = []
            for one_series in batch:
                times = one_series.times.astype(np.int64)
                held_out = times[one_series.training_length(series) :]
                training_end = held_out[0] - 1 if len(held_out) else times[-1]
                extents.append((one_series.name, len(times), len(one_series.unobserved_times), training_end, held_out))
            types = [arrow_type for _, arrow_type in _COLUMNS.values()]
            yield list(map(pa.array, zip(*extents, strict=True), types))

    return map_series(rows, series, describe, [spark_type for spark_type, _ in _COLUMNS.values()]).toDF(*_COLUMNS)
