"""`tune`: an Optuna study whose trials are training runs on the one prepared table."""

import itertools
import math
from typing import Any, Literal

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.config.load import parse_config
from rec_spark.config.tune import Range
from rec_spark.errors import RecSparkError
from rec_spark.records import Document, Record
from rec_spark.stages.train import fit_all
from rec_spark.terminal import say, show_table, warn
from rec_spark.training.events import Measurement
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest, TrainManifest, fingerprint

BEST = "best.yaml"


class Trial(Record):
    draws: dict[str, int | float]
    """For each key, its number, or the place of its choice."""
    state: Literal["RUNNING", "COMPLETE", "PRUNED", "FAIL"] = "RUNNING"
    value: float | None = None
    curve: dict[int, float] = {}


class Study(Document):
    """In a file and not in Optuna's database, which a volume or an object store could not hold."""

    mlflow_run: str
    trials: tuple[Trial, ...] = ()


def tune(context: Context, *, force: bool = False) -> Config:
    """Run the trials that are left, and return the best one's config."""
    config, prepared = context.config, context.result_of(PrepareManifest)
    if not prepared.rows["validation"]:
        raise RecSparkError("Trials are compared on the validation split, which has no rows.")
    path = context.path(
        "studies", f"{fingerprint(prepared.id, TrainManifest.settings_of(config), config.tune.space)}.json"
    )
    study = None if force else Study.read_if_present(path)
    if study is None or not context.tracking.has_run(study.mlflow_run):
        mlflow_run = context.tracking.start_run({"tune": config.shareable()["tune"]}, name="tune")
        study = Study(mlflow_run=mlflow_run, trials=study.trials if study else ())

    grid = _grid(config)
    trials = len(grid) or config.tune.trials

    with context.tracking.running(study.mlflow_run):
        while len(done := [trial for trial in study.trials if trial.state != "RUNNING"]) < trials:
            search = _search(config, done)
            # A trial that was killed is taken up again, from its last checkpoint.
            for draws in [own.draws for own in study.trials[len(done) :]] or grid[len(done) :][:1]:
                search.enqueue_trial(draws)
            asked = search.ask(_distributions(config))
            context.require_lock()
            study.model_copy(update={"trials": (*done, Trial(draws=asked.params))}).write(path)
            say(f"Trial {len(done) + 1} of {trials}: {_settings(config, asked.params)}", style="bold")
            study = study.model_copy(update={"trials": (*done, _try(context, asked, study.mlflow_run, force=force))})
            context.require_lock()
            study.write(path)

        rows = [
            (n, own.state.lower(), own.value, *map(str, _settings(config, own.draws).values()))
            for n, own in enumerate(done, 1)
        ]
        show_table(("trial", "state", config.monitor.name, *config.tune.space), rows)
        complete = [trial for trial in done if trial.state == "COMPLETE"]
        if not complete:
            raise RecSparkError("Every trial failed. Mend the cause above, then run again with --force.")
        best = max(complete, key=lambda trial: config.monitor.merit(trial.value or 0))
        context.tracking.log_values(study.mlflow_run, {f"best/{config.monitor.name}": best.value or 0})

    chosen = _with_settings(config, best.draws)
    text = yaml.safe_dump(chosen.shareable(exclude_unset=True, exclude={"tune"}), sort_keys=False, allow_unicode=True)
    with storage.replacing(context.path(BEST)) as file:
        file.write(text.encode())
    context.tracking.client.log_text(study.mlflow_run, text, BEST)
    say(f"The best settings are in {context.path(BEST)}.")
    return chosen


def check_space(config: Config) -> None:
    """Refuse a key or a value that no trial could use, before the data is prepared."""
    if not config.tune.space:
        raise RecSparkError("tune.space is empty. Give it such as `train.learning_rate: [0.0003, 0.001, 0.003]`.")
    for key, given in config.tune.space.items():
        for draw in (given.low, given.high) if isinstance(given, Range) else range(len(given)):
            if PrepareManifest.settings_of(_with_settings(config, {key: draw})) != PrepareManifest.settings_of(config):
                raise RecSparkError(f"tune.space has {key}, which changes the prepared data that the trials share.")


def _try(context: Context, trial: optuna.Trial, parent_run: str, *, force: bool) -> Trial:
    config, curve, stopped = context.config, {}, []
    # Several models' curves would be mistaken for one.
    prunes = config.tune.prune and len(config.variants()) == 1

    def watch(measurement: Measurement) -> bool:
        value = measurement.values.get(f"validation/{config.monitor.name}")
        if prunes and value is not None and measurement.step not in curve:
            curve[measurement.step] = value
            trial.report(value, measurement.step)
            stopped.append(trial.should_prune())
        return any(stopped)

    try:
        own = context.with_config(_with_settings(config, trial.params))
        fit = next(iter(fit_all(own, force=force, parent_run=parent_run, watcher=watch).values()))
    except RecSparkError as error:
        warn(f"The trial failed: {error}")
        return Trial(draws=trial.params, state="FAIL")
    state: Literal["PRUNED", "COMPLETE"] = "PRUNED" if any(stopped) else "COMPLETE"
    context.tracking.client.set_tag(fit.mlflow_run, "trial_state", state.lower())
    return Trial(draws=trial.params, state=state, value=fit.outcome.metrics[config.monitor.name], curve=curve)


def _search(config: Config, done: list[Trial]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    search = optuna.create_study(
        direction="maximize" if config.monitor.higher_is_better else "minimize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=config.train.seed + len(done)),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    distributions = _distributions(config)
    for trial in done:
        search.add_trial(
            optuna.trial.create_trial(
                state=optuna.trial.TrialState[trial.state],
                value=trial.value,
                params=trial.draws,
                distributions=distributions,
                intermediate_values=trial.curve,
            )
        )
    return search


def _grid(config: Config) -> list[dict[str, int | float]]:
    """Every combination, where the space has no more than the study has trials."""
    space = config.tune.space
    places = [range(config.tune.trials + 1 if isinstance(own, Range) else len(own)) for own in space.values()]
    if math.prod(map(len, places)) > config.tune.trials:
        return []
    return [dict(zip(space, draws, strict=True)) for draws in itertools.product(*places)]


def _distributions(config: Config) -> dict[str, BaseDistribution]:
    def of(given: Range | tuple[Any, ...]) -> BaseDistribution:
        if not isinstance(given, Range):
            return CategoricalDistribution(range(len(given)))
        if isinstance(given.low, int) and isinstance(given.high, int):
            return IntDistribution(given.low, given.high, log=given.log)
        return FloatDistribution(given.low, given.high, log=given.log)

    return {key: of(given) for key, given in config.tune.space.items()}


def _settings(config: Config, draws: dict[str, Any]) -> dict[str, Any]:
    space = config.tune.space
    return {key: draw if isinstance(given := space[key], Range) else given[draw] for key, draw in draws.items()}


def _with_settings(config: Config, draws: dict[str, Any]) -> Config:
    return parse_config(config.model_dump(mode="json", exclude_unset=True), _settings(config, draws))
