"""Raw values as the text by which ids are compared. Empty text and NaN are null."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError

MAX_IDS_PER_ROW = 100_000
_NULL_TEXT = pa.scalar(None, pa.string())


def id_text(values: pa.Array, column: str) -> pa.StringArray:
    """One spelling for each id, whatever its type: 7, 7.0 and "7" are "7", and "007" is itself."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return id_text(values.dictionary_decode(), column)
    if pa.types.is_nested(kind):
        raise RecSparkError(f"{column} holds {kind}, but an id is one value. A list belongs in features.multi_hot.")
    if pa.types.is_floating(kind):
        return _float_text(values, column)
    if pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp("us"), safe=False)
    text = values if kind == pa.string() else values.cast(pa.string())
    if pa.types.is_decimal(kind) and kind.scale > 0:
        return pc.replace_substring_regex(text, r"\.?0*$", "", max_replacements=1)
    offsets = offsets_of(text)
    empty = offsets[1:] == offsets[:-1]
    return pc.if_else(empty, _NULL_TEXT, text) if np.count_nonzero(empty) > text.null_count else text


def _float_text(values: pa.Array, column: str) -> pa.StringArray:
    numbers = values.to_numpy(zero_copy_only=False)
    inexact = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    if inexact.any():
        raise RecSparkError(
            f"{column} has the id {numbers[inexact][0]}, a float too large to be exact. Pass ids as text or integers."
        )
    whole = numbers == np.floor(numbers)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(whole, integers, pa.array(numbers, from_pandas=True).cast(pa.string()))


def crossed(parts: list[pa.StringArray]) -> pa.StringArray:
    """One key for each combination of values, or null where all are. Lengths keep ("a:", "b") from ("a", ":b")."""
    filled = [part.fill_null("") for part in parts]
    lengths = [pc.binary_length(part).cast(pa.string()) for part in filled]
    keys = pc.binary_join_element_wise(*lengths, *filled, ":")
    if not all(part.null_count for part in parts):
        return keys
    return pc.if_else(pc.equal(keys, ":".join(["0"] * len(parts) + [""] * len(parts))), _NULL_TEXT, keys)


def bags(values: pa.Array, column: str, separator: str) -> tuple[pa.StringArray, np.ndarray]:
    """Each row's ids, flat, and how many each row has. A row with none has a single null."""
    if pa.types.is_nested(values.type) and not pa.types.is_struct(values.type) and not pa.types.is_map(values.type):
        lists, ids = values, id_text(values.flatten(), column)
    else:
        lists = pc.split_pattern(id_text(values, column), separator)
        ids = id_text(pc.utf8_trim_whitespace(lists.flatten()), column)
    given = pc.list_value_length(lists).fill_null(0).to_numpy()
    if given.max(initial=0) > MAX_IDS_PER_ROW:
        raise RecSparkError(f"{column} has a row of {given.max():,} ids, and the limit is {MAX_IDS_PER_ROW:,}.")
    present = np.flatnonzero(ids.is_valid().to_numpy(zero_copy_only=False))
    counts = np.bincount(np.repeat(np.arange(len(values)), given)[present], minlength=len(values))
    lengths = np.maximum(counts, 1)
    placeholder = np.repeat(counts == 0, lengths)
    positions = np.zeros(len(placeholder), np.int64)
    positions[~placeholder] = present
    return ids.take(pa.array(positions, mask=placeholder)), lengths.astype(np.int32)


def offsets_of(values: pa.Array) -> np.ndarray:
    """Where each value of a string or binary array starts in its data buffer, and where the last ends."""
    if len(values) == 0:
        return np.zeros(1, np.int32)
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, values.offset * 4)
