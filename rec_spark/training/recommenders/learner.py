"""What the two learners of recommenders share: sharded embedding tables under a network that every rank copies."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardingPlan

from rec_spark import storage
from rec_spark.bundle.code import stored_class
from rec_spark.bundle.manifest import MANIFEST, Weights
from rec_spark.config.train import ExportType
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.encoder import shared_encoder
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.features.vectors import VectorStore
from rec_spark.metrics.definitions import Metric
from rec_spark.models.network import Embeddings, Network, build_network, tables_with_weights
from rec_spark.models.unpooled import assemble
from rec_spark.readers.batches import Batch, read_batches
from rec_spark.readers.parquet import choose_reader
from rec_spark.readers.plan import assign_in_order
from rec_spark.tasks import task_for
from rec_spark.tasks.task import POSITION_COLUMN
from rec_spark.terminal import table_text
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed, Submit
from rec_spark.training.recommenders.input_pipeline import InputPipeline, LazyEmbeddings, OverlappedInputPipeline
from rec_spark.training.recommenders.kernels import gpu_fault
from rec_spark.training.recommenders.sharding import plan_tables
from rec_spark.training.recommenders.tables import (
    initialize_tables,
    require_same_shapes,
    tables_to_start,
    warm_start_tables,
)
from rec_spark.training.recommenders.tensor_batch import Collator, IdDropout, TensorBatch
from rec_spark.training.shards import ShardedTables
from rec_spark.training.strategy import TorchRecStrategy


class RecommenderLearner(Learner):
    network: Network

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.features = FittedFeatures.read(storage.join(job.features, FILE_NAME))
        self.network = build_network(job.model, self.features, network_type=stored_class(job.model["type"], job.code))
        has_lists = bool(job.label.list_length)
        self.task = task_for(self.network.options.loss, has_lists=has_lists, labels=self.features.labels)
        self.column_types = self.task.target_columns(weighted=job.label.weighted) | layout.column_types(self.features)
        if self.features.positions:
            self.column_types[POSITION_COLUMN] = "float32"
        self.batch_size = max(round(job.train.batch_size / job.label.rows_per_stored_row), 1)
        self.sharded_tables: ShardedTables | None = None
        """None until `initialize`, and for a network that has no tables."""
        self._tables = [table for table in self.network.tables.values() if table.has_rows]
        self._multi_hot_tables = {
            index: table.name
            for index, table in enumerate(self._tables)
            if self.features.ids[table.position].kind == "multi_hot" and table.lookup == "pooled"
        }
        self._unpooled = [table for table in self.network.tables.values() if table.lookup != "pooled"]
        self._vector_stores = {
            position: VectorStore(storage.local_copy(job.features), position, feature)
            for position, feature in enumerate(self.features.ids)
            if feature.kind == "vector"
        }
        self._learning_rate_factor = 1.0
        self.collections = nn.ModuleDict()

    def strategy(self, **ddp_options: Any) -> TorchRecStrategy:
        return TorchRecStrategy(planner=self.sharding_plan, bfloat16_exchange=True, **ddp_options)

    def configure(self, device: torch.device, hardware: Hardware) -> None:
        super().configure(device, hardware)
        if self._tables:
            if device.type == "cuda" and (fault := gpu_fault(device)):
                raise RecSparkError(str(fault))
            tables, train = self.network.tables, self.job.train
            is_uneven = hardware.ranks > 1 and layout.bag_columns(self.features)
            sample = self._sample_batch().columns if is_uneven and dist.get_rank() == 0 else None
            self._table_plan = plan_tables(tables, train, hardware, sample=sample, is_collective=True)
            # The strategy replaces these with their sharded forms.
            self.collections = self._table_plan.collections

    def _sample_batch(self) -> Batch:
        largest_group = max(self.job.training_rows, key=lambda group: group.rows)
        rows = assign_in_order([largest_group], ranks=1, batch_size=self.batch_size)
        return next(read_batches(rows, rank=0, types=self.column_types, reader=choose_reader("arrow")))

    def sharding_plan(self, root: nn.Module) -> ShardingPlan:
        """Return the plan that `configure` made, under the paths that the collections have within `root`."""
        (path,) = (path for path, module in root.named_modules() if module is self.collections)
        return ShardingPlan({f"{path}.{name}": self._table_plan.shardings for name in self.collections})

    def initialize(self) -> None:
        if self._tables:
            self.sharded_tables = ShardedTables(*self.collections.values())
            row_count = sum(group.rows for group in self.job.training_rows) * self.job.label.rows_per_stored_row
            initialize_tables(self.sharded_tables, tables_to_start(self.network, row_count), seed=self.job.train.seed)
        if self.job.warm_start:
            require_same_shapes(self.network, self.job.warm_start)
            super().load(self.job.warm_start)
            if self.sharded_tables:
                warm_start_tables(self.sharded_tables, self.job.warm_start, self._reused_rows())
        self._input_pipeline = InputPipeline(self.collections, self.device)
        if self._tables and self.device.type == "cuda" and self.job.train.overlap:
            self._input_pipeline = OverlappedInputPipeline(self.collections, self.device)

    def _reused_rows(self) -> dict[str, np.ndarray]:
        tables = [table for table in self._tables if self.features.ids[table.position].turnover and not table.shares]
        return {
            table.name: shared_encoder(self.job.features).vocabulary.new_indices(table.position) for table in tables
        }

    def reports(self) -> dict[str, str]:
        reports = {"model_summary.txt": _summary(self.network)}
        if self._tables:
            reports["sharding_plan.txt"] = self._table_plan.describe()
        return reports

    def collate(self, batch: Batch, *, seed: Seed | None) -> TensorBatch:
        train, columns = self.job.train, dict(batch.columns)
        for position, store in self._vector_stores.items():
            columns[layout.vectors_column(position)] = store.gather(columns[layout.ids_column(position)])
        dropout = None
        if seed is not None and (train.id_dropout or train.item_dropout):
            sides = self.network.options.retrieval_sides()
            item_table = self.network.main_table(sides.candidate[0]) if sides else None
            dropout = IdDropout(train.id_dropout, seed, item_table, train.item_dropout)
        return self._collator.collate(Batch(columns, batch.lengths), dropout)

    @cached_property
    def _collator(self) -> Collator:
        tables = list(self.network.tables.values())
        return Collator(self.features, tables, device=self.device, label_columns=self.task.label_columns)

    def feed(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        return self._input_pipeline.prefetch(batches)

    def embed(self, inputs: TensorBatch) -> Embeddings:
        """Start to look up each table's rows, [B, D]. They are awaited when the network first reads any."""
        return LazyEmbeddings(partial(self._assemble, self._input_pipeline.look_up(inputs), inputs))

    def before_backward(self) -> None:
        self._input_pipeline.send_next_ids()

    def _assemble(self, looked_up: Embeddings, inputs: TensorBatch) -> dict[str, torch.Tensor]:
        """The tables sum a row's ids, so multi-hot features are averaged here."""
        embeddings = dict(looked_up)
        for table in self._unpooled:
            embeddings |= assemble(self.network, table, looked_up.get(table.name), inputs.tensors, inputs.row_count)
        for index, name in self._multi_hot_tables.items():
            embeddings[name] = embeddings[name] / inputs.tensors["id_counts"][index, : inputs.row_count, None]
        return embeddings

    def standard_error(self, metric: Metric, value: float) -> float:
        """A row's loss varies by about the mean loss, and a score from 0 to 1 by its distance from the nearer end."""
        deviation = min(value, 1 - value) if metric.higher_is_better else value
        return deviation / sum(group.rows for group in self.job.query_rows or self.job.validation_rows) ** 0.5

    def scale_table_learning_rate(self, factor: float) -> None:
        if self.sharded_tables and factor != self._learning_rate_factor:
            self._learning_rate_factor = factor
            self.sharded_tables.set_learning_rate(self.job.train.embedding_learning_rate * factor)

    def save_shards(self, folder: str, *, export: ExportType | None, submit: Submit) -> None:
        if self.sharded_tables:
            self.sharded_tables.save(folder, export=export, submit=submit)

    def manifest(self, *, step: int, export: ExportType | None) -> Weights:
        return Weights(
            model=self.job.model,
            step=step,
            kind=export or "float32",
            tables=self.sharded_tables.tiles if self.sharded_tables else {},
            has_accumulators=self.job.train.embedding_optimizer != "sgd",
        )

    def load(self, folder: str) -> None:
        super().load(folder)
        if self.sharded_tables:
            stored = Weights.read(storage.join(folder, MANIFEST))
            self.sharded_tables.load(folder, stored.tables, with_accumulators=stored.has_accumulators)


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
