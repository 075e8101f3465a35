"""Made-up features, and encoded rows with a planted signal."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rec_spark.config.features import History
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures, HistoryRule, IdFeature, NumericFeature
from rec_spark.features.layout import Encoded
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.readers.packing import pack
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import LABEL

# The features are hashed, so that a served model needs no vocabulary. `tiny` has a table of only four rows.
FEATURES = FittedFeatures(
    ids=(
        IdFeature(name="user", kind="categorical", columns=("user",), rows=42, hashed=True),
        IdFeature(name="item", kind="categorical", columns=("item",), rows=32, hashed=True),
        IdFeature(name="tiny", kind="categorical", columns=("tiny",), rows=4, hashed=True),
        IdFeature(name="tags", kind="multi_hot", columns=("tags",), rows=12, hashed=True),
    ),
    numeric=(NumericFeature(name="price"),),
)
FEATURE_SETS = {
    "all kinds": FEATURES,
    "no numbers": FEATURES.model_copy(update={"numeric": ()}),
    "only numbers": FittedFeatures(ids=(), numeric=(NumericFeature(name="price"), NumericFeature(name="age"))),
}
_HISTORY = History(column="item", by="user", length=6)
WITH_HISTORY = FEATURES.with_history(_HISTORY, HistoryRule(length=_HISTORY.length, keeps_own_item=True))
HISTORY_IDS, HISTORY_LENGTHS = layout.ids_column(len(FEATURES.ids)), layout.lengths_column(len(FEATURES.ids))
USER_IDS, ITEM_IDS = layout.ids_column(0), layout.ids_column(1)


def random_rows(features: FittedFeatures, row_count: int, *, seed: int = 0) -> Encoded:
    """Return rows whose label follows from the sum of an effect of each feature, and a little noise."""
    generator = np.random.default_rng(seed)
    # Every seed has the same effects.
    effect_generator = np.random.default_rng(99)
    encoded: Encoded = {}
    logits = np.zeros(row_count)
    for position, feature in enumerate(features.ids):
        lengths = np.ones(row_count, int)
        if feature.kind == "multi_hot":
            lengths = generator.integers(1, 4, row_count)
        ids = generator.integers(FIRST_INDEX, feature.rows, lengths.sum(), dtype=np.int32)
        encoded[layout.ids_column(position)] = ids
        if feature.kind == "multi_hot":
            encoded[layout.lengths_column(position)] = lengths.astype(np.int32)
        effects = effect_generator.normal(size=feature.rows)
        logits += np.bincount(np.repeat(np.arange(row_count), lengths), effects[ids], row_count) / lengths
    for position in range(len(features.numeric)):
        encoded[layout.number_column(position)] = generator.normal(size=row_count).astype(np.float32)
        logits += encoded[layout.number_column(position)]
    threshold = np.median(logits) if row_count else 0
    encoded[LABEL] = (logits + 0.3 * generator.normal(size=row_count) > threshold).astype(np.float32)
    return encoded


def interacting_rows(features: FittedFeatures, row_count: int, *, seed: int = 0) -> Encoded:
    """Return rows in which a user likes the items whose index has the same parity, so that no bias can predict."""
    encoded = random_rows(features, row_count, seed=seed)
    return encoded | {LABEL: ((encoded[USER_IDS] + encoded[ITEM_IDS]) % 2 == 0).astype(np.float32)}


def interacting_events(features: FittedFeatures, row_count: int, *, seed: int = 0) -> Encoded:
    """Return implicit feedback in which a user takes only items whose index has the same parity."""
    encoded = random_rows(features, row_count, seed=seed)
    items = encoded[ITEM_IDS] // 2 * 2 + encoded[USER_IDS] % 2
    item_count = features.ids[1].rows - FIRST_INDEX
    return encoded | {ITEM_IDS: items, ITEM_SHARE: np.full(row_count, 1 / item_count, np.float32)}


def ordered_events(features: FittedFeatures, row_count: int, *, seed: int = 0) -> Encoded:
    """Return windows of `WITH_HISTORY` in which a user goes round the items in one direction or the other.

    The direction, and so the next item, shows only in the order of the history's items.
    """
    generator = np.random.default_rng([seed, 1])
    item_count = features.ids[1].rows - FIRST_INDEX
    lengths = generator.integers(2, _HISTORY.length + 1, row_count, dtype=np.int32)
    starts, directions = generator.integers(item_count, size=row_count), generator.choice([-1, 1], row_count)
    steps = np.arange(_HISTORY.length + 1)
    items = (FIRST_INDEX + (starts[:, None] + directions[:, None] * steps) % item_count).astype(np.int32)
    return random_rows(features, row_count, seed=seed) | {
        HISTORY_IDS: items[steps < lengths[:, None]],
        HISTORY_LENGTHS: lengths,
        ITEM_IDS: items[np.arange(row_count), lengths],
        ITEM_SHARE: np.full(row_count, 1 / item_count, np.float32),
    }


def write_rows(
    path: Path,
    encoded: Encoded,
    features: FittedFeatures,
    *,
    lists: np.ndarray | None = None,
    row_group_size: int | None = None,
) -> str:
    """Store encoded rows as `prepare` does. `lists` are the lengths of the lists that the rows form."""
    bags = layout.bag_columns(features)
    columns = {}
    for name, values in encoded.items():
        lengths = encoded[bags[name]] if name in bags else None
        if lists is not None:
            lengths = np.asarray(lists) if lengths is None else np.add.reduceat(lengths, np.cumsum(lists) - lists)
        columns[name] = pa.array(values) if lengths is None else pack(values, lengths)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return str(path)
