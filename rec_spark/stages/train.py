"""`train`: train the config's models, choose the best, and refit it if the config asks for that."""

import math
import time
from typing import Any

from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.data import seconds
from rec_spark.config.root import ONLY_MODEL, Config
from rec_spark.family import family_of
from rec_spark.stages.attempts import user_code
from rec_spark.stages.refit import refit
from rec_spark.stages.runs import Watcher, code_of, fit_all, trained_model
from rec_spark.terminal import show_table
from rec_spark.training.job import Outcome
from rec_spark.training.user_callbacks import callback_class
from rec_spark.workspace import layout
from rec_spark.workspace.contest import Contest
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import FinishedRun, PrepareManifest, TrainedModel, TrainManifest, fingerprint, new_id


def train(context: Context, *, force: bool = False) -> TrainManifest:
    config = context.config
    prepared = context.result_of(PrepareManifest)
    inputs = _inputs_fingerprint(context, prepared)
    last = context.last_manifest(TrainManifest)
    is_tracked = last is not None and context.tracking.has_run(last.best.mlflow_run)
    if unchanged := context.manifest_if_unchanged(TrainManifest, inputs, force=force or not is_tracked):
        return unchanged
    family = family_of(context)
    if options := family.stand_in_options:
        chosen = _train_portfolio(context, prepared, options, force=force)
    else:
        chosen = _train_networks(context, prepared, force=force)
        selection = f"{chosen.best.run}/selection-{new_id()}"
        if family.write_selection(prepared, context.bundle(chosen), context.path(selection)):
            chosen = chosen.model_copy(update={"selection": selection})
    manifest = TrainManifest(
        settings=TrainManifest.settings_fingerprint(config),
        inputs=inputs,
        refit=refit(context, prepared, chosen, force=force) if config.train.refit else None,
        **dict(chosen),
    )
    return context.write_manifest(manifest)


def _train_networks(
    context: Context, prepared: PrepareManifest, *, force: bool, watcher: Watcher | None = None
) -> TrainedModel:
    fits = fit_all(context, force=force, watcher=watcher)
    name, best = next(iter(fits.items()))
    code = code_of(context, best)
    bundle = Bundle(
        features=context.path(prepared.features), weights=context.path(best.weights), code=code and context.path(code)
    )
    metrics = best.outcome.metrics | family_of(context).revalidated(prepared, bundle)
    fits[name] = best.model_copy(update={"outcome": best.outcome.model_copy(update={"metrics": metrics})})
    return trained_model(context, prepared, fits, metrics)


def _train_portfolio(
    context: Context, prepared: PrepareManifest, options: dict[str, Any], *, force: bool
) -> TrainedModel:
    budget = context.config.train.budget
    deadline = time.monotonic() + (seconds(budget) if budget else math.inf)
    run, networks = f"{layout.RUNS}/{new_id()}", []
    outcome = Outcome(weights="weights", steps=0, schedule_length=0, best_step=0, metrics={}, peak_memory=())
    weights, selection = f"{run}/{outcome.weights}", f"{run}/selection"
    context.require_lock()
    Weights(model=options, step=0).write(context.path(weights, MANIFEST))

    def train_network() -> Bundle:
        networks.append(_train_networks(context, prepared, force=force, watcher=lambda _: time.monotonic() > deadline))
        return context.bundle(networks[0])

    without_network = Bundle(features=context.path(prepared.features), weights=context.path(weights))
    contest = Contest(without_network, train_network, lambda: time.monotonic() > deadline, context.path(selection))
    leaderboard, uses_network = family_of(context).blend(prepared, contest)
    show_table(*leaderboard.table())
    if uses_network:
        model = networks[0]
    else:
        tracked = context.tracking.start_run(context.config.shareable(exclude={"mlflow", "tune"}), name=options["type"])
        context.tracking.client.set_terminated(tracked)
        model = trained_model(
            context, prepared, {ONLY_MODEL: FinishedRun(run=run, mlflow_run=tracked, outcome=outcome)}, {}
        )
    figures = {f"members/{each.member}": each.figure for each in leaderboard.standings if each.figure is not None}
    context.tracking.log_values(model.best.mlflow_run, figures)
    return model.model_copy(update={"selection": selection, "leaderboard": leaderboard})


def check_callbacks(config: Config) -> None:
    """Refuse a callback that cannot be imported or does not take its arguments, before any rank is launched."""
    for variant in config.variants().values():
        for callback in variant.train.callbacks:
            callback_class(callback)


def _inputs_fingerprint(context: Context, prepared: PrepareManifest) -> str:
    code = [user_code(variant) for variant in context.config.variants().values()]
    # A key that is set to its fixed default has the same settings as one that is left to the data.
    return fingerprint(prepared.id, code, family_of(context).variants(prepared))
