"""Planning where each embedding table goes, with TorchRec's planner. This needs no process group or GPU."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import EmbeddingModuleShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from rec_spark.bundle.manifest import Tile
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.layout import Encoded
from rec_spark.models.network import Table, tables_with_weights
from rec_spark.terminal import table_text
from rec_spark.training.hosts import Hardware, from_rank_0
from rec_spark.training.recommenders.tensor_batch import POOLED, collections_of
from rec_spark.training.shards import tile_of

# The share of each rank's memory that is left for the dense layers, their activations and the reader.
RESERVED = 0.15
# On a host with GPUs, the share of its own memory that is left for Spark's JVM, the readers and their pinned batches.
RESERVED_BESIDE_GPUS = 0.3
# FBGEMM gives each row a warp of 32 threads, so narrower shards leave more of a GPU idle than spreading them gains.
_NARROWEST_SPREAD_SHARD = 32
_OPTIMIZERS = {"rowwise_adagrad": RowWiseAdagrad, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


@dataclass(frozen=True)
class TablePlan:
    """Embedding tables on the meta device, and how each is to be sharded."""

    tables: dict[str, Table]
    collections: nn.ModuleDict
    shardings: EmbeddingModuleShardingPlan
    train: Train
    hardware: Hardware

    def tiles(self, table: str) -> list[tuple[int, Tile]]:
        """Return the rank and the tile of each of a table's shards that has any rows."""
        shards = self.shardings[table].sharding_spec.shards
        return [(shard.placement.rank(), tile_of(shard)) for shard in shards if shard.shard_sizes[0]]

    def bytes_by_rank(self) -> tuple[list[int], list[int]]:
        """Return the bytes that each rank's shards take on its GPU, and those that they take on its host."""
        on_gpu, on_host = [0] * self.hardware.ranks, [0] * self.hardware.ranks
        for name in self.tables:
            for rank, tile in self.tiles(name):
                size = self.train.table_bytes(tile.rows, tile.width)
                gpu_size = size if self._is_on_gpu(name) else 0
                if self.hardware.gpu_memory and not gpu_size and self.train.embedding_optimizer == "rowwise_adagrad":
                    # FBGEMM keeps a row-wise state on the GPU wherever the table is, which the planner does not know.
                    gpu_size = self.train.table_bytes(tile.rows, 0)
                on_gpu[rank] += gpu_size
                on_host[rank] += size - gpu_size
        return on_gpu, on_host

    def describe(self) -> str:
        table_rows = []
        for name, table in self.tables.items():
            tiles = self.tiles(name)
            ranks = sorted({rank for rank, _ in tiles})
            shown_ranks = "all" if len(ranks) == self.hardware.ranks > 2 else " ".join(map(str, ranks))
            gigabytes = sum(self.train.table_bytes(tile.rows, tile.width) for _, tile in tiles) / 1e9
            sharding_type, memory = self.shardings[name].sharding_type, "GPU" if self._is_on_gpu(name) else "host"
            table_rows.append((table.feature, table.rows, table.width, gigabytes, sharding_type, memory, shown_ranks))
        sizes = zip(*self.bytes_by_rank(), strict=True)
        rank_rows = [(rank, on_gpu / 1e9, on_host / 1e9) for rank, (on_gpu, on_host) in enumerate(sizes)]
        by_table = table_text(("feature", "rows", "width", "GB", "sharding", "memory", "ranks"), table_rows)
        return by_table + table_text(("rank", "GB on its GPU", "GB on its host"), rank_rows)

    def _is_on_gpu(self, table: str) -> bool:
        return bool(self.hardware.gpu_memory) and self.shardings[table].compute_kernel == "fused"


class _Freedom(IntEnum):
    """What the planner may do with a table whose sharding is `auto`. It gets the least with which the tables fit."""

    # On GPUs that outnumber the wide tables, those are spread by columns even so.
    WHOLE = 0
    BY_COLUMNS = 1
    # Ids are numbered by frequency, so the first rank of a row-wise table gets most of its lookups.
    BY_ROWS = 2
    IN_HOST_MEMORY = 3


