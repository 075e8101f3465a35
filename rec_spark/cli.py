"""The `rec-spark` command. Heavy libraries are imported only once the config has been checked."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rec_spark.config.load import load_config, parse_overrides
from rec_spark.errors import RecSparkError
from rec_spark.serving.runtime import Runtime
from rec_spark.terminal import say

if TYPE_CHECKING:
    from rec_spark.pipeline import Pipeline

app = typer.Typer(
    help="Train and ship deep recommenders on a lakehouse.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Conf = Annotated[str, typer.Argument(metavar="CONF", help="The pipeline's YAML file.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a key; repeatable.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the libraries' logs, and errors in full.")]
Force = Annotated[bool, typer.Option("--force", help="Start afresh, even if nothing has changed.")]
AsOf = Annotated[str | None, typer.Option(metavar="DATE", help="Use no row later than this day, such as 2025-01-31.")]
Output = Annotated[str, typer.Option(metavar="DEST", help="A Delta path or table, or a file that ends in .csv.")]
Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="An alias, a version or an MLflow URI. By default the champion.")
]
Partition = Annotated[str | None, typer.Option(metavar="COLUMN=VALUE", help="Replace only this partition of DEST.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]

_INTERRUPTED = 128 + signal.SIGINT
_STAGES = {
    "run": "Ingest, prepare, train, evaluate and register, skipping what has not changed.",
    "ingest": "Read the sources into Delta tables.",
    "prepare": "Split the rows, fit the features, and write the encoded table.",
    "train": "Train, or resume an interrupted run, and export the best checkpoint.",
    "evaluate": "Measure the exported model on the test split, and log the report.",
    "register": "Register the exported model in MLflow, and move the alias if it passes the gate.",
    "tune": "Search tune.space, then evaluate and register the best trial.",
}


def _pipeline(conf: str, overrides: list[str] | None, verbose: bool, as_of: str | None = None) -> "Pipeline":
    # A scheduler passes an empty value for a parameter that is not set.
    config = load_config(conf, parse_overrides(overrides or []) | ({"data.as_of": as_of} if as_of else {}))
    from rec_spark.pipeline import Pipeline

    return Pipeline(config, verbose=verbose, config_file=conf)


def _stage_command(stage: str) -> Callable[..., None]:
    def command(
        conf: Conf, as_of: AsOf = None, overrides: Set = None, force: Force = False, verbose: Verbose = False
    ) -> None:
        getattr(_pipeline(conf, overrides, verbose, as_of), stage)(force=force)

    return command


for _name, _help in _STAGES.items():
    app.command(_name, help=_help)(_stage_command(_name))


@app.command()
def score(
    conf: Conf,
    rows: Annotated[str, typer.Option("--input", metavar="SRC", help="A file, folder, glob, Delta path or table.")],
    output: Output,
    model: Model = None,
    checkpoint: Annotated[str | None, typer.Option(help="In place of a model: best, last, or a kept step.")] = None,
    column: Annotated[str, typer.Option(help="The name of the new column.")] = "score",
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also rank the rows within each value.")] = None,
    top: Annotated[int | None, typer.Option(metavar="K", help="Keep only each group's best rows.")] = None,
    partition: Partition = None,
    device: Device = Runtime.device,
    batch_size: Annotated[int, typer.Option(help="Rows in one forward pass.")] = Runtime.batch_size,
    cache_share: Annotated[float, typer.Option(help="The share of each table kept on a GPU.")] = Runtime.cache_share,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Add the model's score to every row of a source, on Spark."""
    _pipeline(conf, overrides, verbose).score(
        rows,
        output,
        model=model,
        checkpoint=checkpoint,
        column=column,
        group=group,
        top=top,
        partition=partition,
        device=device,
        batch_size=batch_size,
        cache_share=cache_share,
    )


