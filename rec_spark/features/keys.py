"""Convert raw values to keys: the canonical text by which ids are compared. Empty text and NaN become null."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError
from rec_spark.features.lists import flattened, is_list, parsed_lists, refuse_decimals

MAX_IDS_PER_ROW = 100_000
MAX_WORDS = 512
WHOLE_WITH_POINT = r"^(0|-?[1-9]\d*)\.0$"
"""Matches an integer as pandas writes it in a column that has a blank. The group is the integer."""
CAPITALIZED_BOOLEANS = ("True", "False", "TRUE", "FALSE")
UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\x{30FC}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""Matches a character of a script that puts no spaces between words. U+30FC lengthens a Japanese vowel."""
_BETWEEN_WORDS = r"[^\pL\pN\pM]+"
_BOOLEANS = pa.array(["true", "false", *CAPITALIZED_BOOLEANS])
_NULL_TEXT = pa.scalar(None, pa.string())


def id_text(values: pa.Array, column: str) -> pa.StringArray:
    """Return each id's canonical text, whatever its type: 7, 7.0 and "7" all become "7", and "007" stays "007"."""
    value_type = values.type
    if pa.types.is_dictionary(value_type):
        return id_text(values.dictionary_decode(), column)
    if pa.types.is_nested(value_type):
        raise RecSparkError(
            f"{column} holds {value_type}, but an id is one value. A list belongs in features.multi_hot."
        )
    if pa.types.is_floating(value_type):
        return _float_text(values, column)
    if pa.types.is_timestamp(value_type):
        values = values.cast(pa.timestamp("us"), safe=False)
    text = values if value_type == pa.string() else values.cast(pa.string())
    if pa.types.is_decimal(value_type) and value_type.scale > 0:
        return pc.replace_substring_regex(text, r"\.?0*$", "", max_replacements=1)
    offsets = offsets_of(text)
    is_empty = offsets[1:] == offsets[:-1]
    # Nulls have no bytes either, so the copy is needed only if there are more empty values than nulls.
    if np.count_nonzero(is_empty) > text.null_count:
        return pc.if_else(is_empty, _NULL_TEXT, text)
    return text


def canonical(ids: pa.StringArray) -> pa.StringArray:
    """Return the ids as a typed column would spell them: "7.0" becomes "7", and "True" becomes "true"."""
    if pc.any(pc.ends_with(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, WHOLE_WITH_POINT, r"\1")
    is_boolean = pc.is_in(ids, _BOOLEANS)
    return pc.if_else(is_boolean, pc.ascii_lower(ids), ids) if pc.any(is_boolean).as_py() else ids


def other_spellings(ids: pa.StringArray) -> Iterator[tuple[np.ndarray, pa.StringArray]]:
    """Yield the positions of ids that can be spelled in another way, and that spelling.

    A model that does not know an id as it is given may know one of these.
    """
    plain = canonical(ids)
    spellings = [(pc.not_equal(plain, ids), lambda values: values)]
    is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(ids, "-"))
    spellings.append((is_whole, lambda values: pc.binary_join_element_wise(values, ".0", "")))
    is_boolean = pc.is_in(ids, _BOOLEANS)
    spellings += [(is_boolean, pc.ascii_capitalize), (is_boolean, pc.ascii_upper)]
    for applies, respell in spellings:
        if pc.any(applies).as_py():
            positions = pc.indices_nonzero(applies).to_numpy().astype(np.int64)
            yield positions, respell(plain.take(positions))


def _float_text(values: pa.Array, column: str) -> pa.StringArray:
    numbers = values.to_numpy(zero_copy_only=False)
    inexact = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    if inexact.any():
        raise RecSparkError(
            f"{column} has the id {numbers[inexact][0]}, a float too large to be exact. Pass ids as text or integers."
        )
    is_whole = numbers == np.floor(numbers)
    integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(is_whole, integers, pa.array(numbers, from_pandas=True).cast(pa.string()))


def crossed(columns: list[pa.StringArray]) -> pa.StringArray:
    """Return one key for each row's combination of values, or null where all the values are null."""
    filled = [column.fill_null("") for column in columns]
    # The key starts with the values' lengths, so that ("a:", "b") differs from ("a", ":b").
    lengths = [pc.binary_length(column).cast(pa.string()) for column in filled]
    keys = pc.binary_join_element_wise(*lengths, *filled, ":")
    if not all(column.null_count for column in columns):
        return keys
    all_null_key = ":".join(["0"] * len(columns) + [""] * len(columns))
    return pc.if_else(pc.equal(keys, all_null_key), _NULL_TEXT, keys)


