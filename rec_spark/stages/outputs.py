"""Refuses an output that would change a source, an input, the config, the workspace, or someone else's rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.streams import is_topic
from rec_spark.lake.tables import is_delta
from rec_spark.sources.destination import Destination
from rec_spark.sources.downloads import is_download
from rec_spark.sources.earlier_output import EarlierOutput, earlier_csv, earlier_table
from rec_spark.sources.files import is_catalog_table
from rec_spark.sources.footprints import (
    Footprint,
    canonical,
    footprint_of_file,
    footprint_of_files,
    footprint_of_frame,
    footprint_of_table,
)
from rec_spark.sources.formulas import escaped_name
from rec_spark.terminal import say
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import fingerprint


@dataclass(frozen=True)
class Output:
    """A destination that has passed every check that needs no results."""

    context: Context
    destination: Destination
    expected_columns: tuple[str, ...] | None
    """If it may be an earlier result but has no mark, its columns. The new results must have the same."""

    def write(self, frame: DataFrame) -> None:
        destination = self.destination
        columns = tuple(map(escaped_name, frame.columns)) if destination.is_csv else tuple(frame.columns)
        if self.expected_columns is not None:
            # The other partitions may have brought columns of their own.
            fits = (
                set(columns) < set(self.expected_columns) if destination.partition else columns == self.expected_columns
            )
            if not fits:
                raise _not_ours(destination)
        destination.write(frame, scratch=self.context.path(layout.SCRATCH))
        if destination.is_csv:
            storage.open_file(_receipt(self.context, destination, columns), "wb").close()
        say(f"The results are in {destination.name}.")


def checked_output(
    context: Context,
    destination: Destination,
    inputs: Mapping[str, object],
    *,
    config_file: str | None,
    overwrite: bool,
) -> Output:
    """Refuse an output that would lose data. `inputs` are the command's inputs, by option name."""
    name = storage.without_secrets(destination.name)
    if destination.in_catalog:
        footprint = footprint_of_table(context.spark, destination.name)
    else:
        footprint = footprint_of_file(storage.absolute(destination.name))
    refuse_protected(context, name, footprint, inputs, config_file=config_file, new_files=destination.example_files)

    earlier = _earlier_output(context, destination)
    if (
        earlier
        and earlier.partition_columns
        and not destination.partition
        and (earlier.is_marked or earlier.resembles_ours)
    ):
        raise RecSparkError(
            f"{name} was written by partition, and this would replace all of it. "
            f"Give --partition {earlier.partition_columns[0]}=VALUE, or drop the table first."
        )
    if earlier is None or earlier.is_marked or overwrite:
        return Output(context, destination, None)
    if not earlier.resembles_ours:
        raise _not_ours(destination)
    return Output(context, destination, earlier.columns)


def refuse_protected(
    context: Context,
    name: str,
    output: Footprint,
    inputs: Mapping[str, object],
    *,
    config_file: str | None = None,
    new_files: Sequence[str] = (),
) -> None:
    """Raise if writing the output would change data that no option unlocks."""
    for description, footprint in _protected_footprints(context, inputs, config_file):
        if footprint.is_changed_by(output, new_files=list(new_files)):
            raise RecSparkError(f"Writing to {name} would change {description}. Choose another output.")


def _earlier_output(context: Context, destination: Destination) -> EarlierOutput | None:
    if not destination.is_csv:
        location, in_catalog = destination.location, destination.in_catalog
        return (
            earlier_table(context.spark, location, in_catalog=in_catalog) if in_catalog or is_delta(location) else None
        )
    earlier = earlier_csv(storage.absolute(destination.name))
    if earlier and earlier.resembles_ours and storage.exists(_receipt(context, destination, earlier.columns)):
        return replace(earlier, is_marked=True)
    return earlier


def _receipt(context: Context, destination: Destination, header: tuple[str, ...]) -> str:
    """A CSV file has no place for a mark, so an empty file records that the pipeline has written this header there."""
    return context.path(layout.OUTPUTS, fingerprint(canonical(storage.absolute(destination.name)), header))


def _not_ours(destination: Destination) -> RecSparkError:
    return RecSparkError(
        f"{storage.without_secrets(destination.name)} holds rows that rec_spark is not known to have written. "
        "Choose another output, or replace them with --overwrite (in Python, overwrite=True)."
    )


def _protected_footprints(
    context: Context, inputs: Mapping[str, object], config_file: str | None
) -> Iterator[tuple[str, Footprint]]:
    """Yield everything that an output must not change, each with its description for the error message."""
    if config_file:
        yield "the config file", footprint_of_file(config_file)
    for name in layout.WORKSPACE_ENTRIES:
        yield f"the workspace's own {name}", footprint_of_file(storage.join(context.workspace, name))
    for pipeline in sorted({context.config.name, *layout.pipeline_names(context.workspace)}):
        for name in layout.PIPELINE_ENTRIES:
            path = storage.join(context.workspace, pipeline, name)
            yield f"the workspace's own {pipeline}/{name}", footprint_of_file(path)

    data = context.config.data
    sources = [
        ("data.source", data.source, data.format),
        ("the pipeline's source", context.source, data.format),
        ("data.validation", data.validation, None),
        ("data.test", data.test, None),
        *(("a source of data.joins", join.source, join.format) for join in data.joins),
        *(
            ("a table of candidates.from", table.source, table.format)
            for table, _ in context.config.proposal_tables.values()
        ),
        *((option, rows, None) for option, rows in inputs.items()),
    ]
    for key, rows, declared_format in sources:
        if isinstance(rows, DataFrame):
            yield f"{key}, a DataFrame that reads it", footprint_of_frame(rows)
        elif isinstance(rows, str | PathLike) and not (is_download(str(rows)) or is_topic(rows)):
            name = str(rows)
            description = f"{key}, which is {storage.without_secrets(name)}"
            if is_catalog_table(name, declared_format):
                yield description, footprint_of_table(context.spark, name)
            else:
                yield description, footprint_of_files(storage.absolute(name))
