"""Sharded TorchRec collections of embedding tables, as tiles on storage. A rank touches only its own shards."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from torch import Tensor
from torch.distributed._shard.metadata import ShardMetadata
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.optim import CombinedOptimizer

from rec_spark.bundle.manifest import Tile
from rec_spark.bundle.tiles import read_into, write_tile
from rec_spark.config.train import ExportType
from rec_spark.errors import RecSparkError
from rec_spark.training.learner import Submit, write_now


class LocalShard(NamedTuple):
    """One of this rank's shards. The tensors are the live ones, so writing to them changes the model."""

    table: str
    tile: Tile
    weights: Tensor
    accumulator: Tensor | None
    """Adagrad's sum of squared gradients, [rows, 1] or [rows, width]. SGD has none."""


def tile_of(shard: ShardMetadata) -> Tile:
    (row, column), (rows, width) = shard.shard_offsets, shard.shard_sizes
    return Tile(row=row, column=column, rows=rows, width=width)


class ShardedTables:
    def __init__(self, *collections: ShardedEmbeddingBagCollection) -> None:
        self._collections = collections
        self._optimizer = CombinedOptimizer([collection.fused_optimizer for collection in collections])
        self._shardings = dict(chain.from_iterable(each.module_sharding_plan.items() for each in collections))
        for table, sharding in self._shardings.items():
            if sharding.sharding_spec is None:
                raise RecSparkError(f"The table {table} is {sharding.sharding_type}, but only shards can be stored.")
        self.has_accumulators = False
        for state in self._optimizer.state_dict()["state"].values():
            self.has_accumulators |= bool(state)
            if any(not name.endswith(".momentum1") for name in state):
                raise RecSparkError("The tables' optimizer cannot be stored. Use SGD, Adagrad or RowWiseAdagrad.")

    @property
    def tiles(self) -> dict[str, tuple[Tile, ...]]:
        """The tiles of all the ranks, by table."""
        return {
            table: tuple(tile_of(shard) for shard in sharding.sharding_spec.shards if shard.shard_sizes[0])
            for table, sharding in self._shardings.items()
        }

    def local_shards(self) -> Iterator[LocalShard]:
        weights = dict(chain.from_iterable(each.state_dict().items() for each in self._collections))
        optimizer_state = self._optimizer.state_dict()["state"]
        for table in self._shardings:
            key = f"embedding_bags.{table}.weight"
            accumulators = optimizer_state.get(key, {}).get(f"{table}.momentum1")
            for index, shard in enumerate(weights[key].local_shards()):
                row_count = len(shard.tensor)
                if row_count == 0:
                    continue
                accumulator = None
                if accumulators is not None:
                    accumulator = accumulators.local_shards()[index].tensor.view(row_count, -1)
                yield LocalShard(table, tile_of(shard.metadata), shard.tensor.detach(), accumulator)

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        # A fused optimizer's step does nothing but pass its groups' rate on to the kernel.
        self._optimizer.step()

    def save(self, folder: str, *, export: ExportType | None = None, submit: Submit = write_now) -> None:
        """Write this rank's tiles. An export keeps one number of Adagrad's state for each row, for a warm start."""
        for table, tile, weights, accumulator in self.local_shards():
            submit(partial(write_tile, folder, table, tile, kind=export or "float32"), weights)
            if accumulator is not None:
                state = accumulator.mean(dim=1, keepdim=True) if export else accumulator
                submit(partial(write_tile, folder, table, tile, content="accumulator"), state)

    def load(self, folder: str, tiles: Mapping[str, Sequence[Tile]], *, with_accumulators: bool) -> None:
        """Fill this rank's shards from tiles that any number of ranks wrote under any plan."""
        for table, tile, weights, accumulator in self.local_shards():
            read_into(weights, tile, folder, table, tiles[table])
            if with_accumulators and accumulator is not None:
                read_into(accumulator, tile, folder, table, tiles[table], content="accumulator")
