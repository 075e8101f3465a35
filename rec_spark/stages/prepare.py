"""`prepare`: the ingested rows become the encoded table, in the way of the model's family."""

from rec_spark import storage
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.overlap import UnknownTrainingRows, write_overlap
from rec_spark.family import family_of
from rec_spark.stages.ingest import with_row_key
from rec_spark.terminal import say, show_table, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    FeatureReport,
    IngestManifest,
    Parent,
    PrepareManifest,
    SplitParameters,
    new_id,
)
from rec_spark.workspace.model_copies import RegisteredModel, find_model, is_backfill

SPLITS_FOLDER = "splits"


def prepare(context: Context, *, force: bool = False) -> PrepareManifest:
    config, ingested, last = context.config, context.result_of(IngestManifest), context.last(PrepareManifest)
    start = _starting_point(context, ingested)
    parent = Parent(version=start.version, folder=start.folder) if start else None
    # A model that these very rows have trained is no reason to prepare them again.
    same_start = last is not None and (
        last.parent == parent or (start is not None and start.lineage.prepared == last.id)
    )
    if unchanged := context.unchanged(PrepareManifest, ingested.id, force=force or not same_start):
        return unchanged
    ingested = with_row_key(context, ingested)
    if start:
        say(f"Continuing from version {start.version}.")
        family_of(context).check_parent(start.bundle(context), ingested)

    folder = f"features/{new_id()}"
    split = _without_rows_of(context, ingested, start) if start else SplitParameters()
    made = family_of(context).prepare(
        ingested, split, folder=context.path(folder), parent=start.bundle(context) if start else None
    )
    tables = {"table": context.relative(made.table), "catalogue": made.catalogue and context.relative(made.catalogue)}
    prepared = PrepareManifest(
        settings=PrepareManifest.settings_of(config),
        inputs=ingested.id,
        features=folder,
        parent=parent,
        production_catalogue=(last.production_catalogue or last.catalogue) if last and ingested.production else None,
        drift=_drift(last.report if last else (), made.report),
        **dict(made.model_copy(update=tables)),
    )
    say(", ".join(f"{count:,} {split_name} rows" for split_name, count in prepared.rows.items()) + ".")
    if prepared.report:
        show_table(*feature_table(prepared))
    if not prepared.rows["validation"]:
        warn("There are no validation rows, so training cannot stop early, and will export its last step.")
    return context.record(prepared)


def feature_table(prepared: PrepareManifest) -> tuple[list[str], list[list[object]]]:
    headings = ["feature", "kind", "cardinality", "null share", "unknown on validation"]
    rows: list[list[object]] = [[value for _, value in own] for own in prepared.report]
    if prepared.drift:
        headings += ["null drift", "unknown drift"]
        for row in rows:
            row += [prepared.drift.get(str(row[0]), {}).get(key) for key in ("null_share", "unknown_share")]
    return headings, rows


def _starting_point(context: Context, ingested: IngestManifest) -> RegisteredModel | None:
    name = context.config.train.init_from
    if name is None:
        return None
    start = find_model(context, name)
    if start is None:
        say(f"No version has the alias {name} yet, so training starts cold.")
    elif is_backfill(context, ingested, start):
        say(f"Version {start.version} has seen rows later than {context.config.data.as_of}, so training starts cold.")
        return None
    return start


def _without_rows_of(context: Context, ingested: IngestManifest, parent: RegisteredModel) -> SplitParameters:
    """Return a split that holds out no row on which the model to continue from has trained."""
    config, folder = context.config, f"{SPLITS_FOLDER}/{new_id()}"
    if not isinstance(config, LabelledConfig):
        return SplitParameters()
    try:
        counts = write_overlap(context, config, ingested, SplitParameters(), parent, folder=context.path(folder))
    except UnknownTrainingRows as error:
        warn(f"The metrics may flatter the model, since {error}")
        counts = {}
    if not counts:
        storage.remove(context.path(folder))
        return SplitParameters()
    say(f"Version {parent.version} trained on {sum(counts.values()):,} of the held-out rows, so they stay in training.")
    return SplitParameters(moved_to_training=(folder,))


def _drift(before: tuple[FeatureReport, ...], now: tuple[FeatureReport, ...]) -> dict[str, dict[str, float]]:
    earlier = {(own.name, own.kind.partition(",")[0]): own for own in before}
    drift: dict[str, dict[str, float]] = {}
    for own in now:
        for key in ("null_share", "unknown_share"):
            old, new = getattr(earlier.get((own.name, own.kind.partition(",")[0])), key, None), getattr(own, key)
            if old is not None and new is not None:
                drift.setdefault(own.name, {})[key] = new - old
    return drift
