"""`train`: train the config's models, choose the best, and refit it if the config asks for that."""

from rec_spark.config.root import Config
from rec_spark.family import family_of
from rec_spark.stages.attempts import user_code
from rec_spark.stages.refit import refit
from rec_spark.stages.runs import fit_all, trained_model
from rec_spark.training.user_callbacks import callback_class
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest, TrainManifest, fingerprint, new_id


def train(context: Context, *, force: bool = False) -> TrainManifest:
    config = context.config
    prepared = context.result_of(PrepareManifest)
    inputs = _inputs_fingerprint(context, prepared)
    last = context.last_manifest(TrainManifest)
    is_tracked = last is not None and context.tracking.has_run(last.best.mlflow_run)
    if unchanged := context.manifest_if_unchanged(TrainManifest, inputs, force=force or not is_tracked):
        return unchanged
    fits = fit_all(context, force=force)
    validation_metrics = next(iter(fits.values())).outcome.metrics
    chosen = trained_model(context, prepared, fits, validation_metrics)
    selection = f"{chosen.best.run}/selection-{new_id()}"
    if family_of(context).write_selection(prepared, context.bundle(chosen), context.path(selection)):
        chosen = chosen.model_copy(update={"selection": selection})
    manifest = TrainManifest(
        settings=TrainManifest.settings_fingerprint(config),
        inputs=inputs,
        refit=refit(context, prepared, chosen, force=force) if config.train.refit else None,
        **dict(chosen),
    )
    return context.write_manifest(manifest)


def check_callbacks(config: Config) -> None:
    """Refuse a callback that cannot be imported or does not take its arguments, before any rank is launched."""
    for variant in config.variants().values():
        for callback in variant.train.callbacks:
            callback_class(callback)


def _inputs_fingerprint(context: Context, prepared: PrepareManifest) -> str:
    code = [user_code(variant) for variant in context.config.variants().values()]
    # A key that is set to its fixed default has the same settings as one that is left to the data.
    return fingerprint(prepared.id, code, family_of(context).variants(prepared))
