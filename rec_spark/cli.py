"""The `rec-spark` command. Heavy libraries are imported only once the config has been checked."""

import sys
from collections.abc import Callable, Sequence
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

_STAGES = {
    "run": "Ingest, prepare, train, evaluate and register, skipping what has not changed.",
    "ingest": "Read the sources into Delta tables.",
    "prepare": "Split the rows, fit the features, and write the encoded table.",
    "train": "Train, or resume an interrupted run, and export the best checkpoint.",
    "evaluate": "Measure the exported model on the test split.",
    "register": "Register the exported model in MLflow, and move the alias.",
}


def _pipeline(conf: str, overrides: list[str] | None, verbose: bool) -> "Pipeline":
    config = load_config(conf, parse_overrides(overrides or []))
    from rec_spark.pipeline import Pipeline

    return Pipeline(config, verbose=verbose)


def _stage_command(stage: str) -> Callable[..., None]:
    def command(conf: Conf, overrides: Set = None, force: Force = False, verbose: Verbose = False) -> None:
        getattr(_pipeline(conf, overrides, verbose), stage)(force=force)

    return command


for _name, _help in _STAGES.items():
    app.command(_name, help=_help)(_stage_command(_name))


@app.command()
def score(
    conf: Conf,
    rows: Annotated[str, typer.Option("--input", metavar="SRC", help="A file, folder, glob, Delta path or table.")],
    output: Annotated[str, typer.Option(metavar="DEST", help="A Delta path or table, or a file that ends in .csv.")],
    model: Annotated[str | None, typer.Option(metavar="URI", help="By default the version with the alias.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="In place of a model: best, last, or a kept step.")] = None,
    column: Annotated[str, typer.Option(help="The name of the new column.")] = "score",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = Runtime.device,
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
        device=device,
        batch_size=batch_size,
        cache_share=cache_share,
    )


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


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        app(list(arguments), prog_name="rec-spark")
    except SystemExit as ending:
        return int(ending.code or 0)
    except RecSparkError as error:
        if "--verbose" in arguments:
            raise
        say(f"Error: {error}", style="red")
        return 1
    return 0
