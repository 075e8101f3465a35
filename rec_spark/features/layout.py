"""The names of the encoded columns. They are generated, since Petastorm and Delta refuse many that users choose."""

import numpy as np

from rec_spark.features.fitted import FittedFeatures

# Encoded rows are flat arrays by column name.
# A multi-hot feature has all its rows' ids in one, and their counts in another.
Encoded = dict[str, np.ndarray]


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
