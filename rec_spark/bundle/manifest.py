"""The folders of a trained model. A folder of weights is complete only when it has its manifest, written last."""

from collections.abc import Mapping, Sequence
from typing import Any

from rec_spark.config.model import PORTFOLIO_TYPES, UNTRAINED_FORECASTERS
from rec_spark.config.train import ExportType
from rec_spark.migrations.registered_models import upgraded_folder_names
from rec_spark.records import Document, Record

MANIFEST = "manifest.json"
DENSE = "dense.safetensors"


class Bundle(Record):
    """The folders of one trained model."""

    features: str
    weights: str
    code: str | None = None
    """The source code, if the model's class is a user's own."""
    items: str | None = None
    """A retriever's catalogue of item vectors."""
    selection: str | None = None
    """What validation chose: the members beside the network and their blend, and a forecaster's calibration."""
    other_models: tuple[str, ...] = ()
    """The weights of the models that were trained beside this one, and did less well."""
    retrievers: tuple["Bundle", ...] = ()
    """The retrievers that propose a two-stage model's candidates."""
    proposals: str | None = None
    """What its other sources know of the items."""
    carried: str | None = None
    """A keyed store of side tables and of the past."""
    state: str | None = None
    """The state that a portfolio reads."""
    choices: str | None = None
    """For one command, a keyed store of the only items that it may list."""

    def folders(self) -> dict[str, str]:
        """Return the folders by their names among a registered model's artifacts."""
        folders = self.model_dump(exclude={"other_models", "retrievers"}, exclude_none=True)
        folders |= {f"other_model{number}": folder for number, folder in enumerate(self.other_models)}
        for number, retriever in enumerate(self.retrievers):
            folders |= {f"retriever{number}_{name}": folder for name, folder in retriever.folders().items()}
        return folders

    @classmethod
    def of(cls, folders: Mapping[str, str]) -> "Bundle":
        """Build a bundle from a registered model's artifacts. This is the inverse of `folders`."""
        folders = upgraded_folder_names(folders)
        other_models = tuple(folder for name, folder in sorted(folders.items()) if name.startswith("other_model"))
        named = {name: folder for name, folder in folders.items() if name in cls.model_fields}
        retrievers: list[Bundle] = []
        while (prefix := f"retriever{len(retrievers)}_") + "weights" in folders:
            own = {name.removeprefix(prefix): folder for name, folder in folders.items() if name.startswith(prefix)}
            retrievers.append(cls.of(own))
        return cls.model_validate({**named, "other_models": other_models, "retrievers": tuple(retrievers)})


class FirstStage(Record):
    """The folders from which candidates are proposed."""

    proposals: str
    retrievers: tuple[Bundle, ...]
    carried: str | None = None
    """Where rules find the items' columns."""


class Tile(Record):
    """A rectangle of an embedding table that is stored in one file: its first row and column, and its size."""

    row: int
    column: int
    rows: int
    width: int

    def file(self, table: str, content: str = "weights") -> str:
        return f"tiles/{table}-{self.row}-{self.column}.{content}.npy"


def table_shape(tiles: Sequence[Tile]) -> tuple[int, int]:
    return max(tile.row + tile.rows for tile in tiles), max(tile.column + tile.width for tile in tiles)


class Weights(Document):
    """The manifest of a folder of weights. An exported model and a checkpoint are both such folders."""

    model: dict[str, Any]
    """The `model` section, with every default filled in."""
    step: int
    kind: ExportType = "float32"
    tables: dict[str, tuple[Tile, ...]] = {}
    has_accumulators: bool = False
    """Whether Adagrad's accumulators are stored beside the tiles. An export keeps one per row, for a warm start."""

    @property
    def has_network(self) -> bool:
        """False for a model whose other members are all that it uses."""
        return self.model["type"] not in (*PORTFOLIO_TYPES, *UNTRAINED_FORECASTERS)
