"""The embedding tables, sharded over the ranks. A rank only ever touches its own shards."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Tile, Weights
from rec_spark.bundle.tiles import read_into, write_tile
from rec_spark.config.train import ExportType
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.training.recommenders.sharding import TablePlan, tile_of


class ShardedTables:
    def __init__(self, layout: TablePlan, device: torch.device) -> None:
        self.layout = layout
        sharded = DistributedModelParallel(
            layout.module,
            device=device,
            plan=layout.plan,
            sharders=[EmbeddingBagCollectionSharder()],
            init_data_parallel=False,
        )
        self.bags: Any = sharded.module["bags"]
        self._rate = layout.train.embedding_learning_rate

    @property
    def tiles(self) -> dict[str, tuple[Tile, ...]]:
        """Every rank's tiles."""
        return {name: tuple(tile for _, tile in self.layout.tiles(name)) for name in self.layout.tables}

    def initialize(self, seed: int) -> None:
        for name, tile, weights, _ in self.local_shards():
            generator = torch.Generator(weights.device)
            generator.manual_seed(zlib.crc32(f"{seed} {name} {tile.row} {tile.column}".encode()))
            bound = self.layout.tables[name].init_std * 3**0.5
            weights.uniform_(-bound, bound, generator=generator)

    def set_learning_rate(self, rate: float) -> None:
        if rate != self._rate:
            self._rate = rate
            for group in self.bags.fused_optimizer.param_groups:
                group["lr"] = rate
            # A fused optimizer's step does nothing but pass its groups' rate on to the kernel.
            self.bags.fused_optimizer.step()

    def save(self, folder: str, *, export: ExportType | None) -> None:
        for name, tile, weights, accumulator in self.local_shards():
            write_tile(folder, name, tile, weights, kind=export or "float32")
            if accumulator is not None:
                state = accumulator.mean(dim=1, keepdim=True) if export else accumulator
                write_tile(folder, name, tile, state, content="accumulator")

    def load(self, folder: str, stored: Weights) -> None:
        for name, tile, weights, accumulator in self.local_shards():
            read_into(weights, tile, folder, name, stored.tables[name])
            if stored.has_accumulators and accumulator is not None:
                read_into(accumulator, tile, folder, name, stored.tables[name], content="accumulator")

    def continue_from(self, folder: str) -> None:
        """Take an exported model's rows. A new id starts as the unknown id, which is how that model scored it."""
        stored = Weights.read(storage.join(folder, MANIFEST))
        self.load(folder, stored)
        for name, tile, weights, accumulator in self.local_shards():
            known = max(own.row + own.rows for own in stored.tables[name])
            unknown = torch.empty_like(weights[:1])
            read_into(
                unknown, tile.model_copy(update={"row": UNKNOWN_INDEX, "rows": 1}), folder, name, stored.tables[name]
            )
            weights[max(known - tile.row, 0) :] = unknown
            if accumulator is not None:
                # Kept whole, night after night, Adagrad's sums would bring learning to a stop.
                accumulator /= 2

    def local_shards(self) -> Iterator[tuple[str, Tile, Tensor, Tensor | None]]:
        """Each local shard's table, place, weights and Adagrad accumulator. The tensors are the live ones."""
        weights, optimizer = self.bags.state_dict(), self.bags.fused_optimizer.state_dict()["state"]
        for name in self.layout.tables:
            key = f"embedding_bags.{name}.weight"
            state = optimizer.get(key, {}).get(f"{name}.momentum1")
            for number, shard in enumerate(weights[key].local_shards()):
                if rows := len(shard.tensor):
                    accumulator = None if state is None else state.local_shards()[number].tensor.view(rows, -1)
                    yield name, tile_of(shard.metadata), shard.tensor.detach(), accumulator
