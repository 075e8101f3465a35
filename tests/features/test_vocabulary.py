"""A vocabulary holds digests of its keys, and one that holds the keys themselves still opens."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rec_spark.config.features import Features
from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature
from rec_spark.features.hashing import digests_of, hash_keys, salt_of
from rec_spark.features.keys import crossed, uncrossed
from rec_spark.features.vocabulary import NULL_INDEX, UNKNOWN_INDEX, shard_file_name
from rec_spark.recommenders.fitting.features import fit_features

FEATURES = Features(categorical=["user"], crosses=[["user", "city"]])
ANN, BOB, EVE = "ann@example.com", "bob@example.com", "eve@example.com"
REQUEST = {"user": pa.array([ANN, BOB, EVE]), "city": pa.array(["Oslo"] * 3)}


@given(st.lists(st.tuples(*[st.text("é:1a", max_size=4)] * 3), min_size=1))
def test_a_cross_is_taken_apart_whatever_its_values_hold(rows):
    columns = [["padding", *values] for values in zip(*rows, strict=True)]

    values = uncrossed(crossed(list(map(pa.array, columns)))[1:], 3)

    assert [each.to_pylist() for each in values] == [each[1:] for each in columns]


def test_the_digest_never_changes():
    assert digests_of(pa.array(["", "7", ANN])).tolist() == [
        -6260585779983961711,
        7657037605723588663,
        -5681278678436801837,
    ]


@pytest.fixture
def in_clear_text(tmp_path):
    """The features of a model of 0.1.0 that knows Bob, in Oslo."""
    keys = [pa.array([BOB]), crossed([pa.array([BOB]), pa.array(["Oslo"])])]
    ids = [IdFeature.declared_by(entry).model_copy(update={"rows": 3}) for entry in FEATURES.id_entries]
    entries = {
        "hash": [hash_keys(key, salt_of(feature.name))[0] for key, feature in zip(keys, ids, strict=True)],
        "feature": pa.array([0, 1], pa.int32()),
        "key": pa.concat_arrays(keys).cast(pa.large_string()),
        "index": pa.array([2, 2], pa.int32()),
    }
    shard, folder = pa.table(entries).sort_by("hash"), tmp_path / "parent"
    FittedFeatures(ids=ids, numeric=(), parts=(0,)).write(str(folder / FILE_NAME))
    with pa.ipc.new_file(str(folder / shard_file_name(0)), shard.schema) as writer:
        writer.write_table(shard)
    return str(folder)


def test_a_vocabulary_in_clear_text_gives_the_indices_that_it_gave(in_clear_text):
    encoded = Encoder(in_clear_text).encode(REQUEST)

    assert encoded["ids0"].tolist() == encoded["ids1"].tolist() == [UNKNOWN_INDEX, 2, UNKNOWN_INDEX]


@pytest.mark.parametrize("copies", [1, 1000])
def test_null_and_empty_text_have_the_null_index_among_few_keys_and_among_many(in_clear_text, copies):
    users = pa.array(["skipped", *[None, BOB, "", EVE, BOB] * copies])[1:]

    encoded = Encoder(in_clear_text).encode({"user": users, "city": pa.array([None, "Oslo", "", "Oslo", ""] * copies)})

    assert encoded["ids0"].tolist() == [NULL_INDEX, 2, NULL_INDEX, UNKNOWN_INDEX, 2] * copies
    assert encoded["ids1"].tolist() == [NULL_INDEX, 2, NULL_INDEX, UNKNOWN_INDEX, UNKNOWN_INDEX] * copies


def test_a_warm_start_keeps_each_index_and_stores_no_id_as_text(spark, in_clear_text, tmp_path):
    rows = spark.createDataFrame([(ANN, "Oslo", 1.0)], "user string, city string, y double")
    places = {"folder": str(tmp_path / "child"), "scratch": str(tmp_path / "scratch"), "parent_folder": in_clear_text}

    fit_features(rows, FEATURES, label="y", min_count=1, max_rows=1, **places)

    encoded = Encoder(places["folder"]).encode(REQUEST)
    assert encoded["ids0"].tolist() == encoded["ids1"].tolist() == [3, 2, UNKNOWN_INDEX]
    assert not [path for path in (tmp_path / "child").iterdir() if b"example.com" in path.read_bytes()]
