"""EASE (Steck, 2019): a ridge regression of each item on all the others, which has a closed form."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import pyarrow as pa
from scipy import sparse

from rec_spark.features.keyed_store import vector_column
from rec_spark.members.kernels import standardized
from rec_spark.members.member import (
    ItemColumns,
    Member,
    MemberSettings,
    PerItem,
    Signals,
    read_item_table,
    stored_positions,
    write_item_table,
)
from rec_spark.members.queries import Queries
from rec_spark.state.counting import StateSettings
from rec_spark.state.state import State

MAX_ITEMS = 6000
"""Its weights are a square of the most frequent items, which takes 144 MB at this size."""


def gram_matrix(users: Iterable[sparse.csr_matrix]) -> np.ndarray:
    """Add up some batches of users: [B, N] each -> [N, N]."""
    return reduce(np.add, ((batch.T @ batch).toarray() for batch in users))


def write_ease(folder: str, settings: StateSettings, ids: pa.Array, gram: np.ndarray, penalty: float) -> None:
    import torch

    regularized = torch.from_numpy(gram.copy())
    regularized.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(regularized)).numpy()
    weights = inverse / -np.diag(inverse)
    np.fill_diagonal(weights, 0)
    write_item_table(folder, settings, ids, {"column": pa.array(np.arange(len(ids))), "vector": vector_column(weights)})


class Ease(Member):
    PENALTY = 400.0

    def __init__(self, settings: MemberSettings, folder: str) -> None:
        super().__init__(settings, folder)
        table = self._table = read_item_table(folder)
        self._rows = PerItem(lambda ids, _: stored_positions(table, ids), np.concatenate)

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        scores = self._scores(queries.state, queries.seed_matrix(self.settings.half_life), item_columns)
        return {"score": standardized(scores, queries.state.is_known), "raw": np.clip(scores, -1, 2)}

    def similarities(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> np.ndarray:
        scores = self._scores(state, sparse.identity(len(state.items), np.float32, "csr")[positions], item_columns)
        return np.where(scores > 0, scores, -np.inf)

    def _scores(self, state: State, seeds: sparse.csr_matrix, item_columns: ItemColumns) -> np.ndarray:
        table, rows = self._table, self._rows.of(state.items, item_columns)
        items = np.flatnonzero(rows >= 0)
        own = seeds[:, items]
        own = sparse.csr_matrix((own.data, rows[items][own.indices], own.indptr), (seeds.shape[0], table.size))
        scores = np.zeros(seeds.shape, np.float32)
        scores[:, items] = (own @ table.vectors)[:, table.rows["column"].to_numpy()[rows[items]]]
        return scores
