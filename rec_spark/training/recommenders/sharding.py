"""Planning where each embedding table goes, with TorchRec's planner. This needs no process group or GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from rec_spark.bundle.manifest import Tile
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.models.network import Table, tables_with_weights
from rec_spark.terminal import table_text
from rec_spark.training.hosts import Hardware
from rec_spark.training.shards import tile_of

# The share of each rank's memory that is left for the dense layers, their activations and the reader.
RESERVED = 0.15
_OPTIMIZERS = {"rowwise_adagrad": RowWiseAdagrad, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


@dataclass(frozen=True)
class TablePlan:
    """Embedding tables on the meta device, and how each is to be sharded."""

    tables: dict[str, Table]
    collection: EmbeddingBagCollection
    shardings: EmbeddingModuleShardingPlan
    train: Train
    hardware: Hardware

    def tiles(self, table: str) -> list[tuple[int, Tile]]:
        """Return the rank and the tile of each of a table's shards that has any rows."""
        shards = self.shardings[table].sharding_spec.shards
        return [(shard.placement.rank(), tile_of(shard)) for shard in shards if shard.shard_sizes[0]]

    def describe(self) -> str:
        rank_count = self.hardware.ranks
        bytes_by_memory = {"GPU": [0] * rank_count, "host": [0] * rank_count}
        table_rows = []
        for name, table in self.tables.items():
            sharding, tiles = self.shardings[name], self.tiles(name)
            memory = "GPU" if self.hardware.gpu_memory and sharding.compute_kernel == "fused" else "host"
            sizes = [self.train.table_bytes(tile.rows, tile.width) for _, tile in tiles]
            for (rank, _), size in zip(tiles, sizes, strict=True):
                bytes_by_memory[memory][rank] += size
            ranks = sorted({rank for rank, _ in tiles})
            shown_ranks = "all" if len(ranks) == rank_count > 2 else " ".join(map(str, ranks))
            gigabytes = sum(sizes) / 1e9
            table_rows.append(
                (table.feature, table.rows, table.width, gigabytes, sharding.sharding_type, memory, shown_ranks)
            )
        rank_rows = [
            (rank, bytes_by_memory["GPU"][rank] / 1e9, bytes_by_memory["host"][rank] / 1e9)
            for rank in range(rank_count)
        ]
        by_table = table_text(("feature", "rows", "width", "GB", "sharding", "memory", "ranks"), table_rows)
        return by_table + table_text(("rank", "GB on its GPU", "GB on its host"), rank_rows)


def plan_tables(tables: dict[str, Table], train: Train, hardware: Hardware) -> TablePlan:
    """Plan the tables. Every rank does so, and since the planner is deterministic they agree."""
    features = {
        name: [table.name for table in tables.values() if name in (table.name, table.shares)] for name in tables
    }
    tables = tables_with_weights(tables)
    configs = [
        # Each shard is initialized where it lives, by `initialize_tables`.
        EmbeddingBagConfig(
            table.rows, table.width, name=name, feature_names=features[name], init_fn=lambda weight: weight
        )
        for name, table in tables.items()
    ]
    collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
    module = nn.ModuleDict({"collection": collection})
    settings = {"lr": train.embedding_learning_rate}
    if train.embedding_optimizer != "sgd":
        settings["eps"] = train.embedding_epsilon / (train.batch_size * hardware.ranks)
    apply_optimizer_in_backward(_OPTIMIZERS[train.embedding_optimizer], module.parameters(), settings)

    plan = _plan(module, tables.values(), train, hardware, memory_is_tight=False)
    if plan is None:
        plan = _plan(module, tables.values(), train, hardware, memory_is_tight=True)
    if plan is None:
        needed = sum(train.table_bytes(table.rows, table.width) for table in tables.values())
        memory = hardware.gpu_memory or hardware.host_memory
        raise RecSparkError(
            f"The tables do not fit: with their optimizer they need {needed / 1e9:,.1f} GB, and each of "
            f"{hardware.ranks} rank(s) can give {memory * (1 - RESERVED) / 1e9:,.1f} GB under this train.sharding. "
            "Add ranks, or shrink the tables with `dim`, `min_count`, `max_size` or `hash_buckets`."
        )
    shardings = plan.plan["collection"]
    if hardware.gpu_memory and hardware.gpu_numbers:
        _use_local_gpu_numbers(shardings, hardware)
    return TablePlan(tables, collection, shardings, train, hardware)


def _plan(
    module: nn.Module, tables: Iterable[Table], train: Train, hardware: Hardware, *, memory_is_tight: bool
) -> ShardingPlan | None:
    planner = EmbeddingShardingPlanner(
        topology=Topology(
            world_size=hardware.ranks,
            local_world_size=hardware.ranks_per_host,
            compute_device="cuda" if hardware.gpu_memory else "cpu",
            hbm_cap=hardware.gpu_memory or None,
            ddr_cap=hardware.host_memory if hardware.gpu_memory else int(hardware.host_memory * (1 - RESERVED)),
        ),
        batch_size=train.batch_size,
        constraints={
            table.name: _constraints(table, train, hardware, memory_is_tight=memory_is_tight) for table in tables
        },
        storage_reservation=FixedPercentageStorageReservation(RESERVED),
        stats=[],
    )
    try:
        return planner.plan(module, [EmbeddingBagCollectionSharder()])
    except PlannerError:
        return None


def _constraints(table: Table, train: Train, hardware: Hardware, *, memory_is_tight: bool) -> ParameterConstraints:
    """Return what the planner may do with a table. The slow kinds of sharding are allowed only if memory is tight.

    `data_parallel` is never allowed, since the fused optimizer does not update such tables.
    """
    choice, on_gpu = train.sharding_of(table.feature), bool(hardware.gpu_memory)
    if choice in ("row_wise", "host_memory") and not on_gpu:
        raise RecSparkError(f"train.sharding is {choice}, which TorchRec offers only on CUDA. Use column_wise on CPUs.")
    sharding_types: list[str] = [choice]
    if choice in ("auto", "host_memory"):
        sharding_types = ["table_wise"]
        if on_gpu:
            sharding_types.append("row_wise")
        if memory_is_tight:
            sharding_types.append("column_wise")
    kernels = ["fused_uvm"] if choice == "host_memory" else ["fused"]
    if choice == "auto" and on_gpu and memory_is_tight:
        kernels.append("fused_uvm")
    # Column-wise shards have equal widths that are multiples of 4, and there are at most as many as ranks.
    shard_widths = [width for width in range(4, table.width + 1, 4) if table.width % width == 0]
    narrowest = next(width for width in shard_widths if width * hardware.ranks >= table.width)
    return ParameterConstraints(sharding_types=sharding_types, compute_kernels=kernels, min_partition=narrowest)


def _use_local_gpu_numbers(shardings: EmbeddingModuleShardingPlan, hardware: Hardware) -> None:
    """The planner numbers a host's GPUs by rank, but an executor's task sees only its own, as number 0."""
    for sharding in shardings.values():
        for shard in sharding.sharding_spec.shards:
            rank = shard.placement.rank()
            shard.placement = type(shard.placement)(f"rank:{rank}/cuda:{hardware.gpu_numbers[rank]}")