@app.command()
def recommend(
    conf: Conf,
    output: Output,
    top: Annotated[int, typer.Option(metavar="K", help="Items for each user.")] = 10,
    queries: Annotated[str | None, typer.Option(metavar="SRC", help="The users. By default all.")] = None,
    candidates: Annotated[str | None, typer.Option(metavar="SRC", help="The items. By default all.")] = None,
    keep_seen: Annotated[bool, typer.Option("--keep-seen", help="Allow items that a user has had.")] = False,
    index: Annotated[str, typer.Option(help="exact, or faiss for a large catalogue.")] = "exact",
    model: Model = None,
    partition: Partition = None,
    device: Device = Runtime.device,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Write each user's best items, from a two-tower model."""
    _pipeline(conf, overrides, verbose).recommend(
        output,
        top=top,
        queries=queries,
        candidates=candidates,
        keep_seen=keep_seen,
        index=index,
        model=model,
        partition=partition,
        device=device,
    )


@app.command()
def vectors(
    conf: Conf,
    side: Annotated[str, typer.Option(help="query or candidate.")],
    output: Output,
    rows: Annotated[str | None, typer.Option("--input", metavar="SRC", help="By default all users or items.")] = None,
    model: Model = None,
    device: Device = Runtime.device,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Write a two-tower model's user or item vectors, for a vector search service."""
    _pipeline(conf, overrides, verbose).vectors(side, output, rows=rows, model=model, device=device)


@app.command()
def forecast(
    conf: Conf,
    output: Output,
    history: Annotated[str | None, typer.Option("--input", metavar="SRC", help="By default the ingested rows.")] = None,
    future: Annotated[str | None, typer.Option(metavar="SRC", help="The future covariates.")] = None,
    model: Model = None,
    partition: Partition = None,
    device: Device = Runtime.device,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Write the next horizon of each series."""
    _pipeline(conf, overrides, verbose).forecast(
        history, output, future=future, model=model, partition=partition, device=device
    )


@app.command()
def promote(
    conf: Conf,
    version: Annotated[int, typer.Option(metavar="N", help="The registered version.")],
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Move the alias to a version by hand. This is also the way to roll back."""
    _pipeline(conf, overrides, verbose).promote(version)


@app.command()
def clean(
    conf: Conf,
    keep: Annotated[int, typer.Option(metavar="N", help="How many runs and table versions to keep.")] = 3,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Free old checkpoints and table versions, but never what an alias needs."""
    _pipeline(conf, overrides, verbose).clean(keep=keep)


@app.command()
def plan(
    conf: Conf,
    gpus: Annotated[int, typer.Option(help="How many GPUs there are in all.")] = 8,
    gpu_memory: Annotated[float, typer.Option(help="GB on each GPU.")] = 80,
    gpus_per_host: Annotated[int, typer.Option(help="GPUs in each host.")] = 8,
    host_memory: Annotated[float, typer.Option(help="GB on each host.")] = 1000,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Print where each table would go on some GPUs, and whether they fit. It needs no GPU."""
    pipeline = _pipeline(conf, overrides, verbose)
    typer.echo(pipeline.plan(gpus=gpus, gpu_memory=gpu_memory, gpus_per_host=gpus_per_host, host_memory=host_memory))


@app.command()
def init(
    source: Annotated[str, typer.Argument(metavar="FILE", help="A file, folder, glob, URL, Delta path or table.")],
    output: Annotated[str | None, typer.Option(metavar="CONF", help="By default named after the file.")] = None,
    overrides: Set = None,
) -> None:
    """Look at some data, and write a first config for it. --set takes keys that say how to read it."""
    from rec_spark.starter import write_config

    path = write_config(source, output, parse_overrides(overrides or []))
    typer.echo(path.read_text(encoding="utf-8"), nl=False)
    say(f"That is now {path}.")


@app.command()
def demo(
    workspace: Annotated[str, typer.Option(help="The folder for its data, tables and models.")] = "work",
    verbose: Verbose = False,
) -> None:
    """Run the main job on generated ratings, with two ranks."""
    from rec_spark.demo import run_demo

    run_demo(workspace, verbose=verbose)


@app.command()
def doctor() -> None:
    """Check Java, Delta, TorchRec and GPUs, and say how to mend each fault."""
    from rec_spark.doctor import examine

    examine()


@contextmanager
def _quiet_interrupts() -> Iterator[None]:
    """After Ctrl-C, the block ends in a KeyboardInterrupt, whatever the libraries make of theirs, and logs nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        # Py4J logs a traceback for each call that is cut short.
        logging.disable()
        raise KeyboardInterrupt

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            # Python ignores what a finalizer raises, and Py4J runs one for each Java object, so it is sent again.
            timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
            timer.daemon = True
            timer.start()
        elif not interrupted:
            previous_hook(unraisable)

    previous_handler = signal.signal(signal.SIGINT, interrupt)
    previous_hook = sys.unraisablehook
    sys.unraisablehook = on_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGINT, previous_handler)
        if interrupted:
            logging.disable(logging.NOTSET)
            raise KeyboardInterrupt


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with _quiet_interrupts():
            app(list(arguments), prog_name="rec-spark")
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to continue.", style="yellow")
        return _INTERRUPTED
    except SystemExit as ending:
        return int(ending.code or 0)
    except RecSparkError as error:
        if "--verbose" in arguments:
            raise
        say(f"Error: {error}", style="red")
        return 1
    return 0


def task() -> None:
    """The entry point of a Databricks wheel task, which must return or raise, and never exit."""
    typer.main.get_command(app).main(sys.argv[1:], prog_name="rec-spark", standalone_mode=False)
