"""Fit the covariates on the training steps, and write the encoded table, in which a row is a whole series."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.series import Series
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.features.hashing import hash_keys
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.covariates import fit_covariates
from rec_spark.forecasting.cycles import cycles_for
from rec_spark.forecasting.endings import refuse_strays, shown_time
from rec_spark.forecasting.extents import series_extents
from rec_spark.forecasting.frames import map_series
from rec_spark.forecasting.grid import MAX_STEPS
from rec_spark.forecasting.held_out import possible_splits, settled_split
from rec_spark.forecasting.inputs import ingested_rows
from rec_spark.forecasting.rows import FrameTimes
from rec_spark.forecasting.series import in_batches, split_series
from rec_spark.forecasting.spec import FILE_NAME, VALUES, SeriesSpec
from rec_spark.lake import encoded_table
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.tasks import ArrowRows
from rec_spark.lake.zones import session_zone
from rec_spark.readers.packing import pack
from rec_spark.terminal import say, warn
from rec_spark.workspace.manifests import PreparedData


class _Lengths(NamedTuple):
    series: int
    steps: int
    absent_steps: int
    median: int
    held_out: list[int]
    """For each of the splits that were considered, the number of series that are long enough for it."""


def prepare(
    tables: IngestedTables, config: ForecastConfig, *, folder: str, chosen: SeriesSpec | None = None
) -> PreparedData:
    """For a refit, `chosen` is the spec of the model that was measured. Nothing is then held out."""
    series = config.series
    if chosen:
        series = series.model_copy(update={"validation": 0, "test": 0, "origins": None})
    spec = _spec_of_times(tables, series)
    if series.gaps != "refuse" and not chosen:
        refuse_strays(spec.calendar, FrameTimes(tables.rows(), series), also_early=True)
    rows = ingested_rows(tables, config, spec)
    if rows.unfinished_from is not None and not chosen:
        start = shown_time(spec.calendar, rows.unfinished_from)
        say(f"The step from {start} is unfinished, so it is forecast, and not learned from.")
    splits = possible_splits(series)
    lengths = _measure_lengths(series_extents(rows.frame, spec, newest=rows.newest), splits)
    given_test_steps = series.test or 0
    series = settled_split(series, lengths.median)
    held_out_count = lengths.held_out[[split.held_out for split in splits].index(series.held_out)]

    # A test split that is there by default must not shrink the served model, which the refit trains on those steps too.
    training_length = lengths.median
    if lengths.median >= series.length_to_hold_out:
        training_length -= series.held_out["validation"] + given_test_steps
    cycles = chosen.cycles if chosen else cycles_for(series, training_length)
    settled = {"series": series, "cycles": cycles, "training_length": training_length}
    spec, report = fit_covariates(rows, spec.model_copy(update=settled))
    spec.write(storage.join(folder, FILE_NAME))

    encoded = map_series(rows.frame, series, partial(_encode, spec, rows.newest), ["binary", "string", "long", "long"])
    table = encoded_table.write_encoded(
        ArrowRows.of_frame(encoded.toDF(VALUES, encoded_table.PARTITION, "order", "key")),
        {VALUES: "binary"},
        tables.context.table_to_write("encoded"),
        # Each series has a training row and, at most, a validation row.
        rows=2 * lengths.series,
        values_per_cell=lengths.steps / lengths.series * spec.width,
    )
    split_sizes = {"train": lengths.series}
    for split_name, step_count in series.held_out.items():
        split_sizes[split_name] = held_out_count if step_count else 0
    counts = {
        "series": lengths.series,
        "too_short_to_hold_out": lengths.series - held_out_count if any(series.held_out.values()) else 0,
        "absent_steps": lengths.absent_steps,
    }
    if not chosen:
        _announce(series, counts, lengths.steps)
    return PreparedData(table=table, rows=split_sizes, report=report, series_tally=counts)


def _spec_of_times(tables: IngestedTables, series: Series) -> SeriesSpec:
    """Return a spec that can read the times, after checking that a worker has room for the longest series' rows."""
    rows = tables.rows()
    time = column(series.time)
    at_midnight = F.bool_and(time == F.date_trunc("day", time)) if series.has_dates else F.lit(False)
    sizes = rows.groupBy(as_text(rows, series.id).alias("name")).agg(
        F.count("*").alias("count"), at_midnight.alias("at_midnight")
    )
    summary = sizes.agg(F.max("count"), F.max_by("name", "count"), F.bool_and("at_midnight"))
    longest_length, longest_name, all_at_midnight = summary.collect()[0]
    if longest_length > MAX_STEPS:
        raise RecSparkError(f"The series {longest_name} has {longest_length:,} rows, and the limit is {MAX_STEPS:,}.")
    if not series.has_dates:
        return SeriesSpec(series=series, scaling={})
    # The units of a day or longer are the ones that are written as capitals.
    whole_days = str(series.frequency)[-1].isupper() and (all_at_midnight or series.aggregate == "sum")
    form = tables.ingested.time_forms.get("train", TimeForm())
    form = form.model_copy(update={"zone": session_zone(rows.sparkSession)})
    return SeriesSpec(series=series, scaling={}, whole_days=whole_days, time_form=form)


def _measure_lengths(extents: DataFrame, splits: list[Series]) -> _Lengths:
    held_out = F.array(*(F.count_if(F.col("length") >= series.length_to_hold_out) for series in splits))
    summary = extents.agg(
        F.count("*"), F.sum("length"), F.sum("absent_steps"), F.percentile_approx("length", 0.5), held_out
    )
    return _Lengths(*summary.collect()[0])


def _announce(series: Series, counts: dict[str, int], step_count: int) -> None:
    if absent := counts["absent_steps"]:
        treatment = "count as zero" if series.gaps == "zero" else "are left out"
        say(f"{absent:,} of the {step_count:,} steps have no {series.target}, and {treatment}.")
    if short := counts["too_short_to_hold_out"]:
        warn(
            f"{short:,} of the {counts['series']:,} series have fewer than the {series.length_to_hold_out:,} steps "
            "that holding out needs. They are trained on and forecast, but not measured."
        )


def _encode(spec: SeriesSpec, newest: int | None, columns: Columns) -> Iterator[list[pa.Array]]:
    """Yield a row for each series and split, which holds all the series' steps up to the end of that split."""
    series = spec.series
    validation_steps = series.held_out["validation"]
    for batch in in_batches(split_series(spec, columns, ahead=False, newest=newest)):
        rows = []
        for one_series in batch:
            training_length = one_series.training_length(series)
            rows.append((one_series.name, "train", one_series.values[:training_length]))
            if validation_steps and one_series.is_held_out(series):
                rows.append((one_series.name, "validation", one_series.values[: training_length + validation_steps]))
        names, split_names, values = zip(*rows, strict=True)
        values_per_cell = pack(np.concatenate(values).ravel(), np.array([steps.size for steps in values]))
        sort_key = pa.array(hash_keys(pa.array(names), np.uint64(0)))
        yield [values_per_cell, pa.array(split_names), sort_key, sort_key]
