"""Draft the joins that `--set data.joins` names: each says how its table changes over time."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rec_spark import storage
from rec_spark.config.data import Join, ReadOptions
from rec_spark.config.load import describe_validation_error
from rec_spark.errors import RecSparkError, listing
from rec_spark.starter.columns import squashed
from rec_spark.starter.draft import Draft
from rec_spark.starter.sample import Sample, read_sample

# An earlier pattern is preferred. A date of birth or of release does not say when a row was written.
_VERSION_TIME = (
    r"(valid|effective)(from|since|date)|asof(date|time)?|snapshot(at|date|time)?",
    r"(last)?(updated?|modified|changed)(at|on|date|time)?",
    r"time(stamp)?|date(time)?|ts|ds|day",
)


def draft_joins(draft: Draft, joins: Any, *, time: str | None) -> None:
    """`time` is the rows' time column, if the config has one. What a join says already stands."""
    drafted = []
    for settings in joins if isinstance(joins, list) else [joins]:
        try:
            join = Join.model_validate(settings)
        except ValidationError as error:
            raise RecSparkError(f"In data.joins: {describe_validation_error(error)}") from None
        if time and not (join.time or join.static):
            keys, reason = _versioning(join, settings, time)
            draft.comments["data"].append(reason)
            settings = {**settings, **keys}
        drafted.append(settings)
    draft.set("data", "To use a side table's columns, name them among the features or the covariates.", joins=drafted)


def _versioning(join: Join, settings: Mapping[str, Any], time: str) -> tuple[dict[str, Any], str]:
    name = storage.without_secrets(join.source)
    if time in join.key:
        return {"static": True}, f"The key of {name} has the time, so each of its rows is for one time."
    options = {key: value for key, value in settings.items() if key in ReadOptions.model_fields}
    sample = read_sample(join.source, options, wanted=join.key)
    if missing := [key for key in join.key if key not in sample.types]:
        raise RecSparkError(f"data.joins has the key {missing[0]!r}, but {name} has {listing(sample.types)}.")
    named = (column for pattern in _VERSION_TIME for column in sample.types if re.fullmatch(pattern, squashed(column)))
    if column := next((each for each in named if each not in join.key and _holds_times(sample, each)), None):
        return {"time": column}, f"Each row of {name} holds from its {column} on, so no event sees a later one."
    if sample.texts.drop_duplicates().duplicated(list(join.key)).any():
        raise RecSparkError(
            f"{name} has several rows for one {listing(join.key)}, and no column reads as the time from which a row "
            "holds. Name that column in the join, as `time: COLUMN`."
        )
    reason = f"{name} has no time, so it is taken never to change. Use no column of it that later events changed."
    return {"static": True}, reason


def _holds_times(sample: Sample, name: str) -> bool:
    try:
        times, _ = sample.times(name)
    except RecSparkError:
        return False
    # A flag or a count reads as seconds in 1970.
    return 0 < times.count() == len(sample.values(name)) and times.max().year > 1970
