"""Each feature as fitted on the training split. With the vocabulary, this is all that the encoder knows."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import AliasChoices, ConfigDict, Field

from rec_spark.config.features import Categorical, Cross, History, MultiHot
from rec_spark.errors import RecSparkError
from rec_spark.features import keys
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.records import Document, Record

Columns = Mapping[str, pa.Array]
FILE_NAME = "features.json"
# Larger magnitudes are brought down to this, so that their moments stay finite.
LARGEST_NUMBER = float(np.finfo(np.float32).max)


class IdFeature(Record):
    """A feature whose values index the rows of a table."""

    name: str
    kind: Literal["categorical", "cross", "multi_hot", "buckets"]
    columns: tuple[str, ...]
    rows: int
    """The rows of its table, the null and unknown rows included."""
    dim: int | None = None
    hashed: bool = False
    separator: str = "|"
    shares: str | None = None
    """The feature whose vocabulary and table this one uses, as a history uses its items'."""
    boundaries: tuple[float, ...] = ()
    null_share: float = 0.0

    @classmethod
    def declared_by(cls, entry: Categorical) -> "IdFeature":
        """The feature before any fit, with the most rows that its options allow, where they set a limit."""
        return cls(
            name=entry.name,
            kind="cross" if isinstance(entry, Cross) else "multi_hot" if isinstance(entry, MultiHot) else "categorical",
            columns=entry.sources,
            rows=FIRST_INDEX + (entry.hash_buckets or entry.max_size or 0),
            dim=entry.dim,
            hashed=entry.hash_buckets is not None,
            separator=entry.separator if isinstance(entry, MultiHot) else "|",
        )

    def as_history(self) -> "IdFeature":
        """The feature that is a list of this one's ids."""
        own = {"name": History.NAME, "columns": (History.NAME,), "kind": "multi_hot", "null_share": 0.0}
        return self.model_copy(update=own | {"shares": self.name})

    def keys(self, columns: Columns) -> tuple[pa.StringArray, np.ndarray | None]:
        """The feature's ids as text, and for a multi-hot feature how many each row has."""
        if self.kind == "multi_hot":
            return keys.bags(columns[self.name], self.name, self.separator)
        parts = [keys.id_text(columns[column], column) for column in self.columns]
        return (keys.crossed(parts) if self.kind == "cross" else parts[0]), None


class NumericFeature(Record):
    """A feature that the dense layers read as it is."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: str
    low: float = -np.inf
    high: float = np.inf
    log: bool = False
    fill: float = 0.0
    """What stands in for a missing value, already clipped and logged."""
    mean: float = 0.0
    deviation: float = 1.0
    bound: float = Field(
        default=LARGEST_NUMBER, validation_alias=AliasChoices("bound", "reach"), serialization_alias="reach"
    )
    """The bound on the result, far beyond any training value, which keeps a freak value from overflowing a layer."""
    null_share: float = 0.0


class FittedFeatures(Document):
    """All the features of one model."""

    ids: tuple[IdFeature, ...]
    numeric: tuple[NumericFeature, ...]
    part_bits: int = 0
    parts: tuple[int, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The raw columns that the features read."""
        names = [column for feature in self.ids for column in feature.columns]
        return list(dict.fromkeys(names + [feature.name for feature in self.numeric]))

    def columns_of(self, features: Iterable[str]) -> list[str]:
        """The raw columns that some of the features read."""
        read = {feature.name: feature.columns for feature in self.ids}
        return list(dict.fromkeys(column for name in features for column in read.get(name, (name,))))

    @property
    def history(self) -> IdFeature | None:
        return next((feature for feature in self.ids if feature.shares), None)

    @property
    def list_columns(self) -> list[str]:
        return [feature.name for feature in self.ids if feature.kind == "multi_hot"]


def numbers(values: pa.Array, column: str) -> np.ndarray:
    """A column as float64, with NaN for null."""
    try:
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            values = keys.id_text(values, column)
        if values.type != pa.float64():
            values = values.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise RecSparkError(f"{column} must hold numbers. {error}.") from None
    return values.to_numpy(zero_copy_only=False)
