"""The first weights of a recommender's sharded embedding tables: random, or those of an earlier model."""

import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Weights, table_shape
from rec_spark.bundle.tensors import read_tensors
from rec_spark.bundle.tiles import read_into
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import ROWS_PER_FREQUENT_ID
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.models.network import Network, Table, tables_with_weights
from rec_spark.training.shards import ShardedTables


def tables_to_start(network: Network, row_count: float) -> dict[str, Table]:
    """Return the network's tables, with the scale of first weights that suits so many training rows."""
    tables, features = dict(network.tables), network.features
    # Counts and the sources' scores already say most of what an id would learn.
    if network.FREQUENT_IDS_INIT_STD and not (features.counts or features.candidates):
        for name, table in network.tables.items():
            if name == network.main_table(table.feature) and row_count >= ROWS_PER_FREQUENT_ID * table.rows:
                tables[name] = replace(table, init_std=network.FREQUENT_IDS_INIT_STD)
    return tables


def initialize_tables(sharded: ShardedTables, tables: Mapping[str, Table], *, seed: int) -> None:
    for name, tile, weights, _ in sharded.local_shards():
        generator = torch.Generator(weights.device)
        generator.manual_seed(zlib.crc32(f"{seed} {name} {tile.row} {tile.column}".encode()))
        # A uniform distribution on [-bound, bound] has the standard deviation bound / sqrt(3).
        bound = tables[name].init_std * 3**0.5
        weights.uniform_(-bound, bound, generator=generator)


def warm_start_tables(sharded: ShardedTables, folder: str, reused_rows: Mapping[str, np.ndarray]) -> None:
    """Load an exported model's rows. A new id starts as the unknown id, which is how that model scored it.

    So does one that takes a retired id's row, which `reused_rows` lists by table. It also gets no optimizer state.
    """
    stored = Weights.read(storage.join(folder, MANIFEST))
    sharded.load(folder, stored.tables, with_accumulators=stored.has_accumulators)
    for name, tile, weights, accumulator in sharded.local_shards():
        stored_rows, _ = table_shape(stored.tables[name])
        unknown_row = torch.empty_like(weights[:1])
        unknown_tile = tile.model_copy(update={"row": UNKNOWN_INDEX, "rows": 1})
        read_into(unknown_row, unknown_tile, folder, name, stored.tables[name])
        weights[max(stored_rows - tile.row, 0) :] = unknown_row
        rows = reused_rows.get(name, np.empty(0, np.int64)) - tile.row
        reused = torch.from_numpy(rows[(rows >= 0) & (rows < tile.rows)]).to(weights.device)
        weights[reused] = unknown_row
        if accumulator is not None:
            accumulator[reused.to(accumulator.device)] = 0
            # If Adagrad's sums were kept whole night after night, they would bring learning to a stop.
            accumulator /= 2


def require_same_shapes(network: Network, folder: str) -> None:
    """Refuse a warm start from weights that do not fit, as when a user's class was edited and its options were not."""
    earlier = {name: tuple(tensor.shape) for name, tensor in read_tensors(storage.join(folder, DENSE)).items()}
    current = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    for name, tiles in Weights.read(storage.join(folder, MANIFEST)).tables.items():
        earlier[name] = table_shape(tiles)
    for name, table in tables_with_weights(network.tables).items():
        # A table may have gained rows for new ids.
        row_count = min(table.rows, earlier[name][0]) if name in earlier else table.rows
        current[name] = (row_count, table.width)
    if changed := [name for name in earlier | current if earlier.get(name) != current.get(name)]:
        raise RecSparkError(
            f"train.init_from names a model of another architecture: the weights {listing(changed)} are new, gone or "
            "of another shape. To start cold, run once with --set train.init_from=null."
        )
