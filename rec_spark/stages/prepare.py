"""`prepare`: turn the ingested rows into the encoded table, as the model's family defines it."""

from rec_spark import storage
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.overlap import UnknownTrainingRows, write_overlap
from rec_spark.family import family_of
from rec_spark.stages.earlier_models import train_earlier_models
from rec_spark.stages.erased_models import erased_copy
from rec_spark.terminal import say, show_table, warn
from rec_spark.workspace import layout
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

_DRIFT_SHARES = ("null_share", "unknown_share")


def prepare(context: Context, *, force: bool = False) -> PrepareManifest:
    ingested = context.result_of(IngestManifest)
    last = context.last_manifest(PrepareManifest)
    parent_model = _warm_start_model(context, ingested)
    parent = Parent(version=parent_model.version, folder=parent_model.folder) if parent_model else None
    is_same_parent = last is not None and last.parent == parent
    # A new parent that was trained on this very prepared data is no reason to prepare it again.
    is_parent_from_last = last is not None and parent_model is not None and parent_model.lineage.prepared == last.id
    must_run = force or not (is_same_parent or is_parent_from_last)
    if unchanged := context.manifest_if_unchanged(PrepareManifest, ingested.id, force=must_run):
        return unchanged

    family = family_of(context)
    parent_bundle = None
    split = family.initial_split(ingested)
    if parent_model:
        parent_bundle = parent_model.bundle(context)
        family.check_parent(parent_bundle, ingested)
        try:
            split = _split_for_warm_start(context, ingested, split, parent_model)
            say(f"Continuing from version {parent_model.version}.")
        except UnknownTrainingRows as error:
            say(f"Training starts cold, since {error}")
            parent = parent_bundle = None
            must_run = force or last is None or last.parent is not None
            if unchanged := context.manifest_if_unchanged(PrepareManifest, ingested.id, force=must_run):
                return unchanged

    train_earlier_models(context, ingested, split, force=force)
    folder = f"{layout.FEATURES}/{new_id()}"
    data = family.prepare(ingested, split, folder=context.path(folder), parent=parent_bundle)
    prepared = PrepareManifest(
        settings=PrepareManifest.settings_fingerprint(context.config),
        inputs=ingested.id,
        features=folder,
        parent=parent,
        drift=_drift(last.report if last else (), data.report),
        **dict(context.with_relative_paths(data)),
    )
    say(", ".join(f"{count:,} {split_name} rows" for split_name, count in prepared.rows.items()) + ".")
    if prepared.report:
        show_table(*feature_table(prepared))
    for name, turnover in prepared.turnover.items():
        if turnover.added or turnover.retired:
            say(f"{name}: {turnover.added:,} ids are added, and {turnover.retired:,} are retired.")
    if not prepared.rows["validation"]:
        warn("There are no validation rows, so training cannot stop early, and will export its last step.")
    return context.write_manifest(prepared)


def feature_table(prepared: PrepareManifest) -> tuple[list[str], list[list[object]]]:
    headings = ["feature", "kind", "cardinality", "null share", "unknown on validation"]
    if prepared.drift:
        headings += ["null drift", "unknown drift"]
    rows = []
    for feature in prepared.report:
        row: list[object] = [feature.name, feature.kind, feature.cardinality, feature.null_share, feature.unknown_share]
        if prepared.drift:
            row += [prepared.drift.get(feature.name, {}).get(share) for share in _DRIFT_SHARES]
        rows.append(row)
    return headings, rows


def _warm_start_model(context: Context, ingested: IngestManifest) -> RegisteredModel | None:
    """Return the model that `train.init_from` names, or None for a cold start."""
    name = context.config.train.init_from
    if name is None:
        return None
    model = find_model(context, name)
    if model is None:
        say(f"No version has the alias {name} yet, so training starts cold.")
        return None
    if is_backfill(context, ingested, model):
        say(f"Version {model.version} has seen rows later than {context.config.data.as_of}, so training starts cold.")
        return None
    return erased_copy(context, model.before_refit(context))


def _split_for_warm_start(
    context: Context, ingested: IngestManifest, split: SplitParameters, parent: RegisteredModel
) -> SplitParameters:
    """Return a split that holds out none of the rows that the parent model was trained on."""
    config = context.config
    if not isinstance(config, LabelledConfig):
        return split
    folder = f"{layout.SPLITS}/{new_id()}"
    counts = write_overlap(context, config, ingested, split, parent, folder=context.path(folder))
    if not counts:
        storage.remove(context.path(folder))
        return split
    say(f"Version {parent.version} trained on {sum(counts.values()):,} of the held-out rows, so they stay in training.")
    return split.model_copy(update={"moved_to_training": (folder,)})


def _drift(before: tuple[FeatureReport, ...], now: tuple[FeatureReport, ...]) -> dict[str, dict[str, float]]:
    """Return the change in the null and unknown shares of each feature that is in both reports."""
    earlier_features = {_name_and_kind(feature): feature for feature in before}
    drift: dict[str, dict[str, float]] = {}
    for feature in now:
        earlier = earlier_features.get(_name_and_kind(feature))
        if earlier is None:
            continue
        for share in _DRIFT_SHARES:
            old, new = getattr(earlier, share), getattr(feature, share)
            if old is not None and new is not None:
                drift.setdefault(feature.name, {})[share] = new - old
    return drift


def _name_and_kind(feature: FeatureReport) -> tuple[str, str]:
    # The details that follow a comma in the kind may differ between runs.
    return feature.name, feature.kind.partition(",")[0]
