"""The record of forgotten ids, which holds only salted hashes, and the filter that keeps their rows out."""

import hashlib
import secrets
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.lake.columns import as_text, normalized_name
from rec_spark.lake.ids import canonical
from rec_spark.lake.parquet import path_to_read
from rec_spark.records import Document
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import fingerprint

_FOLDER = "forgotten"
_DIGEST, _ROW = "_rec_spark_digest", "_rec_spark_reject"
# These part the fields of a line that could not be parsed.
_DELIMITERS = r"""[\s,;|"'\\{}\[\]]+|::"""


class Forgotten(Document):
    salt: str
    files: dict[str, tuple[str, ...]] = {}
    """For each column, the Parquet files with the digests of its forgotten ids."""
    verbatim: tuple[str, ...] = ()
    """The columns in which "1.0" and "1" are different ids."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def digest(self, name: str, text: Column) -> Column:
        return F.sha2(F.concat(F.lit(self.salt), text if name in self.verbatim else canonical(text)), 256)


def forgotten_in(context: Context) -> Forgotten | None:
    return Forgotten.read_if_present(context.path(_FOLDER, "forgotten.json"))


def record(context: Context, ids: Mapping[str, pa.Array], *, verbatim: Collection[str]) -> Forgotten:
    """Add ids, which are canonical text, to the record. The same ids again change nothing."""
    forgotten = forgotten_in(context) or Forgotten(salt=secrets.token_hex(16))
    files = dict(forgotten.files)
    for name, values in ids.items():
        digests = sorted(hashlib.sha256((forgotten.salt + text).encode()).hexdigest() for text in values.to_pylist())
        file_name = f"{fingerprint(digests)}.parquet"
        with storage.atomic_write(context.path(_FOLDER, file_name)) as file:
            pq.write_table(pa.table({"digest": pa.array(digests, pa.string())}), file)
        files[name] = tuple(sorted({*files.get(name, ()), file_name}))
    newly_verbatim = [name for name in ids if name in verbatim and name not in forgotten.files]
    forgotten = forgotten.model_copy(update={"files": files, "verbatim": (*forgotten.verbatim, *newly_verbatim)})
    context.require_lock()
    forgotten.write(context.path(_FOLDER, "forgotten.json"))
    return forgotten


def without_forgotten(context: Context, frame: DataFrame) -> DataFrame:
    forgotten = forgotten_in(context)
    if forgotten is None:
        return frame
    spellings = {normalized_name(name): name for name, data_type in frame.dtypes if "<" not in data_type}
    for name in forgotten.files:
        if spelled := spellings.get(normalized_name(name)):
            is_forgotten = forgotten.digest(name, as_text(frame, spelled)) == F.col(_DIGEST)
            frame = frame.join(_digests(context, forgotten, name), is_forgotten, "left_anti")
    return frame


def rejects_without_forgotten(context: Context, rejects: DataFrame) -> DataFrame:
    """In a line that could not be cut into its fields, any word may be the id."""
    forgotten = forgotten_in(context)
    if forgotten is None:
        return rejects
    fields = F.from_json("row", "map<string, string>")
    for name in forgotten.files:
        values = F.map_values(F.map_filter(fields, lambda key, _: F.lower(F.trim(key)) == name.lower()))  # noqa: B023
        is_parsed = (F.size(values) > 0) & ~F.col("reason").startswith("it ")
        words = F.split(F.concat_ws(" ", F.col("reason"), F.concat_ws(" ", F.map_values(fields))), _DELIMITERS)
        candidates = F.when(is_parsed, values).otherwise(F.concat(F.coalesce(values, F.array()), words))
        row = F.xxhash64("source", "reason", "row")
        exploded = rejects.select(row.alias(_ROW), F.explode(candidates).alias("word"))
        matches = exploded.join(
            _digests(context, forgotten, name), forgotten.digest(name, F.col("word")) == F.col(_DIGEST), "left_semi"
        )
        rejects = rejects.join(matches.select(_ROW), row == F.col(_ROW), "left_anti")
    return rejects


def _digests(context: Context, forgotten: Forgotten, name: str) -> DataFrame:
    paths = [path_to_read(context.path(_FOLDER, file_name)) for file_name in forgotten.files[name]]
    return F.broadcast(context.spark.read.schema("digest string").parquet(*paths).toDF(_DIGEST))
