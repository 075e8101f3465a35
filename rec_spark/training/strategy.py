"""A Lightning strategy for any module that holds TorchRec `EmbeddingBagCollection`s. `TorchRecStrategy` is public."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.types import CommOp, NoOpQuantizedCommCodec, QuantizedCommCodecs, ShardingPlan

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Tile, table_shape
from rec_spark.errors import RecSparkError
from rec_spark.records import Document, Record
from rec_spark.training.data_parallel import DataParallelStrategy
from rec_spark.training.hosts import wait_for_files
from rec_spark.training.shards import ShardedTables
from rec_spark.training.state_files import read_state, write_state

Planner = Callable[[nn.Module], ShardingPlan]
_BFLOAT16 = "bf16-mixed"
_STATE = "state"
_TABLES_KEY = "rec_spark_tables"


class StoredCollection(Record):
    tiles: dict[str, tuple[Tile, ...]]
    has_accumulators: bool


class ShardedCheckpoint(Document):
    """The manifest of a checkpoint that `TorchRecStrategy` wrote."""

    folder: str
    """The subfolder with the files. Each save makes a new one, so a failed save leaves the last checkpoint whole."""
    collections: dict[str, StoredCollection]
    """The sharded collections, by their paths within the module."""


class TorchRecStrategy(DataParallelStrategy):
    """Shards a module's embedding tables over the ranks, and replicates the rest of it with DDP.

    Build each `EmbeddingBagCollection` on the meta device, and give it an optimizer with TorchRec's
    `apply_optimizer_in_backward`. `configure_optimizers` then concerns only the dense parameters.

    A checkpoint is a folder in which each rank writes its own shards. It holds no pickle, and any number of ranks can
    load it. `planner` makes the sharding plan from the module, and is by default TorchRec's own planner. With
    `bfloat16_exchange`, GPUs that train in `bf16-mixed` exchange embeddings and their gradients in bfloat16, but
    not in validation. Other arguments are those of `DDPStrategy`.
    """

    def __init__(self, *, planner: Planner | None = None, bfloat16_exchange: bool = False, **ddp_options: Any) -> None:
        super().__init__(**ddp_options)
        self._planner = planner or self._default_plan
        self._bfloat16_exchange = bfloat16_exchange

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        # The shards do not exist until then.
        return True

    def model_to_device(self) -> None:
        codecs = None
        if self._bfloat16_exchange and self.root_device.type == "cuda" and self.precision_plugin.precision == _BFLOAT16:
            codec = _Bfloat16Codec(self._module)
            codecs = {operation.name: QuantizedCommCodecs(forward=codec, backward=codec) for operation in CommOp}
        shard_module(self._module, self.root_device, self._planner, codecs=codecs)

    def replicated_parameters(self) -> list[nn.Parameter]:
        with _without_collections(self._module):
            return super().replicated_parameters()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        # `self.parameters()` includes the local shards, whose number differs from rank to rank. An optimizer's state
        # is stored by position, so they must not be counted. FBGEMM updates them in the backward pass.
        replicated = set(self.replicated_parameters())
        sharded = set(self._module.parameters()) - replicated
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["params"] = [parameter for parameter in group["params"] if parameter not in sharded]
            for parameter in sharded:
                optimizer.state.pop(parameter, None)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with _without_collections(self._module):
            return self._module.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None = None
    ) -> None:
        path = storage.absolute(str(filepath))
        subfolder = self.broadcast(uuid.uuid4().hex[:12])
        collections = {}
        for name, tables in self._sharded_tables().items():
            tables.save(storage.join(path, subfolder, name))
            collections[name] = StoredCollection(tiles=tables.tiles, has_accumulators=tables.has_accumulators)
        wait_for_files()
        if self.is_global_zero:
            write_state(storage.join(path, subfolder, _STATE), checkpoint)
            previous = ShardedCheckpoint.read_if_present(storage.join(path, MANIFEST))
            ShardedCheckpoint(folder=subfolder, collections=collections).write(storage.join(path, MANIFEST))
            if previous:
                storage.remove(storage.join(path, previous.folder))

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        path = storage.absolute(str(checkpoint_path))
        manifest = ShardedCheckpoint.read_if_present(storage.join(path, MANIFEST))
        if manifest is None:
            raise RecSparkError(f"{path} is not a complete checkpoint of TorchRecStrategy: it has no {MANIFEST}.")
        folder = storage.join(path, manifest.folder)
        return read_state(storage.join(folder, _STATE)) | {_TABLES_KEY: (folder, manifest.collections)}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        folder, collections = checkpoint[_TABLES_KEY]
        for name, tables in self._sharded_tables().items():
            stored = collections.get(name)
            if stored is None or _shapes(stored.tiles) != _shapes(tables.tiles):
                stored_shapes = _shapes(stored.tiles) if stored else "missing"
                raise RecSparkError(
                    f"The tables of {name} are {_shapes(tables.tiles)}, but in the checkpoint they are {stored_shapes}."
                )
            tables.load(storage.join(folder, name), stored.tiles, with_accumulators=stored.has_accumulators)
        with _without_collections(self._module):
            super().load_model_state_dict(checkpoint, strict)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            path = storage.absolute(str(filepath))
            storage.remove(storage.join(path, MANIFEST))
            storage.remove(path)

    def teardown(self) -> None:
        if self.lightning_module is None:
            return super().teardown()
        # Lightning moves the module to the CPU, which may have no room for the shards.
        with _without_collections(self._module):
            return super().teardown()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _sharded_tables(self) -> dict[str, ShardedTables]:
        return {name: ShardedTables(collection) for name, collection in _collections(self._module).items()}

    def _default_plan(self, module: nn.Module) -> ShardingPlan:
        device = self.root_device
        topology = Topology(
            world_size=self.world_size,
            local_world_size=self.num_processes,
            compute_device=device.type,
            hbm_cap=torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
        )
        planner = EmbeddingShardingPlanner(topology=topology, stats=[])
        return planner.collective_plan(module, [_ModelParallelSharder()], dist.GroupMember.WORLD)


class _ModelParallelSharder(EmbeddingBagCollectionSharder):
    """Never replicates a table, since the fused optimizer does not update a `data_parallel` one."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [kind for kind in super().sharding_types(compute_device_type) if kind != "data_parallel"]


