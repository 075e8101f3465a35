"""Draft a forecaster's config, and check every series against it."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.series import DEFAULT_ID
from rec_spark.datasets.opening import open_sources
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.features.keys import id_text
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.frames import map_series
from rec_spark.forecasting.series import split_series
from rec_spark.forecasting.spec import SeriesSpec
from rec_spark.lake.columns import column
from rec_spark.lake.tables import quoted
from rec_spark.starter.choices import Roles
from rec_spark.starter.columns import squashed
from rec_spark.starter.draft import Draft
from rec_spark.starter.sample import Sample
from rec_spark.workspace.context import Context

_NAMED_LIKE_SERIES = r"uniqueid|id|(series|store|shop|item|product|sku|station|meter|region|site|city)(id|nbr|name)?"
_FREQUENCY_OF_MONTHS = {12: "Y", 6: "6M", 4: "4M", 3: "Q", 2: "2M", 1: "M"}
_MINUTES_PER_DAY = 1440
_MOST_LEFT_OUT = 500
# Counts come near zero if this share of them is no larger than this.
_SMALL_SHARE, _SMALL_COUNT = 0.01, 3
_GAP_REASONS = {
    "zero": "Most series have gaps, and the values are counts that come near 0 but never are, so a gap counts as 0. "
    "If its value is unknown, write missing.",
    "missing": "Most series have gaps, and their values are taken to be unknown. If they are 0, write zero.",
}


def draft_forecaster(draft: Draft, sample: Sample, roles: Roles) -> None:
    time, target = str(roles.time), str(roles.target)
    times, form = sample.times(time)
    # A few rows with no time, such as a total, are named when the rows are checked.
    if times.count() < 0.9 * len(sample.values(time)):
        raise RecSparkError(f"Not every {time} reads as a time. Add --set data.time_format=PATTERN, such as d/M/yyyy.")
    series_id = roles.series or _series_id(sample.texts[times.notna()], time, target)
    names = sample.texts[series_id] if series_id else pd.Series("", sample.texts.index)
    frequency, season = _frequency_and_season(time, times, form, names)
    horizon = 8 if frequency == "W" else max(season, 4)
    length = int(names.value_counts().median())
    if sample.is_whole and length < 2 * season + horizon:
        season, horizon = 1, max(min(horizon, length // 4), 1)

    if series_id:
        draft.set("series", f"Each {series_id} has one {target} at each {time}.", id=series_id)
    else:
        draft.set("series", f"There is one {target} at each {time}, so the rows are a single series.")
    reason = "The frequency is the most common interval between a series' rows. Set the horizon that you need."
    draft.set("series", reason, time=time, target=target, frequency=frequency, season=season, horizon=horizon)
    others = [name for name in sample.types if name not in (series_id, time, target)]
    draft.leave_out("series", dict.fromkeys(others, "only you know which are `future`, `past` or `static` covariates"))
    draft.set(
        "model", "There is a number to forecast over time. It tries several methods, and blends them.", type="auto"
    )


def leave_out_faulty_series(draft: Draft, config: ForecastConfig) -> None:
    """Read all the rows, and leave out the series that `prepare` would refuse.

    If most are such, they may only have gaps, which the config then allows. Otherwise the source is refused.
    """
    series = config.series
    context = Context(config)
    with context.in_time_zone():
        opened = open_sources(context)["train"]
        opened.audit.require_at_most(config.data.max_rejected)
        rows = opened.readable
        id_type = rows.schema[series.id].dataType.simpleString()
        checked = map_series(rows, series, partial(_faults, SeriesSpec(series=series, scaling={})), [id_type, "string"])
        checked = checked.toDF("id", "fault").select(column("id").cast("string").alias("id"), "fault")
        faulty = checked.dropna(subset="fault").orderBy("id").take(_MOST_LEFT_OUT + 1)
        if not faulty:
            return
        if len(faulty) > min(_MOST_LEFT_OUT, checked.count() / 2):
            if series.gaps != "refuse" or not any("series.gaps" in row.fault for row in faulty):
                raise RecSparkError(f"{faulty[0].fault} Save this config, and mend it:\n{draft.to_yaml()}")
            gaps = "zero" if _are_counts_near_zero(rows, series.target) else "missing"
            draft.set("series", _GAP_REASONS[gaps], gaps=gaps)
            with_gaps = config.model_copy(update={"series": series.model_copy(update={"gaps": gaps})})
            leave_out_faulty_series(draft, with_gaps)
            return
    literals = ", ".join("'" + re.sub(r"([\\'$])", r"\\\1", row.id) + "'" for row in faulty)
    draft.keep_rows(
        f"CAST({quoted(series.id)} AS STRING) NOT IN ({literals})",
        f"`where` leaves out {len(faulty)} series that cannot be used as they are. {faulty[0].fault}",
    )


def _are_counts_near_zero(rows: DataFrame, target: str) -> bool:
    """Whether rows seem to be left out where nothing happened. A source that writes some zeros would write all."""
    value = column(target)
    are_counts, small_share = (
        rows.where(~F.isnan(value))
        .agg(F.bool_and((value > 0) & (value % 1 == 0)), F.avg((value <= _SMALL_COUNT).cast("double")))
        .collect()[0]
    )
    return bool(are_counts) and small_share >= _SMALL_SHARE


def _faults(spec: SeriesSpec, columns: Columns) -> Iterator[list[pa.Array]]:
    """Yield each series' id, and the reason to refuse it or null. A series' rows are adjacent."""
    ids = columns[spec.series.id]
    codes = id_text(ids, spec.series.id).dictionary_encode().indices.to_numpy()
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    faults: list[str | None] = []
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
        one_series = {name: values[start:stop] for name, values in columns.items()}
        try:
            list(split_series(spec, one_series, ahead=False))
            faults.append(None)
        except RecSparkError as error:
            faults.append(str(error))
    yield [ids.take(starts), pa.array(faults, pa.string())]


def _series_id(rows: pd.DataFrame, time: str, target: str) -> str | None:
    """Return the column that leaves one row at each time, or None if the rows are a single series."""
    names = [name for name in rows.columns if name not in (time, target) and 3 * rows[name].nunique() <= len(rows)]
    is_named = {name: bool(re.fullmatch(_NAMED_LIKE_SERIES, squashed(name))) for name in names}
    if rows[time].is_unique:
        return DEFAULT_ID if DEFAULT_ID in rows.columns else None
    names.sort(key=lambda name: (not is_named[name], rows[name].nunique()))
    for name in names:
        if rows[name].notna().all() and not rows.duplicated([name, time]).any():
            return name
    for first, second in combinations(names[:10], 2):
        if not rows.duplicated([first, second, time]).any():
            raise RecSparkError(
                f"{first} and {second} together tell the series apart, and series.id is one column. Add a column that "
                "joins the two, and name it with --series."
            )
    raise RecSparkError(f"No column leaves one row at each {time}. Sum {target} by series and time, or name --series.")


def _frequency_and_season(time: str, times: pd.Series, form: TimeForm, names: pd.Series) -> tuple[int | str, int]:
    steps = pd.DataFrame({"name": names, "time": times}).dropna().drop_duplicates().sort_values("time")
    intervals = steps.groupby("name")["time"].diff().dropna().dt.total_seconds()
    if intervals.empty:
        raise RecSparkError(f"No series has two values of {time}. Check --series and --time.")
    seconds = round(intervals.mode().iloc[0])
    if form.unit == "s" and not form.is_unit_declared and times.max().year == 1970:
        # Small integers number the steps.
        return max(seconds, 1), 1
    days = round(seconds / 86_400) if seconds >= 23 * 3600 else 0
    if days == 1 and times.dt.dayofweek.max() < 5 and intervals.max() >= 3 * 86_400:
        return "B", 5
    # Any day of a month can stand for it, but rows that are always some weeks apart are not monthly.
    months = 12 * steps["time"].dt.year + steps["time"].dt.month - 1
    is_in_weeks = days % 7 == 0 and (intervals.div(86_400).round() == days).mean() > 0.9
    for size, frequency in () if is_in_weeks else _FREQUENCY_OF_MONTHS.items():
        is_apart = (months // size).groupby(steps["name"]).diff().dropna() > 0
        if is_apart.mean() > 0.95 and intervals.median() > size * 24 * 86_400:
            return frequency, 12 // size
    if days in (1, 7):
        return ("D", 7) if days == 1 else ("W", 52)
    if days:
        return f"{days}D", 1
    if seconds % 60:
        return f"{seconds}s", 1
    minutes = seconds // 60
    season = 1 if _MINUTES_PER_DAY % minutes else _MINUTES_PER_DAY // minutes
    if minutes % 60:
        return f"{minutes}min", season
    return ("h" if minutes == 60 else f"{minutes // 60}h"), season
