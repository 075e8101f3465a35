"""Registered models without the forgotten ids. Every way to serve or to continue an earlier model passes here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rec_spark import storage
from rec_spark.datasets.forgotten import forgotten_in, traces_since
from rec_spark.errors import RecSparkError
from rec_spark.family import CanRevise, family_of
from rec_spark.features.traces import Traces
from rec_spark.lake.tables import Snapshot
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import new_id
from rec_spark.workspace.model_copies import USED, RegisteredModel, find_model

if TYPE_CHECKING:
    from rec_spark.serving.erasing import Eraser


def eraser_for(context: Context, fingerprint: str | None, unrecorded: Sequence[Traces] = ()) -> "Eraser":
    """Return an eraser of the ids that have been forgotten since the record had this fingerprint."""
    # It imports torch, which a pipeline that has forgotten nothing is spared.
    from rec_spark.serving.erasing import Eraser

    forgotten = forgotten_in(context)
    return Eraser([*traces_since(context, fingerprint), *unrecorded], forgotten.separators if forgotten else {})


def erased_copy(context: Context, model: RegisteredModel) -> RegisteredModel:
    """Return the model, or if it has forgotten ids, a copy in the workspace without them."""
    forgotten = forgotten_in(context)
    if forgotten is None:
        return model
    copy = f"{model.folder}-without-{forgotten.fingerprint}"
    if not storage.exists(context.path(copy, USED)):
        eraser = _checked_eraser(context, model)
        if not eraser.is_in(context.path(model.folder)):
            return model
        eraser.erased(model.bundle(context), context.path(copy))
        storage.open_file(context.path(copy, USED), "wb").close()
    return replace(model, folder=copy)


def erased_version(context: Context, version: str, replaced: Mapping[Snapshot, Snapshot] | None = None) -> str:
    """Return the version, or if it has forgotten ids, a new one without them. That pins the `replaced` tables."""
    forgotten, family = forgotten_in(context), family_of(context)
    if forgotten is None or not isinstance(family, CanRevise):
        return version
    from rec_spark.stages.versions import add_version, run_for

    model = find_model(context, version)
    assert model is not None
    eraser, chosen = _checked_eraser(context, model), model.before_refit(context)
    if not any(eraser.is_in(context.path(folder)) for folder in {model.folder, chosen.folder}):
        return version
    bundle = eraser.erased(model.bundle(context), context.path(layout.CARRIED, new_id()))
    before_refit = {}
    if chosen is not model:
        before_refit = context.relative_folders(
            eraser.erased(chosen.bundle(context), context.path(layout.CARRIED, new_id()))
        )
    pins = {role: (replaced or {}).get(table, table) for role, table in model.lineage.delta_versions.items()}
    changes = {"before_refit": before_refit, "delta_versions": pins, "forgotten": forgotten.fingerprint}
    context.require_lock()
    return add_version(
        context,
        bundle,
        family.interface_of(bundle),
        lineage=model.lineage.model_copy(update=changes),
        settings=model.settings,
        run_id=run_for(context, "forget", model),
        tags={"erased_from": version},
    )


def _checked_eraser(context: Context, model: RegisteredModel) -> "Eraser":
    """Ids that were recorded without their traces cannot be found, and have left only the versions with an alias."""
    forgotten = forgotten_in(context)
    may_have_them = forgotten and forgotten.untraced_files and model.lineage.forgotten is None
    if may_have_them and model.version not in context.tracking.aliases().values():
        raise RecSparkError(
            f"Version {model.version} may have forgotten ids that the record is too old to find. "
            "Run `rec-spark forget` once more with all the ids that you have forgotten, or choose a later version."
        )
    return eraser_for(context, model.lineage.forgotten)
