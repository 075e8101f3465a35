"""Training the models that a family needs before it can prepare its rows, such as the retrievers of candidates."""

from rec_spark import storage
from rec_spark.family import family_of
from rec_spark.stages.runs import fit_all, trained_model
from rec_spark.terminal import say
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, SplitParameters, TrainManifest, new_id


def train_earlier_models(context: Context, ingested: IngestManifest, split: SplitParameters, *, force: bool) -> None:
    """Each has manifests of its own, so after a kill the finished ones stand, and the interrupted one resumes."""
    for part in family_of(context).earlier_models(ingested, split):
        say(f"Training {part.description}.", style="cyan")
        part_ingested = part.result_of(IngestManifest)
        prepared = part.last_manifest(PrepareManifest)
        if force or not prepared or not all(storage.exists(part.path(path)) for path in prepared.outputs()):
            folder = f"{layout.FEATURES}/{new_id()}"
            data = family_of(part).prepare(part_ingested, SplitParameters(), folder=part.path(folder), parent=None)
            settings = PrepareManifest.settings_fingerprint(part.config)
            fields = dict(part.with_relative_paths(data))
            prepared = part.write_manifest(
                PrepareManifest(settings=settings, inputs=part_ingested.id, features=folder, **fields)
            )
        if part.manifest_if_unchanged(TrainManifest, prepared.id, force=force):
            continue
        model = trained_model(part, prepared, fit_all(part, force=force), {})
        settings = TrainManifest.settings_fingerprint(part.config)
        part.write_manifest(TrainManifest(settings=settings, inputs=prepared.id, **dict(model)))
