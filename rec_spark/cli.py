"""The `rec-spark` command.

Imports are lazy, so that `--help` and `--version` answer at once, and a config is checked before Spark is imported.
"""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rec_spark import __version__
from rec_spark.errors import RecSparkError
from rec_spark.installation import require_spark
from rec_spark.serving.runtime import Runtime
from rec_spark.starter.choices import Roles, Task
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

Conf = Annotated[str, typer.Argument(metavar="CONF", help="Read the pipeline's config from this YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a config key. This option can be repeated."),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the libraries' logs, full tracebacks and example rows.")]
Force = Annotated[bool, typer.Option("--force", help="Run from the start, even if nothing has changed.")]
AsOf = Annotated[
    str | None, typer.Option(metavar="DATE", help="Ignore rows later than this date, for example 2025-01-31.")
]
Output = Annotated[
    str, typer.Option(metavar="DEST", help="Write the results to this Delta path, catalog table or .csv file.")
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Use the model with this alias, version number or MLflow URI. The default is the champion."
    ),
]
Partition = Annotated[str | None, typer.Option(metavar="COLUMN=VALUE", help="Replace only this partition of DEST.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace DEST even if rec_spark did not write it.")]
Device = Annotated[str, typer.Option(help="Run the model on this device: auto, cpu, cuda or cuda:N.")]
Candidates = Annotated[
    str | None, typer.Option(metavar="SRC", help="Choose from the items in this source. The default is all items.")
]
Where = Annotated[
    str | None,
    typer.Option(metavar="CONDITION", help="List only what meets this condition on item. and query. columns."),
]
MaxPer = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=N", help="Allow at most N items with one value of this column. This option can be repeated."
    ),
]
Boost = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CONDITION=FACTOR",
        help="Multiply an item's odds where the condition holds. This option can be repeated.",
    ),
]
Pin = Annotated[
    list[str] | None,
    typer.Option(metavar="ITEM=RANK", help="Put an item at a fixed place. This option can be repeated."),
]
Reasons = Annotated[bool, typer.Option("--reasons", help="Say why each item is listed, in reason and reason_item.")]

_INTERRUPTED = 128 + signal.SIGINT
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
# The list of commands shows the first sentence of each help text, and cuts it short after about 60 characters.
_STAGES = {
    "run": "Ingest, prepare, train, evaluate and register. A stage is skipped if nothing has changed since it ran.",
    "ingest": "Read the sources into Delta tables.",
    "prepare": "Split the rows, fit the features, and write the encoded table.",
    "train": "Train the model and export its best checkpoint. An interrupted run is resumed.",
    "evaluate": "Measure the exported model on the test split. The report is logged to MLflow.",
    "register": "Register the exported model in MLflow. It gets the alias if it passes the gate.",
    "tune": "Search for the best hyperparameters in tune.space. The best trial is then evaluated and registered.",
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"rec-spark {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _pipeline(conf: str, overrides: list[str] | None, verbose: bool, as_of: str | None = None) -> "Pipeline":
    require_spark()
    from rec_spark.config.load import load_config, parse_overrides

    settings = parse_overrides(overrides or [])
    # A scheduler passes an empty value for a parameter that is not set.
    if as_of:
        settings = settings | {"data.as_of": as_of}
    config = load_config(conf, settings)
    from rec_spark.pipeline import Pipeline

    return Pipeline(config, verbose=verbose, config_file=conf)


def _stage_command(stage: str) -> Callable[..., None]:
    def command(
        conf: Conf, as_of: AsOf = None, overrides: Overrides = None, force: Force = False, verbose: Verbose = False
    ) -> None:
        pipeline = _pipeline(conf, overrides, verbose, as_of)
        from rec_spark.stages.startup import start_imports_of_ranks, suit_spark_to_sources

        suit_spark_to_sources(pipeline.config)
        if stage in ("run", "train", "tune"):
            start_imports_of_ranks(pipeline.config, force=force)
        getattr(pipeline, stage)(force=force)

    return command


for _name, _help in _STAGES.items():
    app.command(_name, help=_help)(_stage_command(_name))


@app.command()
def score(
    conf: Conf,
    rows: Annotated[
        str,
        typer.Option("--input", metavar="SRC", help="Score the rows of this file, folder, glob, Delta path or table."),
    ],
    output: Output,
    model: Model = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="Use this checkpoint instead of a registered model: best, last or a kept step.")
    ] = None,
    column: Annotated[str, typer.Option(help="Give the score column this name.")] = "score",
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also rank the rows within each value of this column.")
    ] = None,
    top: Annotated[int | None, typer.Option(metavar="K", help="Keep only the K best rows of each group.")] = None,
    partition: Partition = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    batch_size: Annotated[int, typer.Option(help="Score this many rows in each forward pass.")] = Runtime.batch_size,
    cache_share: Annotated[
        float, typer.Option(help="On a GPU, keep this fraction of each embedding table in device memory.")
    ] = Runtime.cache_share,
    overrides: Overrides = None,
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
        overwrite=overwrite,
        device=device,
        batch_size=batch_size,
        cache_share=cache_share,
    )