class _Bfloat16Codec(NoOpQuantizedCommCodec):
    """Rounds only while the module trains. FBGEMM's codec would round in validation too."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def encode(self, values: Tensor, ctx: Any = None) -> Tensor:
        return values.bfloat16() if self._module.training else values

    def decode(self, values: Tensor, ctx: Any = None) -> Tensor:
        return values.float()


def shard_module(
    module: nn.Module, device: torch.device, planner: Planner, *, codecs: dict[str, QuantizedCommCodecs] | None = None
) -> None:
    """Move a module to its device, replace its collections with sharded ones, and tell DDP to leave those alone."""
    with _without_collections(module):
        module.to(device)
    unsharded = {name: item for name, item in _collections(module).items() if isinstance(item, EmbeddingBagCollection)}
    for name, collection in unsharded.items():
        if not all(parameter.is_meta for parameter in collection.parameters()):
            raise RecSparkError(
                f'Build the EmbeddingBagCollection {name} with device=torch.device("meta"). '
                "Sharding would discard the weights that it has."
            )
    if unsharded:
        sharders = [EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs)]
        # This replaces the module's children in place, so the wrapper itself is not needed.
        DistributedModelParallel(
            module, device=device, plan=planner(module), sharders=sharders, init_data_parallel=False
        )
    ignored = [
        name
        for prefix, collection in _collections(module).items()
        for name, _ in (*collection.named_parameters(prefix), *collection.named_buffers(prefix))
    ]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)


def _collections(module: nn.Module) -> dict[str, nn.Module]:
    collection_types = (EmbeddingBagCollection, ShardedEmbeddingBagCollection)
    return {name: child for name, child in module.named_modules() if isinstance(child, collection_types)}


@contextmanager
def _without_collections(module: nn.Module) -> Iterator[None]:
    """Within this block, the module has only its dense part."""
    collections = _collections(module)
    for name in collections:
        module.set_submodule(name, nn.Identity())
    try:
        yield
    finally:
        for name, collection in collections.items():
            module.set_submodule(name, collection)


def _shapes(tiles: Mapping[str, tuple[Tile, ...]]) -> dict[str, tuple[int, int]]:
    return {table: table_shape(table_tiles) for table, table_tiles in tiles.items()}