class _Load(NamedTuple):
    """What one rank asks of a table in a step."""

    bags: int
    ids: int


def plan_tables(
    tables: dict[str, Table],
    train: Train,
    hardware: Hardware,
    *,
    sample: Encoded | None = None,
    is_collective: bool = False,
) -> TablePlan:
    """Plan the tables for batches like `sample`. With `is_collective`, every rank calls this and gets rank 0's plan.

    Ranks that each planned could disagree, since TorchRec 1.6 breaks ties in the order of a set of strings.
    """
    groups = collections_of(tables.values())
    collections = nn.ModuleDict({name: _collection(name, [tables[each] for each in groups[name]]) for name in groups})
    loads = _loads(tables.values(), sample, train.batch_size)
    tables = tables_with_weights(tables)
    settings = {"lr": train.embedding_learning_rate}
    if train.embedding_optimizer != "sgd":
        settings["eps"] = train.embedding_epsilon / (train.batch_size * hardware.ranks)
    apply_optimizer_in_backward(_OPTIMIZERS[train.embedding_optimizer], collections.parameters(), settings)

    def choose_shardings() -> EmbeddingModuleShardingPlan:
        usable_gpu_memory = hardware.gpu_memory * (1 - RESERVED)
        for freedom in _Freedom:
            gpu_memory = hardware.gpu_memory
            if freedom == _Freedom.IN_HOST_MEMORY and train.embedding_optimizer == "rowwise_adagrad":
                state_bytes = sum(train.table_bytes(table.rows, 0) for table in tables.values())
                gpu_memory = max(gpu_memory - int(state_bytes / (1 - RESERVED)), gpu_memory // 10)
            shardings = _plan(collections, tables, loads, train, replace(hardware, gpu_memory=gpu_memory), freedom)
            if shardings is not None:
                on_gpu, _ = TablePlan(tables, collections, shardings, train, hardware).bytes_by_rank()
                if max(on_gpu) <= usable_gpu_memory:
                    return shardings
        needed = sum(train.table_bytes(table.rows, table.width) for table in tables.values())
        usable_memory = usable_gpu_memory or hardware.host_memory * (1 - RESERVED)
        raise RecSparkError(
            f"The tables do not fit: with their optimizer they need {needed / 1e9:,.1f} GB, and each of "
            f"{hardware.ranks} rank(s) can give {usable_memory / 1e9:,.1f} GB under this train.sharding. "
            "Add ranks, or shrink the tables with `dim`, `min_count`, `max_size` or `hash_buckets`."
        )

    shardings = from_rank_0(choose_shardings) if is_collective else choose_shardings()
    if hardware.gpu_memory and hardware.gpu_numbers:
        _use_local_gpu_numbers(shardings, hardware)
    return TablePlan(tables, collections, shardings, train, hardware)


def _collection(name: str, tables: list[Table]) -> EmbeddingBagCollection:
    keys: dict[str, list[str]] = {}
    for table in tables if name == POOLED else tables[:1]:
        keys.setdefault(table.shares or table.name, []).append(table.name)
    configs = [
        # Each shard is initialized where it lives, by `initialize_tables`.
        EmbeddingBagConfig(
            table.rows, table.width, name=table.name, feature_names=keys[table.name], init_fn=lambda weight: weight
        )
        for table in tables
        if not table.shares
    ]
    return EmbeddingBagCollection(configs, device=torch.device("meta"))


def _loads(tables: Iterable[Table], sample: Encoded | None, batch_size: int) -> dict[str, _Load]:
    """Add up the lookups of all the features that share each table. With no sample, each has one id in a row."""
    loads: dict[str, _Load] = {}
    for table in filter(lambda table: table.has_rows, tables):
        bag_count = id_count = batch_size
        if sample is not None:
            ids = sample[layout.ids_column(table.position)]
            bag_count, id_count = len(sample.get(layout.lengths_column(table.position), ids)), len(ids)
            if table.lookup != "pooled":
                bag_count = id_count = len(np.unique(ids))
        others = loads.get(table.shares or table.name, _Load(0, 0))
        loads[table.shares or table.name] = _Load(others.bags + bag_count, others.ids + id_count)
    return loads


def _plan(
    module: nn.Module,
    tables: Mapping[str, Table],
    loads: Mapping[str, _Load],
    train: Train,
    hardware: Hardware,
    freedom: _Freedom,
) -> EmbeddingModuleShardingPlan | None:
    wide_count = sum(table.width >= 2 * _NARROWEST_SPREAD_SHARD for table in tables.values())
    spread = hardware.ranks // max(wide_count, 1) if hardware.gpu_memory and freedom == _Freedom.WHOLE else 1
    reserved_on_host = RESERVED_BESIDE_GPUS if hardware.gpu_memory else RESERVED
    planner = EmbeddingShardingPlanner(
        topology=Topology(
            world_size=hardware.ranks,
            local_world_size=hardware.ranks_per_host,
            compute_device="cuda" if hardware.gpu_memory else "cpu",
            hbm_cap=hardware.gpu_memory or None,
            ddr_cap=int(hardware.host_memory * (1 - reserved_on_host)),
        ),
        batch_size=train.batch_size,
        constraints={
            name: _constraints(tables[name], loads[name], train, hardware, freedom, spread) for name in tables
        },
        storage_reservation=FixedPercentageStorageReservation(RESERVED),
        stats=[],
    )
    try:
        plans = planner.plan(module, [EmbeddingBagCollectionSharder()]).plan.values()
    except PlannerError:
        return None
    return EmbeddingModuleShardingPlan({table: sharding for plan in plans for table, sharding in plan.items()})


def _constraints(
    table: Table, load: _Load, train: Train, hardware: Hardware, freedom: _Freedom, spread: int
) -> ParameterConstraints:
    """Return what the planner may do with a table. `spread` is the number of GPUs that there are for each wide one.

    `data_parallel` is never allowed, since the fused optimizer does not update such tables.
    """
    choice, on_gpu = train.sharding_of(table.feature), bool(hardware.gpu_memory)
    if choice in ("row_wise", "host_memory") and not on_gpu:
        raise RecSparkError(f"train.sharding is {choice}, which TorchRec offers only on CUDA. Use column_wise on CPUs.")
    sharding_types: list[str] = [choice]
    if choice in ("auto", "host_memory"):
        sharding_types = ["table_wise"]
        if freedom >= _Freedom.BY_COLUMNS and hardware.ranks > 1:
            sharding_types.append("column_wise")
        if freedom >= _Freedom.BY_ROWS and hardware.ranks > 1 and on_gpu:
            sharding_types.append("row_wise")
    kernels = ["fused_uvm"] if choice == "host_memory" else ["fused"]
    if choice == "auto" and on_gpu and freedom >= _Freedom.IN_HOST_MEMORY:
        kernels.append("fused_uvm")
    # Column-wise shards have equal widths that are multiples of 4, and there are at most as many as ranks.
    shard_widths = [width for width in range(4, table.width + 1, 4) if table.width % width == 0]
    narrowest = next(width for width in shard_widths if width * hardware.ranks >= table.width)
    least_spread_width = max(table.width / max(spread, 1), _NARROWEST_SPREAD_SHARD)
    if choice == "auto" and (spread_widths := [width for width in shard_widths[:-1] if width >= least_spread_width]):
        # Given the choice, the planner would break ties differently in each run, and the first weights with them.
        sharding_types, narrowest = ["column_wise"], spread_widths[0]
    return ParameterConstraints(
        sharding_types=sharding_types,
        compute_kernels=kernels,
        min_partition=narrowest,
        pooling_factors=[load.ids / load.bags],
        batch_sizes=[load.bags],
    )


def _use_local_gpu_numbers(shardings: EmbeddingModuleShardingPlan, hardware: Hardware) -> None:
    """The planner numbers a host's GPUs by rank, but an executor's task sees only its own, as number 0."""
    for sharding in shardings.values():
        for shard in sharding.sharding_spec.shards:
            rank = shard.placement.rank()
            shard.placement = type(shard.placement)(f"rank:{rank}/cuda:{hardware.gpu_numbers[rank]}")
