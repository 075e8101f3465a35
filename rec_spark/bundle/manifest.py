"""A folder of weights. It counts only once its manifest, which is written last, is there."""

from collections.abc import Mapping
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
    items: str | None = None
    """A two-tower model's catalogue, as vectors."""
    other_models: tuple[str, ...] = ()
    """The weights of the models that were trained beside this one, and did less well."""

    def folders(self) -> dict[str, str]:
        """By the names that they have among a registered model's artifacts."""
        other_models = {f"rival{number}": folder for number, folder in enumerate(self.other_models)}
        return self.model_dump(exclude={"other_models"}, exclude_none=True) | other_models

    @classmethod
    def of(cls, folders: Mapping[str, str]) -> "Bundle":
        other_models = tuple(folder for name, folder in sorted(folders.items()) if name.startswith("rival"))
        named = {name: folder for name, folder in folders.items() if name in cls.model_fields}
        return cls.model_validate({**named, "other_models": other_models})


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
    kind: ExportType = "float32"
    tables: dict[str, tuple[Tile, ...]] = {}
    has_accumulators: bool = False
    """Whether Adagrad's state lies beside the tiles. An export keeps one number a row of it, for a warm start."""
