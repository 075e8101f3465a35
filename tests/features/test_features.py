"""The encoder's parts, without Spark."""

import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import skew

from rec_spark import RecSparkError
from rec_spark.config.features import Numeric
from rec_spark.features import keys
from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.features.moments import Moments, fit_numeric, measure
from rec_spark.features.vocabulary import UNKNOWN_INDEX, Vocabulary, with_digests, write_shard

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7, None, -3], ["7", None, "-3"]),
        ([7.0, 7.5, math.nan, -0.0, 1e15], ["7", "7.5", None, "0", "1000000000000000"]),
        (["007", "", "7.0", "é"], ["007", None, "7.0", "é"]),
        ([decimal.Decimal("70.00"), decimal.Decimal("7.50")], ["70", "7.5"]),
        ([decimal.Decimal("12345678901234567890")], ["12345678901234567890"]),
        ([True], ["true"]),
        ([datetime.date(2024, 1, 31)], ["2024-01-31"]),
        ([None, None], [None, None]),
    ],
)
def test_an_id_has_one_spelling_whatever_its_type(values, expected):
    assert keys.id_text(pa.array(values), "user").to_pylist() == expected


@pytest.mark.parametrize("values", [pa.array([2.0**53]), pa.array([2.0**24], pa.float32()), pa.array([math.inf])])
def test_a_float_too_large_to_be_exact_is_refused_as_an_id(values):
    with pytest.raises(RecSparkError, match=r"user has the id .* too large to be exact"):
        keys.id_text(values, "user")


@given(st.lists(st.tuples(*[st.none() | st.text("ab_:1", min_size=1, max_size=3)] * 2), unique=True, min_size=1))
def test_different_combinations_never_share_a_cross(pairs):
    pairs = list({*pairs, ("a_b", "c"), ("a", "b_c"), (None, None)})

    crossed = keys.crossed([pa.array(side, pa.string()) for side in zip(*pairs, strict=True)]).to_pylist()

    assert len(set(crossed)) == len(pairs)
    assert crossed[pairs.index((None, None))] is None


def test_an_array_and_a_delimited_string_give_the_same_bags():
    for values in (["a|b", None, "", " c ||a", "|"], [["a", "b"], None, [], ["c", None, "", "a"], [None]]):
        ids, lengths = keys.bags(pa.array(values), "tags", "|")

        assert (ids.to_pylist(), lengths.tolist()) == (["a", "b", None, None, "c", "a", None], [2, 1, 1, 2, 1])


def plain_hash(key, salt):
    """The stored format's hash, in Python's integers."""

    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden, raw = 0x9E3779B97F4A7C15, key.encode()
    words = [int.from_bytes(raw[start : start + 8], "little") for start in range(0, len(raw) or 1, 8)]
    total = sum(mix(word ^ mix(position * golden % 2**64)) for position, word in enumerate(words, 1))
    return mix((total + len(raw) * golden + salt) % 2**64) >> 1


@given(st.lists(st.text(max_size=30), min_size=1))
def test_the_hash_is_the_stated_one_wherever_a_key_lies_in_its_buffer(texts):
    hashes = hash_keys(pa.array(["padding", *texts])[1:], salt_of("user"))

    assert hashes.tolist() == [plain_hash(text, int(salt_of("user"))) for text in texts]


def test_keys_that_share_a_hash_keep_their_own_indices(tmp_path):
    entries = {"hash": [5, 5, 5, 9], "feature": [0] * 4, "key": ["a", "b", "c", "d"], "index": [2, 3, 4, 5]}
    write_shard(str(tmp_path), 0, with_digests(pa.table(entries), [1]))
    vocabulary = Vocabulary(tmp_path, part_bits=1, parts=(0,), column_counts=[1])

    actual = vocabulary.look_up(pa.array(["c", "x", "d", "a", "y", "z"]), np.array([5, 5, 9, 5, 9, 2**62]))

    assert actual.tolist() == [4, UNKNOWN_INDEX, 5, 2, UNKNOWN_INDEX, UNKNOWN_INDEX]


def test_moments_of_parts_equal_those_of_the_whole_far_from_zero():
    values = 1e9 + np.random.default_rng(0).exponential(size=1000)

    merged = Moments.of(values[:10]).merged(Moments()).merged(Moments.of(values[10:]))

    assert (merged.mean, merged.deviation, merged.skewness) == pytest.approx(
        (values.mean(), values.std(), skew(values)), rel=1e-5
    )


def encode_numbers(folder, training, served, **options):
    entry = Numeric(column="x", **options)
    fitted = fit_numeric(entry, measure(np.array(training, float), entry), rows=len(training))
    FittedFeatures(ids=(), numeric=(fitted,)).write(str(folder / FILE_NAME))
    return Encoder(str(folder)).encode({"x": pa.array(served, pa.float64())})["number0"].tolist()


def test_a_number_is_filled_clipped_logged_and_normalized_in_that_order(tmp_path):
    # Filled and clipped, training is 0, 0, e**2 - 1, e**2 - 1; logged, 0, 0, 2, 2: a mean of 1 and a deviation of 1.
    training = [math.nan, -5, math.e**2 - 1, math.e**2 - 1]

    encoded = encode_numbers(tmp_path, training, [None, -9, math.e**3 - 1], fill=-1, clip=0, log=True)

    assert encoded == pytest.approx([-1, -1, 2])


def test_by_default_only_a_skewed_column_is_logged_and_a_missing_value_is_the_mean(tmp_path):
    assert encode_numbers(tmp_path, [1, 2, 3], [3, None], normalize=False) == [3, 2]
    assert encode_numbers(tmp_path, [0] * 20 + [999], [999], normalize=False) == pytest.approx([math.log(1000)])


@pytest.mark.parametrize("training", [[4, 4], [math.nan] * 2, [math.inf, -math.inf, 1, 2], [1e300, -1e300, 0]], ids=str)
@pytest.mark.parametrize("options", [{}, {"fill": 0, "log": True}], ids=str)
def test_no_column_and_no_value_encodes_to_anything_large_or_not_finite(tmp_path, training, options):
    encoded = encode_numbers(tmp_path, training, [None, math.nan, math.inf, -math.inf, 1e308, -4, 4], **options)

    assert np.abs(encoded).max() <= 20