@app.command()
def recommend(
    conf: Conf,
    output: Output,
    top: Annotated[int, typer.Option(metavar="K", help="Recommend this many items to each user.")] = 10,
    queries: Annotated[
        str | None, typer.Option(metavar="SRC", help="Recommend to the users in this source. The default is all users.")
    ] = None,
    candidates: Candidates = None,
    keep_seen: Annotated[
        bool, typer.Option("--keep-seen", help="Allow items that the user has already interacted with.")
    ] = False,
    index: Annotated[
        str, typer.Option(help="Search with this index: exact, or faiss for a large catalogue.")
    ] = "exact",
    where: Where = None,
    max_per: MaxPer = None,
    boost: Boost = None,
    pin: Pin = None,
    reasons: Reasons = False,
    arms: Annotated[
        str | None,
        typer.Option(
            metavar="ARM=SHARE,...",
            help="Share the users among aliases, versions and none, as in champion=0.9,challenger=0.1.",
        ),
    ] = None,
    model: Model = None,
    partition: Partition = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write each user's top items."""
    _pipeline(conf, overrides, verbose).recommend(
        output,
        top=top,
        queries=queries,
        candidates=candidates,
        keep_seen=keep_seen,
        index=index,
        where=where,
        max_per=max_per,
        boost=boost,
        pin=pin,
        reasons=reasons,
        arms=arms,
        model=model,
        partition=partition,
        overwrite=overwrite,
        device=device,
    )


@app.command()
def similar(
    conf: Conf,
    output: Output,
    top: Annotated[int, typer.Option(metavar="K", help="Find this many items for each item.")] = 10,
    items: Annotated[
        str | None,
        typer.Option(metavar="SRC", help="Find them for the items in this source. The default is all items."),
    ] = None,
    candidates: Candidates = None,
    where: Where = None,
    max_per: MaxPer = None,
    boost: Boost = None,
    pin: Pin = None,
    model: Model = None,
    partition: Partition = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write each item's nearest items."""
    _pipeline(conf, overrides, verbose).similar(
        output,
        top=top,
        items=items,
        candidates=candidates,
        where=where,
        max_per=max_per,
        boost=boost,
        pin=pin,
        model=model,
        partition=partition,
        overwrite=overwrite,
        device=device,
    )


@app.command()
def complete(
    conf: Conf,
    rows: Annotated[
        str, typer.Option("--input", metavar="SRC", help="Read a row for each basket and item from this source.")
    ],
    output: Output,
    top: Annotated[int, typer.Option(metavar="K", help="Find this many items for each basket.")] = 10,
    candidates: Candidates = None,
    where: Where = None,
    max_per: MaxPer = None,
    boost: Boost = None,
    pin: Pin = None,
    reasons: Reasons = False,
    model: Model = None,
    partition: Partition = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write the items that go with each basket."""
    _pipeline(conf, overrides, verbose).complete(
        rows,
        output,
        top=top,
        candidates=candidates,
        where=where,
        max_per=max_per,
        boost=boost,
        pin=pin,
        reasons=reasons,
        model=model,
        partition=partition,
        overwrite=overwrite,
        device=device,
    )


@app.command()
def audience(
    conf: Conf,
    items: Annotated[str, typer.Option(metavar="SRC", help="Find an audience for each item in this source.")],
    output: Output,
    top: Annotated[int, typer.Option(metavar="K", help="Find this many users for each item.")] = 10,
    queries: Annotated[
        str | None, typer.Option(metavar="SRC", help="Choose from the users in this source. The default is all users.")
    ] = None,
    new_buyers: Annotated[
        bool, typer.Option("--new-buyers", help="Leave out the users who have had the item.")
    ] = False,
    where: Where = None,
    model: Model = None,
    partition: Partition = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write the users who are most likely to take each item."""
    _pipeline(conf, overrides, verbose).audience(
        items,
        output,
        top=top,
        queries=queries,
        new_buyers=new_buyers,
        where=where,
        model=model,
        partition=partition,
        overwrite=overwrite,
        device=device,
    )


@app.command()
def vectors(
    conf: Conf,
    side: Annotated[str, typer.Option(help="Write the vectors of this side: query (users) or candidate (items).")],
    output: Output,
    rows: Annotated[
        str | None,
        typer.Option("--input", metavar="SRC", help="Use the rows of this source. The default is all users or items."),
    ] = None,
    model: Model = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Write a retriever's user or item vectors. They can be loaded into a vector search service."""
    _pipeline(conf, overrides, verbose).vectors(
        side, output, rows=rows, model=model, overwrite=overwrite, device=device
    )


@app.command()
def forecast(
    conf: Conf,
    output: Output,
    history: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="SRC", help="Read the history from this source. The default is the ingested rows."
        ),
    ] = None,
    future: Annotated[
        str | None, typer.Option(metavar="SRC", help="Read the future covariates from this source.")
    ] = None,
    model: Model = None,
    partition: Partition = None,
    overwrite: Overwrite = False,
    device: Device = Runtime.device,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Forecast the next horizon of each series."""
    _pipeline(conf, overrides, verbose).forecast(
        history, output, future=future, model=model, partition=partition, overwrite=overwrite, device=device
    )


@app.command()
def promote(
    conf: Conf,
    version: Annotated[int, typer.Option(metavar="N", help="Move the alias to this registered version.")],
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Move the alias to a version by hand. This is also the way to roll back."""
    _pipeline(conf, overrides, verbose).promote(version)


@app.command()
def refresh(conf: Conf, overrides: Overrides = None, verbose: Verbose = False) -> None:
    """Update what the champion carries, as a new version. New rows are ingested, and nothing is trained."""
    _pipeline(conf, overrides, verbose).refresh()


@app.command()
def stream(
    conf: Conf,
    once: Annotated[bool, typer.Option("--once", help="Take in what is there, and return.")] = False,
    output: Annotated[
        str | None, typer.Option(metavar="DEST", help="Merge the active users' lists into this Delta path or table.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", help="Give each of those lists this many items.")] = 10,
    overwrite: Overwrite = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Follow the source, so that new events count at once. The served model needs serving.live."""
    _pipeline(conf, overrides, verbose).stream(once=once, output=output, top=top, overwrite=overwrite)


@app.command()
def outcomes(
    conf: Conf,
    lists: Annotated[str, typer.Option(metavar="SRC", help="Read the lists that recommend wrote from this source.")],
    within: Annotated[
        str, typer.Option(metavar="DURATION", help="Count the events of this long after each list.")
    ] = "7d",
    output: Annotated[str | None, typer.Option(metavar="DEST", help="Also write a row for each arm here.")] = None,
    value: Annotated[str | None, typer.Option(metavar="COLUMN", help="Add up this column of the events.")] = None,
    arms: Annotated[
        str | None, typer.Option(metavar="ARM=SHARE,...", help="Take these shares, if the lists do not record theirs.")
    ] = None,
    lift: Annotated[float, typer.Option(help="Say how many users this lift would need.")] = 0.05,
    overwrite: Overwrite = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Report what each arm's users did after their lists. New rows are ingested first."""
    _pipeline(conf, overrides, verbose).outcomes(
        lists, output, within=within, value=value, arms=arms, lift=lift, overwrite=overwrite
    )


@app.command()
def forget(
    conf: Conf,
    rows: Annotated[str, typer.Option("--input", metavar="SRC", help="Forget the ids in every column of this source.")],
    purge: Annotated[
        bool, typer.Option("--purge", help="Also delete the old versions, runs and copies that hold them, for good.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Purge without asking first.")] = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Erase ids from the tables and from the served model. No later ingest brings them back."""

    def is_confirmed(_: list[str]) -> bool:
        try:
            return yes or typer.confirm("This cannot be undone. Purge them?", err=True)
        except typer.Abort:
            return False

    _pipeline(conf, overrides, verbose).forget(rows, purge=purge, confirm=is_confirmed)


@app.command()
def clean(
    conf: Conf,
    keep: Annotated[int, typer.Option(metavar="N", help="Keep this many runs and table versions.")] = 3,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Delete old checkpoints and table versions. Anything that a model with an alias needs is kept."""
    _pipeline(conf, overrides, verbose).clean(keep=keep)


@app.command()
def plan(
    conf: Conf,
    gpus: Annotated[int, typer.Option(help="Plan for this many GPUs in total.")] = 8,
    gpu_memory: Annotated[float, typer.Option(help="Assume that each GPU has this many GB of memory.")] = 80,
    gpus_per_host: Annotated[int, typer.Option(help="Assume that each host has this many GPUs.")] = 8,
    host_memory: Annotated[float, typer.Option(help="Assume that each host has this many GB of memory.")] = 1000,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Show how the embedding tables would be sharded across GPUs. It also checks that they fit, and needs no GPU."""
    pipeline = _pipeline(conf, overrides, verbose)
    typer.echo(pipeline.plan(gpus=gpus, gpu_memory=gpu_memory, gpus_per_host=gpus_per_host, host_memory=host_memory))


def _column_of(role: str) -> object:
    return typer.Option(metavar="COLUMN", help=f"This column holds {role}.")


@app.command()
def init(
    source: Annotated[
        str, typer.Argument(metavar="FILE", help="Inspect this file, folder, glob, URL, Delta path or table.")
    ],
    output: Annotated[
        str | None, typer.Option(metavar="CONF", help="Write the config here. By default it is named after FILE.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace CONF if it exists.")] = False,
    task: Annotated[Task | None, typer.Option(help="Write a config for this task.")] = None,
    user: Annotated[str | None, _column_of("the user")] = None,
    item: Annotated[str | None, _column_of("the item")] = None,
    label: Annotated[str | None, _column_of("the click, rating, grade or class")] = None,
    time: Annotated[str | None, _column_of("the time")] = None,
    group: Annotated[str | None, _column_of("the list to rank, such as a query's id")] = None,
    text: Annotated[str | None, _column_of("the text to classify")] = None,
    series: Annotated[str | None, _column_of("the id of the time series")] = None,
    target: Annotated[str | None, _column_of("the number to forecast")] = None,
    overrides: Overrides = None,
) -> None:
    """Inspect a data source and write a first config for it. The task and the columns' roles are guessed unless they
    are given. Use --set for the keys that say how to read the source."""
    require_spark()
    from rec_spark.config.load import parse_overrides
    from rec_spark.starter.writing import write_config

    roles = Roles(user=user, item=item, label=label, time=time, group=group, text=text, series=series, target=target)
    path = write_config(source, output, parse_overrides(overrides or []), roles, task, overwrite=overwrite)
    typer.echo(path.read_text(encoding="utf-8"), nl=False)
    say(f"This config was written to {path}.")


@app.command()
def demo(
    workspace: Annotated[str, typer.Option(help="Keep the demo's data, tables and models in this folder.")] = "work",
    verbose: Verbose = False,
) -> None:
    """Run the whole pipeline on generated ratings, with two ranks."""
    require_spark()
    from rec_spark.demo import run_demo

    run_demo(workspace, verbose=verbose)


@app.command()
def doctor(
    train: Annotated[
        bool, typer.Option("--train", help="Train, register and score a tiny model on every GPU, and print a report.")
    ] = False,
    workspace: Annotated[
        str | None, typer.Option(help="With --train, work under this folder. On a cluster, every host must share it.")
    ] = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Name the platform, and check Java, Spark, TorchRec and GPUs. Each fault is shown with a command that fixes it."""
    if not train:
        from rec_spark.doctor.checks import run_checks

        if workspace or overrides:
            raise RecSparkError("--workspace and --set are for `doctor --train`.")
        run_checks()
        return
    require_spark()
    from rec_spark.config.load import parse_overrides
    from rec_spark.doctor.self_test import run_self_test

    run_self_test(workspace, parse_overrides(overrides or []), verbose=verbose)


@contextmanager
def _quiet_interrupts() -> Iterator[None]:
    """After Ctrl-C, silence logging and raise KeyboardInterrupt, even if a library swallows or replaces it."""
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
            # Python ignores an exception in a finalizer, and Py4J runs one for each Java object, so resend the signal.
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
    if arguments is None:
        arguments = sys.argv[1:]
        # The process is the command's own. Python would search the libraries' objects for garbage again and again as
        # they are imported, and once more at the end.
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    try:
        with _quiet_interrupts():
            app(list(arguments), prog_name="rec-spark")
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to continue.", style="yellow")
        return _INTERRUPTED
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except RecSparkError as error:
        if "--verbose" in arguments:
            raise
        say(f"Error: {error}", style="red")
        return 1
    return 0


def task() -> None:
    """Run a command as a Databricks wheel task, which must return or raise, and never exit."""
    typer.main.get_command(app).main(sys.argv[1:], prog_name="rec-spark", standalone_mode=False)
