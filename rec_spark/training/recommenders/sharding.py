"""Where each table goes, as TorchRec's planner decides for the given hardware. It needs no process group or GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from rec_spark.bundle.manifest import Tile
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.models.network import Table, tables_with_weights
from rec_spark.terminal import table_text
from rec_spark.training.hosts import Hardware

# The share of each rank's memory that is left for the dense layers, their activations and the reader.
RESERVED = 0.15
_OPTIMIZERS = {"rowwise_adagrad": RowWiseAdagrad, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


@dataclass(frozen=True)
class TablePlan:
    """Tables on the meta device, and the plan that shards them."""

    tables: dict[str, Table]
    module: nn.ModuleDict
    plan: ShardingPlan
    train: Train
    hardware: Hardware

    def tiles(self, table: str) -> list[tuple[int, Tile]]:
        """Each of a table's shards that has any rows, and its rank."""
        return [
            (shard.placement.rank(), tile_of(shard))
            for shard in self.plan.plan["bags"][table].sharding_spec.shards
            if shard.shard_sizes[0]
        ]

    def describe(self) -> str:
        rows, load = [], [[0, 0] for _ in range(self.hardware.ranks)]
        for name, table in self.tables.items():
            choice, tiles = self.plan.plan["bags"][name], self.tiles(name)
            in_host_memory = not self.hardware.gpu_memory or choice.compute_kernel != "fused"
            sizes = [self.train.table_bytes(tile.rows, tile.width) for _, tile in tiles]
            for (rank, _), size in zip(tiles, sizes, strict=True):
                load[rank][in_host_memory] += size
            ranks = sorted({rank for rank, _ in tiles})
            where = "all" if len(ranks) == self.hardware.ranks > 2 else " ".join(map(str, ranks))
            memory = "host" if in_host_memory else "GPU"
            rows.append((table.feature, table.rows, table.width, sum(sizes) / 1e9, choice.sharding_type, memory, where))
        by_rank = [(rank, gpu / 1e9, host / 1e9) for rank, (gpu, host) in enumerate(load)]
        return table_text(("feature", "rows", "width", "GB", "sharding", "memory", "ranks"), rows) + table_text(
            ("rank", "GB on its GPU", "GB on its host"), by_rank
        )


def tile_of(shard: "torch.distributed._shard.metadata.ShardMetadata") -> Tile:
    (row, column), (rows, width) = shard.shard_offsets, shard.shard_sizes
    return Tile(row=row, column=column, rows=rows, width=width)


def plan_tables(tables: dict[str, Table], train: Train, hardware: Hardware) -> TablePlan:
    """Plan the tables. Every rank does so, and since the planner is deterministic they agree."""
    readers = {name: [own.name for own in tables.values() if name in (own.name, own.shares)] for name in tables}
    tables = tables_with_weights(tables)
    configs = [
        # Each shard is initialized where it lives, by `ShardedTables`.
        EmbeddingBagConfig(
            table.rows, table.width, name=name, feature_names=readers[name], init_fn=lambda weight: weight
        )
        for name, table in tables.items()
    ]
    module = nn.ModuleDict({"bags": EmbeddingBagCollection(configs, device=torch.device("meta"))})
    settings = {"lr": train.embedding_learning_rate}
    if train.embedding_optimizer != "sgd":
        settings["eps"] = train.embedding_epsilon / (train.batch_size * hardware.ranks)
    apply_optimizer_in_backward(_OPTIMIZERS[train.embedding_optimizer], module.parameters(), settings)

    plan = _plan(module, tables.values(), train, hardware, tight=False) or _plan(
        module, tables.values(), train, hardware, tight=True
    )
    if plan is None:
        needed = sum(train.table_bytes(table.rows, table.width) for table in tables.values())
        memory = hardware.gpu_memory or hardware.host_memory
        raise RecSparkError(
            f"The tables do not fit: with their optimizer they need {needed / 1e9:,.1f} GB, and each of "
            f"{hardware.ranks} rank(s) can give {memory * (1 - RESERVED) / 1e9:,.1f} GB under this train.sharding. "
            "Add ranks, or shrink the tables with `dim`, `min_count`, `max_size` or `hash_buckets`."
        )
    if hardware.gpu_memory and hardware.gpu_numbers:
        _use_own_gpu_numbers(plan, hardware)
    return TablePlan(tables, module, plan, train, hardware)


def _plan(
    module: nn.Module, tables: Iterable[Table], train: Train, hardware: Hardware, *, tight: bool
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
        constraints={table.name: _constraints(table, train, hardware, tight=tight) for table in tables},
        storage_reservation=FixedPercentageStorageReservation(RESERVED),
        stats=[],
    )
    try:
        return planner.plan(module, [EmbeddingBagCollectionSharder()])
    except PlannerError:
        return None


def _constraints(table: Table, train: Train, hardware: Hardware, *, tight: bool) -> ParameterConstraints:
    """What the planner may do with a table. The slow ways are open only when memory is `tight`.

    `data_parallel` never is: the fused optimizer does not update such tables.
    """
    choice, on_gpu = train.sharding_of(table.feature), bool(hardware.gpu_memory)
    if choice in ("row_wise", "host_memory") and not on_gpu:
        raise RecSparkError(f"train.sharding is {choice}, which TorchRec offers only on CUDA. Use column_wise on CPUs.")
    kinds: list[str] = [choice]
    if choice in ("auto", "host_memory"):
        kinds = ["table_wise"] + ["row_wise"] * on_gpu + ["column_wise"] * tight
    kernels = ["fused_uvm"] if choice == "host_memory" else ["fused"]
    if choice == "auto" and on_gpu and tight:
        kernels.append("fused_uvm")
    blocks = [width for width in range(4, table.width + 1, 4) if table.width % width == 0]
    block = next(width for width in blocks if width * hardware.ranks >= table.width)
    return ParameterConstraints(sharding_types=kinds, compute_kernels=kernels, min_partition=block)


def _use_own_gpu_numbers(plan: ShardingPlan, hardware: Hardware) -> None:
    """The planner numbers a host's GPUs by rank, but an executor's task sees only its own, as number 0."""
    for choice in plan.plan["bags"].values():
        for shard in choice.sharding_spec.shards:
            rank = shard.placement.rank()
            shard.placement = type(shard.placement)(f"rank:{rank}/cuda:{hardware.gpu_numbers[rank]}")
