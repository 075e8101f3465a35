"""Refuses an output that would change a source, an input, the config or the workspace's own files."""

from collections.abc import Iterator, Mapping
from os import PathLike

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.sources.destination import Destination
from rec_spark.sources.downloads import is_download
from rec_spark.sources.files import is_catalog_table
from rec_spark.sources.footprints import (
    Footprint,
    footprint_of_file,
    footprint_of_files,
    footprint_of_frame,
    footprint_of_table,
)
from rec_spark.workspace.context import Context

_WORKSPACE_ENTRIES = ("mlflow.db", "_artifacts", "_downloads")
_PIPELINE_ENTRIES = (
    "tables",
    "features",
    "splits",
    "runs",
    "attempts",
    "studies",
    "served",
    "retrievers",
    "carried",
    "forgotten",
    "scratch",
    "leases",
    "lock",
    "report.html",
    "best.yaml",
)
# A folder that has any of these entries belongs to a pipeline.
_PIPELINE_MARKERS = ("ingest.json", "lock", "leases", "served")


def refuse_harmful_output(
    context: Context, destination: Destination, inputs: Mapping[str, object], *, config_file: str | None
) -> None:
    """Raise if writing the output would change protected data. `inputs` are the command's inputs, by option name."""
    if destination.in_catalog:
        output = footprint_of_table(context.spark, destination.name)
    else:
        output = footprint_of_file(storage.absolute(destination.name))
    for description, footprint in _protected_footprints(context, inputs, config_file):
        if footprint.is_changed_by(output, new_files=destination.example_files):
            raise RecSparkError(
                f"Writing to {storage.without_secrets(destination.name)} would change {description}. "
                "Choose another output."
            )


def _protected_footprints(
    context: Context, inputs: Mapping[str, object], config_file: str | None
) -> Iterator[tuple[str, Footprint]]:
    """Yield everything that an output must not change, each with its description for the error message."""
    if config_file:
        yield "the config file", footprint_of_file(config_file)
    for name in _WORKSPACE_ENTRIES:
        yield f"the workspace's own {name}", footprint_of_file(storage.join(context.workspace, name))
    for pipeline in _pipeline_names(context):
        for name in _PIPELINE_ENTRIES:
            path = storage.join(context.workspace, pipeline, name)
            yield f"the workspace's own {pipeline}/{name}", footprint_of_file(path)

    data = context.config.data
    sources = [
        ("data.source", data.source, data.format),
        ("the pipeline's source", context.source, data.format),
        ("data.validation", data.validation, None),
        ("data.test", data.test, None),
        *(("a source of data.joins", join.source, join.format) for join in data.joins),
        *((option, rows, None) for option, rows in inputs.items()),
    ]
    for key, rows, declared_format in sources:
        if isinstance(rows, DataFrame):
            yield f"{key}, a DataFrame that reads it", footprint_of_frame(rows)
        elif isinstance(rows, str | PathLike) and not is_download(str(rows)):
            name = str(rows)
            description = f"{key}, which is {storage.without_secrets(name)}"
            if is_catalog_table(name, declared_format):
                yield description, footprint_of_table(context.spark, name)
            else:
                yield description, footprint_of_files(storage.absolute(name))


def _pipeline_names(context: Context) -> set[str]:
    """Return the names of the workspace's pipelines. The workspace may also hold the user's other folders."""
    others = {
        name
        for name in storage.children(context.workspace)
        if any(storage.exists(storage.join(context.workspace, name, marker)) for marker in _PIPELINE_MARKERS)
    }
    return {context.config.name, *others}