def uncrossed(keys: pa.StringArray, count: int) -> list[pa.StringArray]:
    """Return the `count` values from which `crossed` made each key."""
    pieces = pc.split_pattern(keys, ":", max_splits=count)
    # Without its lengths and with a last colon, a key is `count` values that each end in a colon.
    joined = pc.binary_join_element_wise(pc.list_element(pieces, count), "", ":")
    lengths = pc.list_slice(pieces, 0, count).flatten().cast(pa.int32()).to_numpy()
    ends = np.cumsum(np.column_stack([lengths, np.ones_like(lengths)]))
    offsets = pa.py_buffer((offsets_of(joined)[0] + np.append(0, ends)).astype(np.int32))
    values = pa.StringArray.from_buffers(len(ends), offsets, joined.buffers()[2])
    return [values.take(np.arange(2 * place, len(values), 2 * count)) for place in range(count)]


def bags(
    values: pa.Array, column: str, separator: str, *, parses_lists: bool = False
) -> tuple[pa.StringArray, np.ndarray]:
    """Return all the rows' ids, flat, and how many each row has. A row with no ids gets a single null.

    With `parses_lists`, text such as `['folk', 'rock']` is a list, and a list of decimals is refused.
    """
    if is_list(values.type):
        lists = flattened(values)
        if parses_lists:
            refuse_decimals(lists.flatten(), column)
        ids = id_text(lists.flatten(), column)
    else:
        text = id_text(values, column)
        lists = parsed_lists(text, column, separator) if parses_lists else pc.split_pattern(text, separator)
        ids = id_text(pc.utf8_trim_whitespace(lists.flatten()), column)
    list_lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    longest = list_lengths.max(initial=0)
    if longest > MAX_IDS_PER_ROW:
        raise RecSparkError(f"{column} has a row of {longest:,} ids, and the limit is {MAX_IDS_PER_ROW:,}.")

    # Null ids are dropped, and then each row that is left empty gets one null as a placeholder.
    valid_positions = np.flatnonzero(ids.is_valid().to_numpy(zero_copy_only=False))
    row_of_id = np.repeat(np.arange(len(values)), list_lengths)
    valid_counts = np.bincount(row_of_id[valid_positions], minlength=len(values))
    lengths = np.maximum(valid_counts, 1)
    is_placeholder = np.repeat(valid_counts == 0, lengths)
    positions = np.zeros(len(is_placeholder), np.int64)
    positions[~is_placeholder] = valid_positions
    return ids.take(pa.array(positions, mask=is_placeholder)), lengths.astype(np.int32)


def words(values: pa.Array, column: str, *, with_bigrams: bool) -> pa.ListArray:
    """Cut each text into its first words, in lower case. Each Chinese character counts as a word.

    `with_bigrams`, so does each character of any script that has no spaces, and each two that follow each other.
    """
    text = pc.utf8_lower(pc.utf8_normalize(id_text(values, column), "NFKD"))
    if not with_bigrams:
        text = pc.replace_substring_regex(text, r"(\p{Han})", r" \1 ")
    elif pc.any(pc.match_substring_regex(text, UNSPACED_CHARACTER)).as_py():
        text = pc.replace_substring_regex(text, _BETWEEN_WORDS, " ")
        # Matches cannot overlap, so each character is written three times, with its combining marks, and the outer
        # copies join their neighbours': "ab" becomes "<a a a><b b b>", then "<a a ab b b>", and then "a ab b".
        text = pc.replace_substring_regex(text, rf"({UNSPACED_CHARACTER}\pM*)", r"<\1 \1 \1>")
        text = pc.replace_substring_regex(pc.replace_substring(text, "><", ""), "<[^ ]+ | [^ >]+>", " ")
    return pc.list_slice(pc.split_pattern_regex(text, _BETWEEN_WORDS), 0, MAX_WORDS, return_fixed_size_list=False)


def last_ids(ids: pa.StringArray, lengths: np.ndarray, count: int, *, without: pa.StringArray | None) -> pa.ListArray:
    """Return the last `count` ids of each row, except any that equal the row's value in `without`."""
    row_of_id = np.repeat(np.arange(len(lengths)), lengths)
    is_kept = np.arange(len(ids)) >= np.cumsum(lengths)[row_of_id] - count
    if without is not None:
        is_kept &= (
            pc.not_equal(canonical(ids), canonical(without).take(row_of_id))
            .fill_null(True)
            .to_numpy(zero_copy_only=False)
        )
    offsets = np.searchsorted(row_of_id[is_kept], np.arange(len(lengths) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, ids.filter(pa.array(is_kept)))


def offsets_of(values: pa.Array) -> np.ndarray:
    """Return where each value of a string or binary array starts in its data buffer, and where the last one ends."""
    if len(values) == 0:
        return np.zeros(1, np.int32)
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, values.offset * 4)
