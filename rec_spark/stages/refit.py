"""`train.refit`: training the chosen model again on all the rows, so that the registered one has seen the newest."""

from typing import Any

from rec_spark import storage
from rec_spark.family import family_of
from rec_spark.stages.earlier_models import train_earlier_models
from rec_spark.stages.runs import fit_one, trained_model
from rec_spark.terminal import say
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, RefitManifest, TrainedModel, new_id

# Unless the held-out rows are the newest, a refit gains only their number. That is worth seconds, and not a second
# training of a network that has gone through more rows than this.
_MOST_ROWS_OF_CHEAP_REFIT = 2_000_000


def refit(context: Context, prepared: PrepareManifest, chosen: TrainedModel, *, force: bool) -> TrainedModel | None:
    """Repeat the chosen runs from the same start, up to the same point of their learning rate schedules."""
    if not prepared.rows["validation"] and not prepared.rows["test"]:
        say("No rows are held out, so there is nothing to refit on.")
        return None
    variants = family_of(context).variants(prepared)
    if context.config.refits_only_if_cheap:
        rows_seen = sum(fit.outcome.best_step * variants[name].train.batch_size for name, fit in chosen.fits.items())
        if rows_seen > _MOST_ROWS_OF_CHEAP_REFIT:
            say("The held-out rows are no newer than the others, so there is no refit. For one, set train.refit.")
            return None
    say("Refitting on all the rows.")
    all_rows = _prepare_all_rows(context, prepared, force=force)
    fits = dict(chosen.fits)
    for name, fit in ((name, fit) for name, fit in chosen.fits.items() if fit.outcome.steps):
        variant, share = variants[name], fit.outcome.best_step / fit.outcome.schedule_length
        fits[name] = fit_one(context, all_rows, variant, force=force, parent_run=fit.mlflow_run, stop_at_share=share)
    model = trained_model(context, all_rows, fits, chosen.best.outcome.metrics)
    lineage = model.lineage.model_copy(update={"prepared": prepared.id, "before_refit": chosen.folders()})
    selection = f"{model.best.run}/selection-{new_id()}"
    is_new = family_of(context).write_refit_selection(prepared, context.bundle(chosen), context.path(selection))
    return model.model_copy(update={"lineage": lineage, "selection": selection if is_new else chosen.selection})


def _prepare_all_rows(context: Context, prepared: PrepareManifest, *, force: bool) -> RefitManifest:
    last = context.last_manifest(RefitManifest)
    if (
        last
        and last.inputs == prepared.id
        and not force
        and all(storage.exists(context.path(path)) for path in last.outputs())
    ):
        return last
    parent = context.parent_bundle(prepared.parent) if prepared.parent else None
    ingested = context.result_of(IngestManifest)
    split = prepared.split.model_copy(update={"trains_on_all": True})
    train_earlier_models(context, ingested, split, force=False)
    folder = f"{layout.FEATURES}/{new_id()}"
    family = family_of(context.with_table_prefix("refit_"))
    data = family.prepare_refit(ingested, prepared, folder=context.path(folder), parent=parent)
    fields: dict[str, Any] = dict(context.with_relative_paths(data)) | {"split": split}
    return context.write_manifest(
        RefitManifest(settings=prepared.settings, inputs=prepared.id, features=folder, parent=prepared.parent, **fields)
    )
