"""The inputs of a network that are not the plain mean of a table's rows: sequences, words, vectors and times.

Training, serving and the plain model all `arrange` a batch on the host, look up the distinct ids, and then `assemble`.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from rec_spark.features import layout
from rec_spark.features.layout import Encoded
from rec_spark.models.network import Network, Table

_NO_IDS = np.empty(0, np.int32)


def arrange(table: Table, encoded: Encoded, ids: np.ndarray | None = None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the distinct ids whose rows a table must give, and the arrays that `assemble` needs.

    `ids` replace those in `encoded`, as after dropout.
    """
    if table.lookup == "vector":
        return _NO_IDS, {table.name: encoded[layout.vectors_column(table.position)]}
    ids = encoded[layout.ids_column(table.position)] if ids is None else ids
    lengths = encoded[layout.lengths_column(table.position)]
    if table.lookup == "times":
        return _NO_IDS, {table.name: padded(ids, lengths)[0]}
    distinct_ids, positions = np.unique(ids, return_inverse=True)
    if table.lookup == "sequence":
        return distinct_ids, dict(zip((table.name, table.mask_name), padded(positions, lengths), strict=True))
    # Ids are numbered by frequency, so by Zipf's law the log of an index is about the word's inverse document
    # frequency. The null and the unknown word get no weight.
    weights = np.log(np.maximum(ids, 1))
    rows = np.repeat(np.arange(len(lengths)), lengths)
    norms = np.sqrt(np.bincount(rows, weights**2, len(lengths)))
    weights = (weights / np.maximum(norms, 1e-6)[rows]).astype(np.float32)
    return distinct_ids, {table.name: np.stack([positions, rows]), table.mask_name: weights}


def assemble(
    network: Network, table: Table, rows: Tensor | None, arranged: Mapping[str, Tensor], row_count: int
) -> dict[str, Tensor]:
    """Return a table's inputs by name. `rows` [K, D] are those of the ids that `arrange` returned."""
    values = arranged[table.name]
    if table.lookup == "vector":
        # Vectors come at any scale, so each is brought to numbers of about 1.
        return {table.name: network.projections[table.name](normalize(values, dim=1) * values.shape[1] ** 0.5).float()}
    if table.lookup == "times":
        return {table.name: values}
    assert rows is not None
    mask = arranged[table.mask_name]
    if table.lookup == "sequence":
        return {table.name: as_sequences(rows, values, mask), table.mask_name: mask}
    positions, row_of_word = values
    weighted = rows.index_select(0, positions) * mask[:, None]
    return {table.name: rows.new_zeros(row_count, table.width).index_add(0, row_of_word, weighted)}


def padded(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lay each row's integers out as [B, L], with zeros after its last, and return them with their mask."""
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    matrix = np.zeros(mask.shape, np.int64)
    matrix[mask] = values
    return matrix, mask


def as_sequences(rows: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    """Gather rows [K, D] at positions [B, L] -> [B, L, D], with zeros where the mask is False."""
    return rows.index_select(0, positions.flatten()).view(*positions.shape, rows.shape[1]) * mask[:, :, None]
