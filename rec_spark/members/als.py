"""Implicit ALS (Hu and others, 2008). Spark fits the items' factors, and a query's are solved for from its events.

So no user is stored, and a new event counts at once.
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from rec_spark.members.kernels import standardized
from rec_spark.members.member import (
    ItemColumns,
    Member,
    MemberSettings,
    PerItem,
    Signals,
    cosines,
    read_item_table,
    stored_positions,
)
from rec_spark.members.queries import Queries
from rec_spark.state.state import State

WIDTH = 64
CONFIDENCE = 3.0
"""An event of weight 1 adds this to the confidence of 1 that every pair has."""


class Als(Member):
    PENALTY = 0.3
    """As in Spark, it is multiplied by the number of the user's items."""

    def __init__(self, settings: MemberSettings, folder: str) -> None:
        super().__init__(settings, folder)
        table = read_item_table(folder)
        self._gram = table.vectors.T @ table.vectors

        def factors_of(ids: pa.Array, _: ItemColumns) -> np.ndarray:
            rows = stored_positions(table, ids)
            return table.vectors[rows] * (rows >= 0)[:, None]

        self._factors = PerItem(factors_of, np.concatenate)

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        factors = self._factors.of(queries.state.items, item_columns)
        seeds = queries.seed_matrix(self.settings.half_life)
        left = np.tile(self._gram, (queries.count, 1, 1))
        right = np.zeros((queries.count, len(self._gram), 1), np.float32)
        for row, (start, stop) in enumerate(pairwise(seeds.indptr)):
            own, added = factors[seeds.indices[start:stop]], CONFIDENCE * seeds.data[start:stop]
            left[row] += (own.T * added) @ own
            right[row, :, 0] = (1 + added) @ own
        penalties = self.settings.penalty * np.maximum(np.diff(seeds.indptr), 1)
        left += penalties[:, None, None].astype(np.float32) * np.eye(len(self._gram), dtype=np.float32)
        scores = np.linalg.solve(left, right)[:, :, 0] @ factors.T
        return {"score": standardized(scores, queries.state.is_known), "raw": np.clip(scores, -1, 2)}

    def similarities(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> np.ndarray:
        return cosines(self._factors.of(state.items, item_columns), positions)
