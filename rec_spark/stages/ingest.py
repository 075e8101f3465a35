"""`ingest`: each source becomes a typed Delta table, or is pinned if it is one."""

from dataclasses import dataclass
from functools import cached_property, reduce

from pyspark.sql import Column, DataFrame

from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.columns import NUMBER_KINDS, parsed, require
from rec_spark.lake.rejects import Audit, audit, rejected_rows
from rec_spark.lake.sources import Source, SourceReader
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Ingested, IngestedSource, fingerprint
from rec_spark.stages.rows import needs_of, plain_names, selected
from rec_spark.terminal import say, warn

_REJECTS = "tables/rejects"


@dataclass
class Reading:
    source: Source
    rows: DataFrame
    fault: Column
    readable: DataFrame

    @cached_property
    def audit(self) -> Audit:
        return audit(self.rows, self.fault, source=self.source.name, with_digest=self.source.identity is None)


def ingest(context: Context, *, force: bool = False) -> Ingested:
    readings = open_sources(context)
    inputs = fingerprint([own.source.identity or (own.audit, own.rows.dtypes) for own in readings.values()])
    if last := context.unchanged(Ingested, inputs, force=force):
        return last

    # Every source is judged before any is written, so that a bad one leaves the good tables as they were.
    _write_rejects(context, list(readings.values()))
    for reading in readings.values():
        reading.audit.require_at_most(context.config.data.max_rejected, advice=f" All are in {context.path(_REJECTS)}.")
        if reading.audit.rows == reading.audit.rejected:
            because = " that data.where keeps" if context.config.data.where else ""
            raise RecSparkError(f"{reading.source.name} has no readable rows{because}.")
    sources = {role: _store(context, role, reading) for role, reading in readings.items()}
    return context.record(Ingested(settings=Ingested.settings_of(context.config), inputs=inputs, sources=sources))


def open_sources(context: Context) -> dict[str, Reading]:
    config, data = context.config, context.config.data
    main = data.source if context.source is None else context.source
    if main is None:
        raise RecSparkError("data.source is missing. Name a file or a table there, or pass a DataFrame as `source`.")
    features, readings = config.features, {}
    for role, given in {"train": main, "validation": data.validation, "test": data.test}.items():
        if given is None:
            continue
        needs = needs_of(config, features)
        own = data if role == "train" else data.model_copy(update={"version": None})
        numbers = [need.name for need in needs if need.kind in NUMBER_KINDS]
        reader = SourceReader(
            context.spark, own, context.cache, plain_names(needs), numbers, trust_names=role != "train"
        )
        source = reader.open(given)
        if role == "train":
            features = config.features_among(
                [name for name in source.frame.columns if not name.startswith("_rec_spark")]
            )
        needs = needs_of(config, features, main=role == "train")
        require(source.frame, needs, source=source.name)
        rows, readable = selected(source.frame, config, needs, source.spelling, limit=data.limit)
        readings[role] = Reading(source, rows, parsed(rows, needs, source.spelling)[1], readable)
    return readings


def _write_rejects(context: Context, readings: list[Reading]) -> None:
    faulty = [reading for reading in readings if reading.audit.rejected]
    if faulty or tables.is_delta(context.path(_REJECTS)):
        frames = [rejected_rows(own.rows, own.fault, source=own.source.name) for own in faulty or readings[:1]]
        rejects = reduce(lambda left, right: left.unionByName(right), frames)
        tables.overwrite(rejects if faulty else rejects.limit(0), context.path(_REJECTS))


def _store(context: Context, role: str, reading: Reading) -> IngestedSource:
    found, table = reading.audit, reading.source.snapshot
    # Which rows a limit takes may differ from one reading to the next, so they are copied.
    if table is None or context.config.data.limit:
        table = tables.overwrite(
            reading.readable, context.path("tables/raw" if role == "train" else f"tables/raw_{role}")
        )
    rows = found.rows - found.rejected
    sampled = f" A share of {context.config.data.sample:g} is used." if context.config.data.sample else ""
    say(f"Read {rows:,} rows of {found.source}. The table is {table.location}, at version {table.version}.{sampled}")
    if found.rejected:
        warn(f"{found.rejected:,} more cannot be read, and are in {context.path(_REJECTS)}. In one, {found.example}.")
    return IngestedSource(table=context.relative(table), rows=rows, rejected=found.rejected)
