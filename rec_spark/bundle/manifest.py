"""A folder of weights. It counts only once its manifest, which is written last, is there."""

from typing import Any

from rec_spark.config.train import ExportType
from rec_spark.records import Document, Record

MANIFEST, DENSE = "manifest.json", "dense.safetensors"


class Bundle(Record):
    """The folders of one trained model."""

    features: str
    weights: str
    code: str | None = None
    """Where the model's class is a user's own."""


class Tile(Record):
    """Where a rectangle lies in its table."""

    row: int
    column: int
    rows: int
    width: int

    def file(self, table: str, content: str = "weights") -> str:
        return f"tiles/{table}-{self.row}-{self.column}.{content}.npy"


class Weights(Document):
    """What a folder of weights holds. An exported model and a checkpoint are both such folders."""

    model: dict[str, Any]
    """The `model` section, with every default filled in."""
    step: int
    kind: ExportType
    tables: dict[str, tuple[Tile, ...]]
