"""`tune`: an Optuna study whose trials are training runs that share one prepared table."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.config.load import parse_config
from rec_spark.config.root import without_credentials
from rec_spark.config.tune import Range
from rec_spark.errors import RecSparkError
from rec_spark.family import family_of
from rec_spark.records import Document, Record
from rec_spark.stages.runs import fit_all
from rec_spark.terminal import say, show_table, warn
from rec_spark.training.events import Measurement
from rec_spark.workspace.context import Context
from rec_spark.workspace.layout import BEST, STUDIES
from rec_spark.workspace.manifests import PrepareManifest, TrainManifest, fingerprint


class Trial(Record):
    draws: dict[str, int | float]
    """For each key of `tune.space`, the number drawn from its range, or the index drawn from its list of choices."""
    state: Literal["RUNNING", "COMPLETE", "PRUNED", "FAIL"] = "RUNNING"
    value: float | None = None
    curve: dict[int, float] = {}
    """The monitored metric at each validation step, which the pruner compares between trials."""


class Study(Document):
    """The trials so far. They are kept in a file, since a volume or an object store cannot hold Optuna's database."""

    mlflow_run: str
    trials: tuple[Trial, ...] = ()


def tune(context: Context, *, force: bool = False) -> Config:
    """Run the trials that are left, and return the best one's config."""
    config = context.config
    prepared = context.result_of(PrepareManifest)
    if not prepared.rows["validation"]:
        raise RecSparkError("Trials are compared on the validation split, which has no rows.")
    name = fingerprint(prepared.id, TrainManifest.settings_fingerprint(config), config.tune.space)
    path = context.path(STUDIES, f"{name}.json")
    # Which metric is monitored by default may depend on the data.
    monitor = next(iter(family_of(context).variants(prepared).values())).train.monitor
    config = config.model_copy(update={"train": config.train.with_defaults({"monitor": monitor})})
    context = context.with_config(config)
    study = None if force else Study.read_if_present(path)
    if study is None or not context.tracking.has_run(study.mlflow_run):
        mlflow_run = context.tracking.start_run({"tune": config.shareable()["tune"]}, name="tune")
        study = Study(mlflow_run=mlflow_run, trials=study.trials if study else ())

    with context.tracking.running(study.mlflow_run):
        trials = _run_remaining_trials(context, study, path, force=force)
        _show_trials(config, trials)
        complete = [trial for trial in trials if trial.state == "COMPLETE"]
        if not complete:
            raise RecSparkError("Every trial failed. Fix the cause above, then run again with --force.")
        best = max(complete, key=lambda trial: config.monitor.merit(trial.value or 0))
        context.tracking.log_values(study.mlflow_run, {f"best/{config.monitor.name}": best.value or 0})

    best_config = _config_for(config, best.draws)
    best_settings = best_config.model_dump(mode="json", exclude_unset=True, exclude={"tune"})
    as_yaml: Callable[[object], Any] = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True)
    with storage.atomic_write(context.path(BEST)) as file:
        file.write(as_yaml(without_credentials(best_settings, to_run_again=True)).encode())
    context.tracking.client.log_text(study.mlflow_run, as_yaml(without_credentials(best_settings)), BEST)
    say(f"The best settings are in {context.path(BEST)}.")
    return best_config


def check_space(config: Config) -> None:
    """Refuse a key or a value that no trial could use, before the data is prepared."""
    if not config.tune.space:
        raise RecSparkError(
            "tune.space is empty. Add a key to search, for example `train.learning_rate: [0.0003, 0.001, 0.003]`."
        )
    for key, domain in config.tune.space.items():
        draws = (domain.low, domain.high) if isinstance(domain, Range) else range(len(domain))
        for draw in draws:
            if PrepareManifest.settings_fingerprint(
                _config_for(config, {key: draw})
            ) != PrepareManifest.settings_fingerprint(config):
                raise RecSparkError(f"tune.space has {key}, which changes the prepared data that the trials share.")


