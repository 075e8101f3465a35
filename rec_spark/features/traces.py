"""What some forgotten ids leave in a model, in a form that finds it there and does not spell the ids."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rec_spark import storage
from rec_spark.features.fitted import IdFeature
from rec_spark.features.hashing import digests_of
from rec_spark.features.keys import id_text, other_spellings

_SCHEMA = pa.schema([("field", pa.string()), ("name", pa.string()), ("values", pa.list_(pa.int64()))])


@dataclass(frozen=True)
class Traces:
    digests: Mapping[str, np.ndarray]
    """For each column, the digests of its forgotten ids, in each of their spellings."""
    entries: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By `entries_key`, the buckets of a hashed feature that the ids use, or the hashes of their frozen vectors."""

    @classmethod
    def of(cls, ids: Mapping[str, pa.Array], *, verbatim: Collection[str] = ()) -> "Traces":
        digests = {}
        for name, values in ids.items():
            others = [] if name in verbatim else [spelled for _, spelled in other_spellings(values)]
            digests[name] = digests_of(pa.concat_arrays([values, *others]))
        return cls(digests)

    def needs_entries_of(self, feature: IdFeature) -> bool:
        """Whether the feature may hold something of the ids under no digest of theirs."""
        reads_ids = not self.digests.keys().isdisjoint(feature.columns)
        return feature.kind == "vector" or (feature.hashed and feature.has_own_table and reads_ids)

    def is_id(self, column: str, values: pa.Array) -> np.ndarray:
        return np.isin(digests_of(id_text(values, column).fill_null("")), self.digests[column])

    def write(self, path: str) -> None:
        rows = [(kind, name, values) for kind, arrays in vars(self).items() for name, values in arrays.items()]
        with storage.atomic_write(path) as file:
            pq.write_table(
                pa.Table.from_pylist([dict(zip(_SCHEMA.names, row, strict=True)) for row in rows], _SCHEMA), file
            )

    @classmethod
    def read(cls, path: str) -> "Traces":
        fields: dict[str, dict[str, np.ndarray]] = {"digests": {}, "entries": {}}
        table = pq.read_table(pa.BufferReader(storage.read_bytes(path)))
        for kind, name, values in zip(*table.columns, strict=True):
            fields[kind.as_py()][name.as_py()] = values.values.to_numpy()
        return cls(**fields)


def entries_key(feature: IdFeature) -> str:
    """Features with the same key, in any two models, keep a value in the same bucket or under the same hash."""
    return f"{feature.kind} {feature.name} {feature.length or feature.rows}"
