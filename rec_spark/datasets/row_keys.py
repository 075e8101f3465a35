"""Settling which columns identify a row."""

from collections.abc import Sequence

from pyspark.sql import DataFrame

from rec_spark.config import Config
from rec_spark.config.columns import NUMBER_KINDS, Need
from rec_spark.config.root import LabelledConfig
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import fold
from rec_spark.sources.identity import KeyColumn, RowKey, narrowest_key, present_in
from rec_spark.sources.parsing import Spelling
from rec_spark.terminal import say, warn


def settle_row_key(
    config: Config, frame: DataFrame, needs: Sequence[Need], spelling: Spelling, *, settled: RowKey | None
) -> RowKey | None:
    """Return the key for the main source's rows: `split.key`, the one settled before, or a newly chosen one."""
    if not isinstance(config, LabelledConfig):
        return None
    if config.split.key:
        return _explicit_key(config.split.key, frame, needs, settled)
    if settled and not settled.is_explicit:
        if len(present_in(frame, settled.columns)) == len(settled.columns):
            return settled
        names = listing(key_column.name for key_column in settled.columns)
        warn(f"Rows were identified by {names}, and the source no longer has all of these. The split is dealt again.")

    needs = [need for need in needs if need.name in frame.columns and need.key not in ("label.weight", "split.column")]
    features = [need for need in needs if need.key.startswith("features.") and need.kind in ("id", "text")]
    # The first two ids are usually the user and the item.
    core = [need for need in needs if need.key in ("data.time", "label.group", "split.by", "data.joins")] + features[:2]
    labelled = core + [need for need in needs if need.key == "label.column"]
    key = narrowest_key(frame, [_key_columns(chosen) for chosen in (core, labelled, needs) if chosen], spelling)
    names = listing(key_column.name for key_column in key.columns)
    say(f"Rows are identified by {names}. Set split.key to choose other columns.")
    return key


def _explicit_key(names: Sequence[str], frame: DataFrame, needs: Sequence[Need], settled: RowKey | None) -> RowKey:
    if missing := [name for name in names if name not in frame.columns]:
        raise RecSparkError(f"split.key names {listing(missing)}, which must be in data.source, not in a side table.")
    settled_names = {fold(key_column.name) for key_column in settled.columns} if settled else set()
    if settled and settled.is_explicit and settled_names == set(map(fold, names)):
        return settled
    return RowKey(columns=_key_columns([need for need in needs if need.name in names]), is_explicit=True)


def _key_columns(needs: Sequence[Need]) -> tuple[KeyColumn, ...]:
    columns: dict[str, KeyColumn] = {}
    for need in needs:
        if need.kind == "time":
            columns[need.name] = KeyColumn(name=need.name, kind="time")
        elif need.kind in NUMBER_KINDS:
            columns[need.name] = KeyColumn(name=need.name, kind="number")
        else:
            columns.setdefault(need.name, KeyColumn(name=need.name, kind="id"))
    return tuple(columns.values())
