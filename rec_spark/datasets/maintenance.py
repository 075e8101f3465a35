"""Keep the last ingest when its Delta sources have only been maintained since, as by OPTIMIZE or VACUUM."""

from collections.abc import Mapping
from dataclasses import replace

from rec_spark.config.columns import names_of
from rec_spark.config.data import SPLITS
from rec_spark.datasets.opening import OpenedSource, source_reader
from rec_spark.lake.columns import normalized_name
from rec_spark.lake.streams import is_topic
from rec_spark.lake.tables import Snapshot
from rec_spark.sources.identity import has_row_ids
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, fingerprint


def inputs_fingerprint(opened: Mapping[str, OpenedSource], pins: Mapping[str, Snapshot] | None = None) -> str:
    """Return a value that changes whenever a source does. `pins` replace the versions of Delta sources."""
    identities: list[object] = []
    for role, each in opened.items():
        identity = each.identity
        if pins and role in pins and isinstance(identity, tuple):
            table_id, _ = identity
            identity = (table_id, pins[role].version)
        identities.append(identity)
    return fingerprint(identities)


def listing_fingerprint(context: Context) -> str | None:
    """Return a value that changes whenever a source does, if all are plain files. It takes no Spark."""
    config, data = context.config, context.config.data
    reader = source_reader(context, wanted=(), numbers=())
    tables = [*data.joins, *(options for options, _ in config.proposal_tables.values())]
    sources = [
        (reader, data.source),
        *((reader.for_other_source(), name) for name in (data.validation, data.test) if name),
        *((replace(reader, data=table), table.source) for table in tables),
    ]
    if (
        context.source is not None
        or is_topic(data.source)
        or not all(name and each.is_files(name) for each, name in sources)
    ):
        return None
    located = [each.locate(str(name)) for each, name in sources]
    return fingerprint([each.identity for each in located])


def move_pins(context: Context, last: IngestManifest, opened: Mapping[str, OpenedSource]) -> None:
    """If the sources have new versions but the same rows, pin those, since the old ones may soon be vacuumed.

    The manifest keeps its id, so the later stages keep their results.
    """
    if last.settings != IngestManifest.settings_fingerprint(context.config):
        return
    new_pins = {
        role: each.source.snapshot
        for role, each in opened.items()
        if each.source.snapshot and role in last.sources and not last.sources[role].is_copy
        if each.source.snapshot.version > last.sources[role].table.version
    }
    old_pins = {role: context.resolved(last.sources[role].table) for role in new_pins}
    if not new_pins or inputs_fingerprint(opened, old_pins) != last.inputs:
        return
    if all(
        pin.has_latest_rows(context.spark) and _keeps_splits(context, last, role, opened[role], new_pins[role])
        for role, pin in old_pins.items()
    ):
        moved = {
            role: last.sources[role].model_copy(update={"table": context.relative(pin)})
            for role, pin in new_pins.items()
        }
        update = {"sources": last.sources | moved, "inputs": inputs_fingerprint(opened)}
        context.write_manifest(last.model_copy(update=update))


def _keeps_splits(context: Context, last: IngestManifest, role: str, opened: OpenedSource, pin: Snapshot) -> bool:
    """Whether each row that the config can tell from the others has the same identity in any order of the rows."""
    key = last.row_key
    if key is None or key.is_explicit or role not in SPLITS or last.sources[role].has_unique_keys:
        return True
    compared = {normalized_name(key_column.name) for key_column in (*key.columns, *key.other_columns)}
    used = set(map(normalized_name, names_of(opened.required_columns)))
    return (used <= compared and not opened.condition) or has_row_ids(pin.read(context.spark))
