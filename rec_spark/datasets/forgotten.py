"""The record of forgotten ids, which holds only hashes, and the filter that keeps their rows out."""

import hashlib
import secrets
from collections.abc import Collection, Mapping
from itertools import takewhile

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.features.traces import Traces
from rec_spark.lake.columns import as_text, column, normalized_name
from rec_spark.lake.ids import canonical
from rec_spark.lake.parquet import path_to_read
from rec_spark.records import Document, Record
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import fingerprint, new_id

_DIGEST, _ROW = "_rec_spark_digest", "_rec_spark_reject"
_CELL, _GONE = "_rec_spark_cell", "_rec_spark_gone"
# These part the fields of a line that could not be parsed.
_DELIMITERS = r"""[\s,;|"'\\{}\[\]]+|::"""


class Request(Record):
    """One `forget` that changed the record."""

    fingerprint: str
    """The record's, afterwards."""
    traces: str
    """The file with the `Traces` of the ids that were new."""
    files: tuple[str, ...]
    """The files of digests whose ids are traced from now on."""


class Forgotten(Document):
    salt: str
    files: dict[str, tuple[str, ...]] = {}
    """For each column, the Parquet files with the digests of its forgotten ids."""
    mentions: dict[str, tuple[str, ...]] = {}
    """The same for columns, such as a referrer, in which a forgotten id is blanked and its row stays."""
    separators: dict[str, str] = {}
    """The separator of each of those columns that holds lists."""
    verbatim: tuple[str, ...] = ()
    """The columns in which "1.0" and "1" are different ids."""
    requests: tuple[Request, ...] = ()

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.files, *self.mentions.items())

    @property
    def untraced_files(self) -> set[str]:
        traced = {file for request in self.requests for file in request.files}
        return {file for files in self.files.values() for file in files} - traced

    def digest(self, name: str, text: Column) -> Column:
        return F.sha2(F.concat(F.lit(self.salt), text if name in self.verbatim else canonical(text)), 256)


def forgotten_in(context: Context) -> Forgotten | None:
    return Forgotten.read_if_present(context.path(layout.FORGOTTEN, "forgotten.json"))


def traces_since(context: Context, earlier: str | None) -> list[Traces]:
    """Return the traces of the ids that have been forgotten since the record had the fingerprint `earlier`."""
    forgotten = forgotten_in(context)
    requests = takewhile(
        lambda request: request.fingerprint != earlier, reversed(forgotten.requests if forgotten else ())
    )
    return [Traces.read(context.path(layout.FORGOTTEN, request.traces)) for request in requests]


def record(
    context: Context,
    ids: Mapping[str, pa.Array],
    mentions: Mapping[str, pa.Array],
    traces: Traces,
    *,
    separators: Mapping[str, str],
    verbatim: Collection[str],
) -> Forgotten:
    """Add ids, which are canonical text, to the record. The same ids again change nothing."""
    before = forgotten_in(context) or Forgotten(salt=secrets.token_hex(16))
    files, mention_files, traced = dict(before.files), dict(before.mentions), set()
    for stored, added in ((files, ids), (mention_files, mentions)):
        for name, values in added.items():
            digests = sorted(hashlib.sha256((before.salt + text).encode()).hexdigest() for text in values.to_pylist())
            file_name = f"{fingerprint(digests)}.parquet"
            with storage.atomic_write(context.path(layout.FORGOTTEN, file_name)) as file:
                pq.write_table(pa.table({"digest": pa.array(digests, pa.string())}), file)
            stored[name] = tuple(sorted({*stored.get(name, ()), file_name}))
            for candidate in {file_name, *before.untraced_files.intersection(stored[name])}:
                content = pa.BufferReader(storage.read_bytes(context.path(layout.FORGOTTEN, candidate)))
                if set(pq.read_table(content)["digest"].to_pylist()).issubset(digests):
                    traced.add(candidate)
    new_columns = {*ids, *mentions} - {*before.files, *before.mentions}
    changes = {
        "files": files,
        "mentions": dict(sorted(mention_files.items())),
        "separators": before.separators | {name: separators[name] for name in mentions if name in separators},
        "verbatim": (*before.verbatim, *sorted(new_columns.intersection(verbatim))),
    }
    forgotten = before.model_copy(update=changes)
    if forgotten.fingerprint == before.fingerprint and traced.isdisjoint(before.untraced_files):
        return before
    request = Request(
        fingerprint=forgotten.fingerprint, traces=f"traces-{new_id()}.parquet", files=tuple(sorted(traced))
    )
    traces.write(context.path(layout.FORGOTTEN, request.traces))
    forgotten = forgotten.model_copy(update={"requests": (*before.requests, request)})
    context.require_lock()
    forgotten.write(context.path(layout.FORGOTTEN, "forgotten.json"))
    return forgotten


