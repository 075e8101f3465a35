"""Settling which columns identify a row."""

from collections.abc import Sequence

from pyspark.sql import DataFrame

from rec_spark.config import Config
from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn
from rec_spark.config.root import LabelledConfig
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import normalized_name
from rec_spark.sources.identity import KeyColumn, RowKey, narrowest_key, present_in
from rec_spark.sources.parsing import ValueFormat
from rec_spark.terminal import say, warn


def settle_row_key(
    config: Config,
    frame: DataFrame,
    required_columns: Sequence[RequiredColumn],
    value_format: ValueFormat,
    *,
    settled: RowKey | None,
) -> RowKey | None:
    """Return the key for the main source's rows: `split.key`, the one settled before, or a newly chosen one."""
    if not isinstance(config, LabelledConfig):
        return None
    if config.split.key:
        return _explicit_key(config.split.key, frame, required_columns, settled)
    if settled and not settled.is_explicit:
        if len(present_in(frame, settled.columns)) == len(settled.columns):
            return settled
        names = listing(key_column.name for key_column in settled.columns)
        warn(f"Rows were identified by {names}, and the source no longer has all of these. The split is dealt again.")

    required_columns = [
        required
        for required in required_columns
        if required.name in frame.columns and required.key not in ("label.weight", "split.column")
    ]
    features = [
        required
        for required in required_columns
        if required.key.startswith("features.") and required.kind in ("id", "text")
    ]
    # The first two ids are usually the user and the item.
    core = [
        required
        for required in required_columns
        if required.key in ("data.time", "label.group", "split.by", "data.joins")
    ] + features[:2]
    labelled = core + [required for required in required_columns if required.key == "label.column"]
    key = narrowest_key(
        frame, [_key_columns(chosen) for chosen in (core, labelled, required_columns) if chosen], value_format
    )
    names = listing(key_column.name for key_column in key.columns)
    say(f"Rows are identified by {names}. Set split.key to choose other columns.")
    return key


def _explicit_key(
    names: Sequence[str], frame: DataFrame, required_columns: Sequence[RequiredColumn], settled: RowKey | None
) -> RowKey:
    if missing := [name for name in names if name not in frame.columns]:
        raise RecSparkError(f"split.key names {listing(missing)}, which must be in data.source, not in a side table.")
    settled_names = {normalized_name(key_column.name) for key_column in settled.columns} if settled else set()
    if settled and settled.is_explicit and settled_names == set(map(normalized_name, names)):
        return settled
    return RowKey(
        columns=_key_columns([required for required in required_columns if required.name in names]), is_explicit=True
    )


def _key_columns(required_columns: Sequence[RequiredColumn]) -> tuple[KeyColumn, ...]:
    columns: dict[str, KeyColumn] = {}
    for required in required_columns:
        if required.kind == "time":
            columns[required.name] = KeyColumn(name=required.name, kind="time")
        elif required.kind in NUMBER_KINDS:
            columns[required.name] = KeyColumn(name=required.name, kind="number")
        else:
            columns.setdefault(required.name, KeyColumn(name=required.name, kind="id"))
    return tuple(columns.values())
