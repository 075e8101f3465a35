"""`register`: add the exported model to the registry as a pyfunc, and give it the alias if it passes the gate."""

from rec_spark.family import CanRevise, family_of
from rec_spark.stages.evaluate import evaluate
from rec_spark.stages.gate import decide_promotion
from rec_spark.stages.promote import promote
from rec_spark.stages.versions import add_version, tag_value
from rec_spark.terminal import say
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluateManifest, RegisterManifest, TrainManifest, new_id

_TRAINED_TAG = "rec_spark_trained"


def register(context: Context, *, force: bool = False) -> RegisterManifest:
    trained = context.result_of(TrainManifest)
    tracking = context.tracking
    # A run that was killed after it registered its version must not register a second one.
    existing_version = None if force else _find_version(context, trained)
    if existing_version and (last := context.manifest_if_unchanged(RegisterManifest, trained.id, force=force)):
        return _with_current_alias(context, last)
    evaluated = _evaluation_of(context, trained)
    context.require_lock()
    version = existing_version or _log_model(context, trained, evaluated)
    promoted, reason = decide_promotion(context, trained, evaluated, version)
    tracking.client.set_model_version_tag(tracking.model_name, version, "verdict", tag_value(reason))
    if promoted:
        promote(context, version)
        if context.config.mlflow.gate:
            say(f"Version {version} is promoted: {reason}.")
    else:
        say(f"Version {version} is registered but not promoted: {reason}.")
    return context.write_manifest(
        RegisterManifest(
            settings=RegisterManifest.settings_fingerprint(context.config),
            inputs=trained.id,
            name=tracking.model_name,
            version=int(version),
            mlflow_run=trained.best.mlflow_run,
            promoted=promoted,
            reason=reason,
        )
    )


def _evaluation_of(context: Context, trained: TrainManifest) -> EvaluateManifest:
    last = context.last_manifest(EvaluateManifest)
    if last and last.inputs == trained.id and last.settings == EvaluateManifest.settings_fingerprint(context.config):
        return last
    return evaluate(context)


def _with_current_alias(context: Context, registered: RegisterManifest) -> RegisterManifest:
    """Update the last result from the registry, since `promote` may have moved the alias."""
    alias = context.tracking.alias
    holder = context.tracking.version_with(alias)
    has_alias = holder == str(registered.version)
    if has_alias == registered.promoted:
        return registered
    change = f"moved to version {holder}" if holder else "removed"
    reason = f"the alias {alias} has since been {change}"
    verdict = "promoted" if has_alias else "not promoted"
    say(f"Version {registered.version} is {verdict}: {reason}.")
    return registered.model_copy(update={"promoted": has_alias, "reason": reason})


def _find_version(context: Context, trained: TrainManifest) -> str | None:
    """Return the version that was registered from this training result, if there is a complete one."""
    client = context.tracking.client
    name = context.tracking.model_name
    for candidate in context.tracking.versions():
        if candidate.run_id != trained.best.mlflow_run:
            continue
        version = client.get_model_version(name, candidate.version)
        # Unity Catalog creates a version before its files are uploaded, so a killed run leaves one that never loads.
        if version.status == "READY" and version.tags.get(_TRAINED_TAG) == _origin(context, trained):
            return str(version.version)
    return None


def _origin(context: Context, trained: TrainManifest) -> str:
    return "-".join([trained.id, *context.config.carried_parts])


def _log_model(context: Context, trained: TrainManifest, evaluated: EvaluateManifest) -> str:
    family, model = family_of(context), trained.to_register
    bundle = context.bundle(model)
    if (context.config.carried_parts or bundle.selection) and isinstance(family, CanRevise):
        bundle = family.with_carried(bundle, context.path(layout.CARRIED, new_id()))
        interface = family.interface_of(bundle)
    else:
        interface = family.interface(model)
    settings = context.config.shareable(exclude_unset=True)
    tags = {_TRAINED_TAG: _origin(context, trained)}
    lineage = model.lineage.model_copy(update={"could_be_luck": evaluated.could_be_luck})
    return add_version(
        context, bundle, interface, lineage=lineage, settings=settings, run_id=trained.best.mlflow_run, tags=tags
    )