def _run_remaining_trials(context: Context, study: Study, path: str, *, force: bool) -> list[Trial]:
    """Finish the study, saving it to `path` before and after each trial, and return all of its trials."""

    def save(trials: list[Trial]) -> None:
        context.require_lock()
        study.model_copy(update={"trials": tuple(trials)}).write(path)

    config = context.config
    grid = _grid(config)
    trial_count = len(grid) or config.tune.trials
    finished = [trial for trial in study.trials if trial.state != "RUNNING"]
    interrupted = [trial for trial in study.trials if trial.state == "RUNNING"]
    while len(finished) < trial_count:
        optuna_study = _optuna_study(config, finished)
        if interrupted:
            # With the same draws, a trial that was killed resumes from its last checkpoint.
            optuna_study.enqueue_trial(interrupted.pop().draws)
        elif grid:
            optuna_study.enqueue_trial(grid[len(finished)])
        optuna_trial = optuna_study.ask(_distributions(config))
        save([*finished, Trial(draws=optuna_trial.params)])
        say(f"Trial {len(finished) + 1} of {trial_count}: {_settings_for(config, optuna_trial.params)}", style="bold")
        finished.append(_run_trial(context, optuna_trial, study.mlflow_run, force=force))
        save(finished)
    return finished


def _run_trial(context: Context, trial: optuna.Trial, parent_run: str, *, force: bool) -> Trial:
    config = context.config
    # With several models in a trial, the pruner would mistake their curves for one.
    can_prune = config.tune.prune and len(config.variants()) == 1
    curve: dict[int, float] = {}
    is_pruned = False

    def should_stop(measurement: Measurement) -> bool:
        nonlocal is_pruned
        value = measurement.values.get(f"validation/{config.monitor.name}")
        if can_prune and value is not None and measurement.step not in curve:
            curve[measurement.step] = value
            trial.report(value, measurement.step)
            if trial.should_prune():
                is_pruned = True
        return is_pruned

    try:
        trial_context = context.with_config(_config_for(config, trial.params))
        fits = fit_all(trial_context, force=force, parent_run=parent_run, watcher=should_stop)
    except RecSparkError as error:
        warn(f"The trial failed: {error}")
        return Trial(draws=trial.params, state="FAIL")
    best_fit = next(iter(fits.values()))
    state: Literal["PRUNED", "COMPLETE"] = "PRUNED" if is_pruned else "COMPLETE"
    context.tracking.client.set_tag(best_fit.mlflow_run, "trial_state", state.lower())
    return Trial(draws=trial.params, state=state, value=best_fit.outcome.metrics[config.monitor.name], curve=curve)


def _show_trials(config: Config, trials: list[Trial]) -> None:
    rows = []
    for number, trial in enumerate(trials, 1):
        settings = _settings_for(config, trial.draws)
        rows.append((number, trial.state.lower(), trial.value, *map(str, settings.values())))
    show_table(("trial", "state", config.monitor.name, *config.tune.space), rows)


def _optuna_study(config: Config, finished: list[Trial]) -> optuna.Study:
    """Rebuild an in-memory Optuna study from the finished trials."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize" if config.monitor.higher_is_better else "minimize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=config.train.seed + len(finished)),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    distributions = _distributions(config)
    for trial in finished:
        study.add_trial(
            optuna.trial.create_trial(
                state=optuna.trial.TrialState[trial.state],
                value=trial.value,
                params=trial.draws,
                distributions=distributions,
                intermediate_values=trial.curve,
            )
        )
    return study


def _grid(config: Config) -> list[dict[str, int | float]]:
    """Return every combination of choices, or an empty list if there are more combinations than `tune.trials`."""
    choice_indices = {}
    for key, domain in config.tune.space.items():
        if isinstance(domain, Range):
            return []
        choice_indices[key] = range(len(domain))
    if math.prod(map(len, choice_indices.values())) > config.tune.trials:
        return []
    return [dict(zip(choice_indices, draws, strict=True)) for draws in itertools.product(*choice_indices.values())]


def _distributions(config: Config) -> dict[str, BaseDistribution]:
    return {key: _distribution(domain) for key, domain in config.tune.space.items()}


def _distribution(domain: Range | tuple[Any, ...]) -> BaseDistribution:
    if not isinstance(domain, Range):
        return CategoricalDistribution(range(len(domain)))
    if isinstance(domain.low, int) and isinstance(domain.high, int):
        return IntDistribution(domain.low, domain.high, log=domain.log)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


def _settings_for(config: Config, draws: dict[str, Any]) -> dict[str, Any]:
    """Convert draws to config values, replacing the index of a choice with the choice itself."""
    settings = {}
    for key, draw in draws.items():
        domain = config.tune.space[key]
        settings[key] = draw if isinstance(domain, Range) else domain[draw]
    return settings


def _config_for(config: Config, draws: dict[str, Any]) -> Config:
    return parse_config(config.model_dump(mode="json", exclude_unset=True), _settings_for(config, draws))
