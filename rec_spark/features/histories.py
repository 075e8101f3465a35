"""The lists that go with a history's items, event for event: their attributes and their times."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError
from rec_spark.features.keys import canonical, id_text
from rec_spark.features.lists import is_list

_MOST_SECONDS = 2**31 - 1


def aligned(
    values: pa.Array, history: pa.Array, *, name: str, length: int, without: pa.Array | None
) -> tuple[pa.Array, np.ndarray]:
    """Return the values of the events that stay in each history, flat, and how many each row has.

    Those are the last `length` that have an item, except any of the row's item in `without`. A row with none gets a
    single null, as its history does. Where a row has no list of values, all of them are null.
    """
    history, values = _as_lists(history, name), _as_lists(values, name)
    event_counts = pc.list_value_length(history).fill_null(0).to_numpy()
    has_values = values.is_valid().to_numpy(zero_copy_only=False)
    value_counts = pc.list_value_length(values).fill_null(0).to_numpy()
    if (value_counts != event_counts)[has_values].any():
        raise RecSparkError(f"{name} must have one value for each item of the row's history.")

    items = id_text(history.flatten(), "history")
    row_of_event = np.repeat(np.arange(len(history)), event_counts)
    is_kept = items.is_valid().to_numpy(zero_copy_only=False)
    kept_so_far = np.concatenate([[0], np.cumsum(is_kept)])
    is_kept = is_kept & (kept_so_far[np.cumsum(event_counts)][row_of_event] - kept_so_far[1:] < length)
    if without is not None:
        is_other = pc.not_equal(canonical(items), canonical(id_text(without, name)).take(row_of_event))
        is_kept &= is_other.fill_null(True).to_numpy(zero_copy_only=False)

    kept_counts = np.bincount(row_of_event[is_kept], minlength=len(history))
    lengths = np.maximum(kept_counts, 1)
    positions = np.zeros(lengths.sum(), np.int64)
    positions[np.repeat(kept_counts > 0, lengths)] = (np.cumsum(has_values[row_of_event]) - 1)[is_kept]
    is_null = np.repeat((kept_counts == 0) | ~has_values, lengths)
    return values.flatten().take(pa.array(positions, mask=is_null)), lengths.astype(np.int32)


def seconds_since_first(times: pa.Array, lengths: np.ndarray, name: str) -> np.ndarray:
    """Turn timestamps, or seconds since 1970, into whole seconds since each row's first event."""
    try:
        if pa.types.is_timestamp(times.type):
            times = times.cast(pa.timestamp("s", times.type.tz), safe=False).cast(pa.int64())
        seconds = times.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        raise RecSparkError(f"{name} must hold timestamps, or seconds since 1970.") from None
    elapsed = seconds - np.repeat(seconds[np.cumsum(lengths) - lengths], lengths)
    return np.nan_to_num(elapsed).clip(0, _MOST_SECONDS).astype(np.int32)


def _as_lists(values: pa.Array, name: str) -> pa.Array:
    if is_list(values.type):
        return values
    return pc.split_pattern(id_text(values, name), "|")
