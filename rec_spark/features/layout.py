"""The names of the encoded columns. They are generated, since Petastorm and Delta refuse many that users choose."""

from collections.abc import Iterator

import numpy as np

from rec_spark.features.fitted import FittedFeatures

# Encoded rows are flat arrays by column name.
# A multi-hot feature has all its rows' ids in one, and their counts in another.
Encoded = dict[str, np.ndarray]

EVENT_KINDS = "event_kinds"
"""A request's column with the kind of each of its events."""
NEW_EVENTS = "_rec_spark_new_events"
"""The raw column of the items that a query has had since the past that its other columns describe."""


def ids_column(position: int) -> str:
    return f"ids{position}"


def lengths_column(position: int) -> str:
    return f"lengths{position}"


def vectors_column(position: int) -> str:
    """Name a frozen feature's vectors, [rows, length]. They are added to a batch, and never stored in a table."""
    return f"vectors{position}"


def number_column(position: int) -> str:
    return f"number{position}"


def column_types(features: FittedFeatures) -> dict[str, str]:
    """Return the NumPy type of each encoded column of the features."""
    types = {ids_column(position): "int32" for position in range(len(features.ids))}
    types |= dict.fromkeys(bag_columns(features).values(), "int32")
    return types | {number_column(position): "float32" for position in range(len(features.numeric))}


def bag_columns(features: FittedFeatures) -> dict[str, str]:
    """Map each multi-hot feature's column of ids to its column of lengths."""
    positions = [position for position, feature in enumerate(features.ids) if feature.kind == "multi_hot"]
    return {ids_column(position): lengths_column(position) for position in positions}


def numeric_matrix(encoded: Encoded, features: FittedFeatures, row_count: int) -> np.ndarray:
    """Stack the numeric features as [rows, N]."""
    if not features.numeric:
        return np.empty((row_count, 0), np.float32)
    return np.stack([encoded[number_column(position)] for position in range(len(features.numeric))], axis=1)


def in_batches(encoded: Encoded, features: FittedFeatures, row_count: int, size: int) -> Iterator[tuple[Encoded, int]]:
    """Cut encoded rows into batches, and yield each with its number of rows."""
    bags = bag_columns(features)
    offsets = {name: np.concatenate([[0], np.cumsum(encoded[lengths])]) for name, lengths in bags.items()}
    for start in range(0, row_count, size):
        stop = min(start + size, row_count)
        batch = {name: values[start:stop] for name, values in encoded.items()}
        batch |= {name: encoded[name][offsets[name][start] : offsets[name][stop]] for name in bags}
        yield batch, stop - start