def without_forgotten(context: Context, frame: DataFrame) -> DataFrame:
    forgotten = forgotten_in(context)
    if forgotten is None:
        return frame
    types = dict(frame.dtypes)
    spellings = {normalized_name(name): name for name in types}
    for name, files in forgotten.files.items():
        if (spelled := spellings.get(normalized_name(name))) and "<" not in types[spelled]:
            is_forgotten = forgotten.digest(name, as_text(frame, spelled)) == F.col(_DIGEST)
            frame = frame.join(_digests(context, files), is_forgotten, "left_anti")
    for name, files in forgotten.mentions.items():
        if spelled := spellings.get(normalized_name(name)):
            frame = _without_mentions(frame, spelled, forgotten, name, _digests(context, files))
    return frame


def ids_in(frame: DataFrame, name: str, separators: Mapping[str, str]) -> Column:
    """Return the ids in a column as an array. With a separator, text such as `a|b` or `['a', 'b']` is a list."""
    text = as_text(frame, name)
    if frame.schema[name].dataType.typeName() == "array":
        return text
    if name not in separators:
        return F.array(text)
    bracketed = F.regexp_extract_all(text, F.lit(r"""[^\[\],'"\s]([^\[\],'"]*[^\[\],'"\s])?"""), 0)
    return F.when(text.startswith("["), bracketed).otherwise(F.split(F.trim(text), rf"\s*\Q{separators[name]}\E\s*"))


def _without_mentions(frame: DataFrame, spelled: str, forgotten: Forgotten, name: str, digests: DataFrame) -> DataFrame:
    """Make a forgotten id null, or take it out of its list."""
    cell, data_type = column(spelled), frame.schema[spelled].dataType
    separator = forgotten.separators.get(name)
    if separator is None and data_type.typeName() != "array":
        joined = frame.join(digests, forgotten.digest(name, as_text(frame, spelled)) == F.col(_DIGEST), "left")
        return joined.withColumn(spelled, F.when(F.col(_DIGEST).isNull(), cell)).drop(_DIGEST)
    ids = ids_in(frame, spelled, {spelled: separator} if separator else {})
    found = frame.select(cell.alias(_CELL), F.explode(ids).alias(_GONE))
    found = found.join(digests, forgotten.digest(name, F.col(_GONE)) == F.col(_DIGEST), "left_semi")
    gone = found.groupBy(_CELL).agg(F.collect_set(_GONE).alias(_GONE))
    others = F.filter(ids, lambda each: ~F.array_contains(_GONE, each))
    cleaned = others if data_type.typeName() == "array" else F.nullif(F.array_join(others, str(separator)), F.lit(""))
    joined = frame.join(gone, cell == F.col(_CELL), "left")
    value = F.when(F.col(_GONE).isNull(), cell).otherwise(cleaned.cast(data_type))
    return joined.withColumn(spelled, value).drop(_CELL, _GONE)


def rejects_without_forgotten(context: Context, rejects: DataFrame) -> DataFrame:
    """In a line that could not be cut into its fields, any word may be the id."""
    forgotten = forgotten_in(context)
    if forgotten is None:
        return rejects
    fields = F.from_json("row", "map<string, string>")
    for name, files in (*forgotten.files.items(), *forgotten.mentions.items()):
        values = F.map_values(F.map_filter(fields, lambda key, _: F.lower(F.trim(key)) == name.lower()))  # noqa: B023
        is_parsed = (F.array_size(values) > 0) & ~F.col("reason").startswith("it ")
        words = F.split(F.concat_ws(" ", F.col("reason"), F.concat_ws(" ", F.map_values(fields))), _DELIMITERS)
        candidates = F.when(is_parsed, values).otherwise(F.concat(F.coalesce(values, F.array()), words))
        row = F.xxhash64("source", "reason", "row")
        exploded = rejects.select(row.alias(_ROW), F.explode(candidates).alias("word"))
        matches = exploded.join(
            _digests(context, files), forgotten.digest(name, F.col("word")) == F.col(_DIGEST), "left_semi"
        )
        rejects = rejects.join(matches.select(_ROW), row == F.col(_ROW), "left_anti")
    return rejects


def _digests(context: Context, files: Collection[str]) -> DataFrame:
    paths = [path_to_read(context.path(layout.FORGOTTEN, file_name)) for file_name in files]
    return F.broadcast(context.spark.read.schema("digest string").parquet(*paths).distinct().toDF(_DIGEST))
