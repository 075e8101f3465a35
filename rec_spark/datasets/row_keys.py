"""Choose the columns that identify a row."""

from collections.abc import Sequence

from pyspark.sql import DataFrame

from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn
from rec_spark.config.root import Config, LabelledConfig
from rec_spark.datasets.opening import OpenedSource
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import normalized_name
from rec_spark.lake.zones import session_zone
from rec_spark.sources.cell_lists import ROW_NUMBER
from rec_spark.sources.identity import KeyColumn, RowKey, narrowest_key, present_in
from rec_spark.terminal import say, warn

_ROWS_TO_CHOOSE_KEY = 100_000


def settle_row_key(config: Config, main: OpenedSource, *, settled: RowKey | None) -> RowKey | None:
    """Return the key for the main source's rows: `split.key`, the one that was `settled` before, or a new one."""
    frame, required_columns = main.frame, main.required_columns
    if not isinstance(config, LabelledConfig):
        return None
    if config.split.key:
        return _explicit_key(config.split.key, frame, required_columns, settled)
    if settled and not settled.is_explicit:
        if len(present_in(frame, settled.columns)) == len(settled.columns):
            return settled
        names = listing(key_column.name for key_column in settled.columns)
        warn(f"Rows were identified by {names}, and the source no longer has all of these. The rows are split anew.")

    if ROW_NUMBER in frame.columns and not config.data.time:
        # Such a time only counts the rows, and would change with every row that is put in before.
        required_columns = [each for each in required_columns if each.kind != "time"]
    candidates = _candidate_keys(frame, required_columns)
    key_columns = [each for columns in candidates for each in columns]
    first_rows = main.in_tasks(list(dict.fromkeys(each.name for each in key_columns)), key_columns).head(
        _ROWS_TO_CHOOSE_KEY
    )
    key = narrowest_key(first_rows, candidates, main.source.value_format, session_zone(frame.sparkSession))
    names = listing(key_column.name for key_column in key.columns)
    say(f"Rows are identified by {names}. Set split.key to choose other columns.")
    return key


def _candidate_keys(frame: DataFrame, required_columns: Sequence[RequiredColumn]) -> list[tuple[KeyColumn, ...]]:
    """Return the possible keys, from the narrowest to the widest."""
    usable = [
        required_column
        for required_column in required_columns
        if required_column.name in frame.columns and required_column.key not in ("label.weight", "split.column")
    ]

    def named_by(*config_keys: str) -> list[RequiredColumn]:
        return [required_column for required_column in usable if required_column.key in config_keys]

    id_features = [
        required_column
        for required_column in usable
        if required_column.key.startswith("features.") and required_column.kind in ("id", "text")
    ]
    # The first two ids are usually the user and the item.
    narrowest = named_by("data.time", "label.group", "split.by", "data.joins", "candidates") + id_features[:2]
    with_label = narrowest + named_by("label.column", "labels")
    return [_key_columns(candidate) for candidate in (narrowest, with_label, usable) if candidate]


def _explicit_key(
    names: Sequence[str], frame: DataFrame, required_columns: Sequence[RequiredColumn], settled: RowKey | None
) -> RowKey:
    if missing := [name for name in names if name not in frame.columns]:
        raise RecSparkError(f"split.key names {listing(missing)}, which must be in data.source, not in a side table.")
    settled_names = {normalized_name(key_column.name) for key_column in settled.columns} if settled else set()
    if settled and settled.is_explicit and settled_names == set(map(normalized_name, names)):
        return settled
    named_columns = [required_column for required_column in required_columns if required_column.name in names]
    return RowKey(columns=_key_columns(named_columns), is_explicit=True)


def _key_columns(required_columns: Sequence[RequiredColumn]) -> tuple[KeyColumn, ...]:
    columns: dict[str, KeyColumn] = {}
    for required_column in required_columns:
        name = required_column.name
        if required_column.kind == "time":
            columns[name] = KeyColumn(name=name, kind="time")
        elif required_column.kind in NUMBER_KINDS:
            columns[name] = KeyColumn(name=name, kind="number")
        else:
            columns.setdefault(name, KeyColumn(name=name, kind="id"))
    return tuple(columns.values())
