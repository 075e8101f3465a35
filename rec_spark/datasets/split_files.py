"""The split rows as tasks read them from the ingested files, where they need no join and no window.

They equal those of `splitting`, which gives Spark the same rules.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql.types import StructType

from rec_spark.config.data import SPLITS, Split
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.features import keys
from rec_spark.features.lists import is_text
from rec_spark.lake.data_files import DataFile, rows_of_files
from rec_spark.lake.splits import EVENT_ORDER, ROW_HASH, ROW_ID, SPLIT, held_out_sizes, uniform_draws
from rec_spark.lake.tasks import ArrowRows, Read, batch_of, named_columns
from rec_spark.lake.xxhash import xxhash64
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE
from rec_spark.workspace.manifests import SplitParameters

_SPLIT_NAMES = pa.array(SPLITS)


@dataclass(frozen=True)
class _Rule:
    """How the rows of one source get their splits and their hashes."""

    role: str
    split: Split
    sizes: tuple[float, float]
    parameters: SplitParameters
    time: str | None
    order_column: str | None
    respelled: Collection[str]

    @property
    def columns(self) -> list[str]:
        """The stored columns that the rule reads."""
        by_method = (
            {"time": self.time, "column": self.split.column}.get(self.split.method) if self.role == "train" else None
        )
        return [name for name in (KEY_HASH, OCCURRENCE, self.order_column, by_method) if name]

    def apply(self, read: Read, names: Sequence[str], only: str | None) -> Iterator[pa.RecordBatch]:
        for batch in read():
            columns = named_columns(batch)
            row_ids = xxhash64(batch[KEY_HASH].to_numpy(), batch[OCCURRENCE].to_numpy())
            columns[SPLIT], columns[ROW_ID] = self._split_names(batch, row_ids), pa.array(row_ids)
            columns[ROW_HASH] = batch[self.order_column] if self.order_column else pa.array(row_ids)
            for name in self.respelled:
                if name in names and is_text(columns[name]):
                    columns[name] = keys.canonical(columns[name])
            yield _selected(batch_of(columns), names, only)

    def _split_names(self, batch: pa.RecordBatch, row_ids: np.ndarray) -> pa.Array:
        if self.parameters.trains_on_all or self.role != "train":
            return pa.repeat("train" if self.parameters.trains_on_all else self.role, batch.num_rows)
        if self.split.method == "column":
            return batch[self.split.column]
        if self.split.method == "time" and self.parameters.cutoffs:
            micros = batch[self.time].cast(pa.int64()).to_numpy()
            is_held_out, is_test = (micros > cutoff for cutoff in self.parameters.cutoffs)
        else:
            draws = uniform_draws(row_ids, self.split.seed)
            is_held_out, is_test = draws < sum(self.sizes), draws < self.sizes[1]
        return _SPLIT_NAMES.take(np.where(is_test, 2, is_held_out))


@dataclass(frozen=True)
class SplitFiles:
    tables: IngestedTables
    config: LabelledConfig
    parameters: SplitParameters
    schema: StructType
    """The types of the split rows. A column that only another model reads may be stored in another."""

    def rows(self, names: Sequence[str], only: str | None) -> ArrowRows | None:
        """Return some columns of one split or of all, or None if only Spark can compute them."""
        config, ingested, parameters = self.config, self.tables.ingested, self.parameters
        needs_window = config.group or config.split.method == "last_n" or parameters.moved_to_training
        if needs_window or config.data.order or ingested.row_key is None or ingested.row_key.is_explicit:
            return None
        roles = [role for role in SPLITS if role in ingested.sources]
        tables = [self.tables.files(role) for role in roles]
        stored = [name for name in names if name not in (SPLIT, ROW_ID, ROW_HASH)]
        types = {
            tuple(table.schema[name].dataType.simpleString() for name in stored)
            if table and set(stored) <= set(table.schema.names)
            else None
            for table in tables
        }
        if types != {tuple(self.schema[name].dataType.simpleString() for name in stored)}:
            return None
        respelled = [name for name, form in (ingested.id_forms or {}).items() if form != "decimal"]
        sizes = held_out_sizes(config.split, roles)
        pieces = []
        for role, table in zip(roles, tables, strict=True):
            order_column = EVENT_ORDER if table and EVENT_ORDER in table.schema.names else None
            rule = _Rule(role, config.split, sizes, parameters, config.time_column, order_column, respelled)
            if (reads := self.tables.pieces(role, list(dict.fromkeys([*stored, *rule.columns])))) is None:
                return None
            pieces += [(partial(rule.apply, read, names, only), size) for read, size in reads]
        return ArrowRows.of_pieces(self.tables.context.spark, pieces)


@dataclass(frozen=True)
class ScratchFiles:
    """Files that hold the split rows just as they are."""

    spark: SparkSession
    files: Sequence[DataFile]

    def rows(self, names: Sequence[str], only: str | None) -> ArrowRows:
        rows = rows_of_files(self.spark, self.files, list(dict.fromkeys([*names, SPLIT])))
        return rows.each(partial(_selected, names=names, only=only))


def _selected(batch: pa.RecordBatch, names: Sequence[str], only: str | None) -> pa.RecordBatch:
    rows = batch.select(list(names))
    return rows.filter(is_wanted) if only and not pc.all(is_wanted := pc.equal(batch[SPLIT], only)).as_py() else rows
