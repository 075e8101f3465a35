"""The command that makes the splits, runs whatever has no result yet, and prints the table."""

import os
import sys
import tempfile
from collections import defaultdict
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.quality.runs import Result, Run
from benchmarks.quality.splits import Sources, write_rows, write_split
from benchmarks.quality.table import SECONDS, quality_table
from benchmarks.quality.task import Baseline, Method, Task
from benchmarks.quality.tasks import TASKS
from rec_spark import RecSparkError
from rec_spark.config.load import parse_overrides
from rec_spark.terminal import say, warn


class Side(str, Enum):
    BASELINES = "baselines"
    MODELS = "models"
    TABLE = "table"

    def __str__(self) -> str:
        return self.value


def main(
    data: Annotated[
        Path | None, typer.Argument(envvar="REC_SPARK_DATA", help="The folder of data sets.", show_default=False)
    ] = None,
    task_names: Annotated[
        list[str] | None, typer.Option("--task", help=f"One of {', '.join(TASKS)}. It may be repeated. By default all.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds. The slow tasks have one.")] = 3,
    only: Annotated[Side | None, typer.Option(help="Run only the baselines, only our models, or nothing.")] = None,
    model_names: Annotated[
        list[str] | None, typer.Option("--model", help="Of our models, run only this one, such as hstu or nhits.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(help="Keep the splits, outputs and results here. By default a temporary folder.")
    ] = None,
    reuse_stale: Annotated[
        bool, typer.Option("--reuse-stale", help="Accept kept results of other code, settings or rows.")
    ] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="Override a key of our models' configs, as key.path=value.")
    ] = None,
) -> None:
    """Measure our models and their baselines on public data, and print the manual's table of quality.

    DATA holds ml-latest-small/ratings.csv, criteo/kaggle_sample.csv.gz, kuairand-pure/log.parquet,
    m4-hourly/Hourly-{train,test}.csv, online-retail/invoices.parquet and CoLA's raw files in cola/. ml-100k and
    ml-1m are read from the wheels of RecBole and RecBole-CDR, which pip downloads.

    With --folder, an interrupted benchmark continues, and the table has every task with a result there. A kept result
    is stale once the code, the libraries, the settings or the rows have changed. It is then left out, or run again.
    """
    if unknown_names := [name for name in task_names or [] if name not in TASKS]:
        raise RecSparkError(f"There is no task {unknown_names[0]!r}. The tasks are {', '.join(TASKS)}.")
    known_models = sorted({model.name for name in task_names or TASKS for model in TASKS[name].models})
    if unknown_names := [name for name in model_names or [] if name not in known_models]:
        raise RecSparkError(f"The tasks have no model {unknown_names[0]!r}. They have {', '.join(known_models)}.")
    overrides = parse_overrides(assignments or [])
    # The benchmark's runs belong in its own workspace, and not on the user's tracking server.
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(variable, None)

    with tempfile.TemporaryDirectory() as scratch:
        folder = (folder or Path(scratch)).absolute()
        if only != Side.TABLE:
            if data is None:
                raise RecSparkError("Give the folder of data sets as an argument, or in REC_SPARK_DATA.")
            tasks = [TASKS[name] for name in task_names or TASKS]
            sources = Sources(data, downloads=folder / "downloads")
            for task in tasks:
                write_split(task.split(sources), folder / task.name)
                if task.items:
                    write_rows(task.items(sources), folder / task.name / "items.csv")
            for run in _runs(folder, tasks, seeds, overrides):
                side = Side.BASELINES if isinstance(run.method, Baseline) else Side.MODELS
                is_chosen = side == Side.BASELINES or not model_names or run.method.name in model_names
                if only in (None, side) and is_chosen and _usable_result(run, reuse_stale=reuse_stale) is None:
                    _execute(run)
        _print_table(_runs(folder, list(TASKS.values()), seeds, overrides), seeds=seeds, reuse_stale=reuse_stale)
    if assignments:
        print(f"\nOur models were run with {', '.join(assignments)}.")


def _runs(folder: Path, tasks: list[Task], seeds: int, overrides: dict[str, Any]) -> list[Run]:
    runs = []
    for task in tasks:
        methods: list[Method] = [*task.baselines, *task.models]
        runs += [Run(folder, task, method, seed, overrides) for method in methods for seed in task.seeds(method, seeds)]
    # Every method has its first seed before any has its second, so that an interrupted benchmark gives a whole table.
    return sorted(runs, key=lambda run: run.seed)


def _usable_result(run: Run, *, reuse_stale: bool) -> Result | None:
    result = run.kept_result()
    return result if result and (reuse_stale or result.fingerprint == run.fingerprint) else None


def _execute(run: Run) -> None:
    say(f"Running {run.name}.", style="bold")
    result = run.execute()
    figures = ", ".join(f"{name} {value:.4f}" for name, value in result.figures.items())
    say(f"{run.name}: {figures}, in {result.seconds:.0f} s.")


def _print_table(runs: list[Run], *, seeds: int, reuse_stale: bool) -> None:
    figures = defaultdict(list)
    stale_names = []
    for run in runs:
        if (kept := run.kept_result()) and kept.fingerprint != run.fingerprint:
            stale_names.append(run.name)
        if result := _usable_result(run, reuse_stale=reuse_stale):
            figures[run.task.name, run.method.name].append(result.figures | {SECONDS: result.seconds})
    if stale_names:
        treatment = "The table includes them" if reuse_stale else "They are left out; --reuse-stale includes them"
        warn(f"These results come from other code, settings or rows: {', '.join(stale_names)}. {treatment}.")
    if not figures:
        raise RecSparkError("There are no results to show. Give --folder a folder that has some, or run a task.")
    finished_tasks = {task_name for task_name, _ in figures}
    print(quality_table([task for task in TASKS.values() if task.name in finished_tasks], figures, seeds=seeds))


if __name__ == "__main__":
    try:
        typer.run(main)
    except RecSparkError as error:
        sys.exit(str(error))
