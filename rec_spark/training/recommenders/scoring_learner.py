"""A recommender in training: sharded tables under a network that every rank has a copy of."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.bundle.code import stored_class
from rec_spark.bundle.manifest import DENSE, MANIFEST, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.config.train import ExportType
from rec_spark.errors import RecSparkError, listing
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.models.network import Embeddings, Network, build_network, tables_with_weights
from rec_spark.readers.batches import Batch
from rec_spark.tasks.losses import Lists, summed_loss
from rec_spark.terminal import table_text
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed
from rec_spark.training.recommenders.input_pipeline import InputPipeline, TensorBatch, drop_ids, to_tensors
from rec_spark.training.recommenders.sharding import plan_tables
from rec_spark.training.recommenders.tables import ShardedTables

_TARGETS = {"labels", "lists", "weights"}


class ScoringLearner(Learner):
    network: Network

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.features = FittedFeatures.read(storage.join(job.features, FILE_NAME))
        self.column_types = layout.column_types(self.features, weighted=job.label.weighted)
        self.batch_size = max(round(job.train.batch_size / (job.label.list_length or 1)), 1)
        self.metrics = job.label.metrics()
        self.network = build_network(job.model, self.features, network_type=stored_class(job.model["type"], job.code))
        self.tables: ShardedTables | None = None
        self._order = list(self.network.tables.values())
        self._multi_hot = [
            (number, table.name)
            for number, table in enumerate(self._order)
            if self.features.ids[table.position].kind == "multi_hot"
        ]

    def build(self, device: torch.device, hardware: Hardware) -> dict[str, str]:
        super().build(device, hardware)
        reports = {"model_summary.txt": _summary(self.network)}
        if self.network.tables:
            self.tables = ShardedTables(plan_tables(self.network.tables, self.job.train, hardware), device)
            self.tables.initialize(self.job.train.seed)
            reports["sharding_plan.txt"] = self.tables.layout.describe()
        if self.job.warm_start:
            _require_same_shapes(self.network, self.job.warm_start)
            super().load(self.job.warm_start)
            if self.tables:
                self.tables.continue_from(self.job.warm_start)
        self._feed = InputPipeline(self.tables and self.tables.bags, list(self.network.tables), device)
        return reports

    def collate(self, batch: Batch, *, seed: Seed | None) -> TensorBatch:
        if seed is not None and self.job.train.id_dropout:
            batch = drop_ids(batch, self.features, share=self.job.train.id_dropout, seed=seed)
        if self.device.type == "cuda":
            # Pinning in this thread would otherwise open a context on GPU 0.
            torch.cuda.set_device(self.device)
        return to_tensors(batch, self.features, self._order, pin=self.device.type == "cuda")

    def feed(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        return self._feed(batches)

    def embed(self, inputs: TensorBatch) -> Embeddings:
        embeddings = self._feed.look_up(inputs)
        for number, name in self._multi_hot:
            embeddings[name] = embeddings[name] / inputs.tensors["lengths"][number, :, None]
        return embeddings

    def forward(self, inputs: TensorBatch) -> Tensor:
        """-> logits [B]."""
        network = self.synchronized if self.training else self.network
        return network(self.embed(inputs), inputs.tensors["numeric"]).float()

    def summed_loss(self, inputs: TensorBatch) -> Tensor:
        scores, tensors, label, options = self(inputs), inputs.tensors, self.job.label, self.network.options
        weights, lists = tensors.get("weights"), None
        if label.list_length:
            lists = Lists.of(tensors["lists"], rows=inputs.rows, pairs=inputs.pairs)
            if options.list_weight == "rows":
                sizes = lists.lengths[lists.owner] / label.list_length
                weights = sizes if weights is None else weights * sizes
        return summed_loss(options.loss, scores, tensors["labels"], weights=weights, lists=lists, top_label=label.top)

    def measure(self, inputs: TensorBatch, totals: np.ndarray) -> None:
        scores = self(inputs)
        arrays = {name: inputs.tensors[name].cpu().numpy() for name in inputs.tensors.keys() & _TARGETS}
        self.job.label.metrics().add(
            totals, scores.cpu().numpy(), arrays["labels"], arrays.get("lists"), arrays.get("weights")
        )

    def scale_own_rates(self, factor: float) -> None:
        if self.tables:
            self.tables.set_learning_rate(self.job.train.embedding_learning_rate * factor)

    def save_own(self, folder: str, *, export: ExportType | None) -> None:
        if self.tables:
            self.tables.save(folder, export=export)

    def manifest(self, *, step: int, export: ExportType | None) -> Weights:
        return Weights(
            model=self.job.model,
            step=step,
            kind=export or "float32",
            tables=self.tables.tiles if self.tables else {},
            has_accumulators=self.job.train.embedding_optimizer != "sgd",
        )

    def load(self, folder: str) -> None:
        super().load(folder)
        if self.tables:
            self.tables.load(folder, Weights.read(storage.join(folder, MANIFEST)))


def _require_same_shapes(network: Network, folder: str) -> None:
    """Refuse a warm start from weights that do not fit, as when a user's class was edited and its options were not."""
    earlier = {name: tuple(tensor.shape) for name, tensor in read_tensors(storage.join(folder, DENSE)).items()}
    current = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    for name, tiles in Weights.read(storage.join(folder, MANIFEST)).tables.items():
        earlier[name] = (max(tile.row + tile.rows for tile in tiles), max(tile.column + tile.width for tile in tiles))
    for name, table in tables_with_weights(network.tables).items():
        # A table may have gained rows for new ids.
        current[name] = (min(table.rows, earlier[name][0]) if name in earlier else table.rows, table.width)
    if changed := [name for name in earlier | current if earlier.get(name) != current.get(name)]:
        raise RecSparkError(
            f"train.init_from names a model of another architecture: the weights {listing(changed)} are new, gone or "
            "of another shape. To start cold, run once with --set train.init_from=null."
        )


def _summary(network: Network) -> str:
    rows: list[tuple[str, str, int]] = [
        (name, " x ".join(map(str, parameter.shape)), parameter.numel())
        for name, parameter in network.named_parameters()
        if parameter.numel() and not name.endswith(".bias")
    ]
    tables = tables_with_weights(network.tables).values()
    rows.append(("all dense layers", "", sum(parameter.numel() for parameter in network.parameters())))
    rows.append((f"{len(tables)} tables", "", sum(table.rows * table.width for table in tables)))
    return table_text((type(network).__name__, "shape", "parameters"), rows)
