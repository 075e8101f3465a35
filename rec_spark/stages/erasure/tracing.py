"""Working out, while their rows are still there, which hash buckets and frozen vectors belong to the ids."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn, VectorColumn
from rec_spark.datasets.forgotten import traces_since
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import FILE_NAME, Columns, FittedFeatures, IdFeature
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.features.traces import Traces, entries_key
from rec_spark.features.vectors import content_hashes
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake.arrow import map_batches, with_positional_names
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.sources.periods import Period
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest
from rec_spark.workspace.model_copies import model_with_alias


def trace(
    context: Context, ids: Mapping[str, pa.Array], *, removed: Collection[str], verbatim: Collection[str]
) -> Traces:
    """Trace the ids that the record does not have yet. Rows with one in the columns `removed` are about to go."""
    ids = dict(ids)
    for earlier in traces_since(context, None):
        for name in ids.keys() & earlier.digests.keys():
            ids[name] = ids[name].filter(pa.array(~earlier.is_id(name, ids[name])))
    traces = Traces.of({name: values for name, values in ids.items() if len(values)}, verbatim=verbatim)
    if not traces.digests:
        return traces
    features = {entries_key(each): each for each in _fitted_features(context) if traces.needs_entries_of(each)}
    from_rows = [feature for feature in features.values() if feature.kind in ("cross", "vector")]
    entries = {
        key: _buckets(feature, ids[feature.columns[0]]) for key, feature in features.items() if feature not in from_rows
    }
    if from_rows and context.last_manifest(IngestManifest):
        entries |= _entries_of_rows(context, traces, from_rows, removed)
    return Traces(traces.digests, entries)


def _fitted_features(context: Context) -> Iterator[IdFeature]:
    """Yield the features of the workspace's runs, and of the versions with an alias."""
    folders = [context.path(folder) for folder in layout.own_entries(context.folder, layout.FEATURES)]
    for alias in context.tracking.aliases():
        if model := model_with_alias(context, alias):
            bundle = model.bundle(context)
            folders += [each.features for each in (bundle, *bundle.retrievers)]
    for folder in folders:
        if features := FittedFeatures.read_if_present(context.path(folder, FILE_NAME)):
            yield from features.ids


def _buckets(feature: IdFeature, keys: pa.Array) -> np.ndarray:
    return FIRST_INDEX + hash_keys(keys, salt_of(feature.name)) % (feature.rows - FIRST_INDEX)


def _entries_of_rows(
    context: Context, traces: Traces, features: Sequence[IdFeature], removed: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the buckets of the ids' crosses, and the vectors that only the removed rows have."""
    tables = IngestedTables(context, context.ingested_for_inference().model_copy(update={"period": Period()}))
    present = set(tables.columns())
    required = [
        VectorColumn(name, "vector", "forget", feature.length)
        if feature.length and not feature.pretrained
        else RequiredColumn(name, "id", "forget")
        for feature in features
        for name in feature.columns
        if name in present
    ]
    rows = tables.every_row(also=required)
    features = [feature for feature in features if set(feature.columns) <= set(rows.columns)]
    id_names = [name for name in traces.digests if name in removed and name in rows.columns]
    names = list(dict.fromkeys([*id_names, *(name for feature in features for name in feature.columns)]))

    def has_id(columns: Columns, among: Iterable[str], row_count: int) -> np.ndarray:
        found = [traces.is_id(name, columns[name]) for name in among if name in traces.digests]
        return np.any([np.zeros(row_count, bool), *found], axis=0)

    def entries(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            columns = columns_of(batch, names)
            for number, feature in enumerate(features):
                if feature.kind == "cross":
                    keys = feature.keys(columns)[0].filter(pa.array(has_id(columns, feature.columns, batch.num_rows)))
                    values, goes = _buckets(feature, keys), np.ones(len(keys), bool)
                else:
                    hashes, is_valid = content_hashes(columns[feature.name], feature)
                    values, goes = hashes[is_valid], has_id(columns, id_names, batch.num_rows)[is_valid]
                yield pa.record_batch([np.full(len(values), number), values, goes], ["feature", "value", "goes"])

    if not features:
        return {}
    marked = map_batches(with_positional_names(rows, names), entries, "feature long, value long, goes boolean")
    gone = to_arrow_table(marked.groupBy("feature", "value").agg(F.min("goes").alias("goes")).where("goes"))
    numbers, values = gone["feature"].to_numpy(), gone["value"].to_numpy()
    return {entries_key(feature): values[numbers == number] for number, feature in enumerate(features)}
