"""An id is the same however its type spells it, and a list is the same however it is written."""

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.features import Categorical, Cross, MultiHot
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.features import keys
from rec_spark.features.fitted import IdFeature, numbers
from rec_spark.features.hashing import hash_keys
from rec_spark.features.vocabulary import UNKNOWN_INDEX, Vocabulary, with_digests, write_shard
from rec_spark.lake import ids
from rec_spark.lake.tasks import ArrowRows
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, ratings_config

pytestmark = pytest.mark.core
TAGS = IdFeature.declared_by(MultiHot(column="tags"))


def test_spark_and_arrow_respell_the_same_ids(spark):
    respelled = {"7.0": "7", "-7.0": "-7", "0.0": "0", "True": "true", "FALSE": "false"}
    respelled |= {text: text for text in ("007", "007.0", "7.00", "1.10", "v1.0", "1.0.0", "Truest", "7")}
    frame = spark.createDataFrame(pa.table({"id": list(respelled)})).coalesce(1)

    assert [text for (text,) in frame.select(ids.canonical(frame.id)).collect()] == list(respelled.values())
    assert keys.canonical(pa.array(list(respelled))).to_pylist() == list(respelled.values())


def test_of_a_large_table_only_the_columns_that_could_have_a_form_are_surveyed(spark):
    columns = {"hex": ["0af3", "77c1", "1234"], "number": ["1", "2", "x"], "flag": ["True", None, "NA"]}
    frame = spark.createDataFrame(pa.table(columns | {"mixed": ["a", "b", "7.0"], "typed": [1, 2, 3]}))

    assert ids.could_have_form(ArrowRows.of_frame(frame), ids.text_columns(frame, frame.columns)) == [
        "number",
        "flag",
        "mixed",
    ]


def test_a_vocabulary_finds_an_id_as_it_is_spelled_before_any_other_spelling(tmp_path):
    # The first release stored ids as their files spelled them.
    known = pa.array(["7", "7.0", "8.0", "9", "True", "false"])
    entries = {"hash": hash_keys(known, np.uint64(0)), "feature": [0] * 6, "key": known, "index": range(2, 8)}
    write_shard(str(tmp_path), 0, with_digests(pa.table(entries), [1]))
    expected = {"7": 2, "7.0": 3, "8": 4, "9.0": 5, "true": 6, "TRUE": 6, "False": 7, "009": UNKNOWN_INDEX}

    vocabulary = Vocabulary(tmp_path, part_bits=0, parts=(0,), column_counts=[1])
    indices = vocabulary.look_up_any_spelling(pa.array(list(expected)), np.zeros(len(expected), np.uint64))

    assert indices.tolist() == list(expected.values())


@pytest.mark.parametrize("entry", [Categorical(column="a", hash_buckets=9), Cross(columns=("a", "b"))])
def test_a_hashed_id_and_a_cross_are_the_same_typed_or_as_text(entry):
    feature = IdFeature.declared_by(entry)

    typed, _ = feature.keys({"a": pa.array([7]), "b": pa.array([True])})
    as_text, _ = feature.keys({"a": pa.array(["7.0"]), "b": pa.array(["True"])})

    assert typed == as_text
    assert (
        IdFeature.declared_by(entry, verbatim=["a"]).keys({"a": pa.array(["7.0"]), "b": pa.array([True])})[0] != typed
    )


def test_a_boolean_is_one_or_zero_as_a_number():
    assert numbers(pa.array(["True", "false", "2"]), "member").tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["['folk', \"rock 'n' roll\"]", "[]", None, "a|b"], [["folk", "rock 'n' roll"], [None], [None], ["a", "b"]]),
        (['["a,b", "\\u00e9", null]', "['a' 'b']", "[1 2.0]"], [["a,b", "é"], ["a", "b"], ["1", "2"]]),
        (["[['Home', 'Tools'], ['Toys']]", "[a b, c]"], [["Home", "Tools", "Toys"], ["a b", "c"]]),
        (["[a]|[b]"], [["[a]", "[b]"]]),
        ([[["a", "b"], None, ["c"]], None, [[]], [["d"]]], [["a", "b", "c"], [None], [None], ["d"]]),
        ([[1.0, None, 2.0]], [["1", "2"]]),
    ],
)
def test_a_list_has_the_same_ids_however_it_is_written(values, expected):
    flat, lengths = TAGS.keys({"tags": pa.array(values)})

    assert (flat.to_pylist(), lengths.tolist()) == ([id_ for row in expected for id_ in row], list(map(len, expected)))


def test_a_model_of_the_first_release_still_takes_a_written_list_for_one_id():
    stored = IdFeature(name="tags", kind="multi_hot", columns=("tags",), rows=3)

    assert stored.keys({"tags": pa.array(["['a', 'b']"])})[0].to_pylist() == ["['a', 'b']"]


@pytest.mark.parametrize("values", [[[0.25, 1.0]], ["[0.25, 1.0]"]])
def test_a_vector_is_never_taken_for_ids(values):
    with pytest.raises(RecSparkError, match=r"tags holds numbers such as 0\.25, but features\.multi_hot is for ids"):
        TAGS.keys({"tags": pa.array(values)})


def test_ingested_ids_are_merged_and_joined_by_their_columns_form(spark, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(
        "userId,movieId,rating,version,member,paid,coupon\n"
        "7.0,1.0,1,1.0,True,True,NA\n7,2.0,2,1,false,False,NA\n007,2,3,1.10,TRUE,,x\n"
    )
    pd.DataFrame({"movieId": [1, 2], "genre": ["a", "b"]}).to_parquet(tmp_path / "movies.parquet")
    (tmp_path / "versions.csv").write_text("version,era\n1,p\n1.0,q\n1.1,r\n1.10,s\n")
    joins = [
        {"source": str(tmp_path / name), "key": key}
        for name, key in [("movies.parquet", "movieId"), ("versions.csv", "version")]
    ]
    features = {"categorical": ["userId", "version", "member", "genre", "era", "coupon"], "numeric": ["paid"]}
    settings = ratings_config(
        tmp_path, tmp_path / "a.csv", data={"joins": joins}, features=features, model={"type": "dlrm"}
    )
    context = context_of(settings)

    rows = IngestedTables(context, ingest(context)).rows().orderBy("rating")

    assert list(map(tuple, rows.select("userId", "version", "member", "paid", "genre", "era").collect())) == [
        ("7", "1.0", "true", 1, "a", "q"),
        ("7", "1", "false", 0, "b", "p"),
        ("007", "1.10", "true", None, "b", "s"),
    ]
    assert "coupon is NA, null or the like in 67% of the rows" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_model_trained_on_floats_as_text_knows_its_users_and_their_seen_items_in_every_spelling(
    spark, in_process, tmp_path
):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"user": generator.integers(20, size=300), "item": generator.integers(30, size=300)})
    rows.astype(float).to_csv(tmp_path / "plays.csv", index=False)
    settings = {
        "name": "plays",
        "mlflow": {"gate": False},
        "workspace": str(tmp_path),
        "data": {"source": str(tmp_path / "plays.csv")},
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]},
        "train": {"max_steps": 10, "batch_size": 32, "reader": "arrow"},
        "evaluate": {"als": False},
    }
    pipeline = Pipeline(settings)
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)
    unseen = set(map(str, set(rows.item) - set(rows.item[rows.user == 1])))

    *known, unknown = (model.predict({"user": [user], "item": [5]})[0] for user in (1, 1.0, "1", "1.0", 777))

    assert len(set(known)) == 1
    assert known[0] != unknown
    for user in (1, "1.0"):
        assert set(pipeline.recommend(top=30, queries=pd.DataFrame({"user": [user]})).item) == unseen
    seen = [f"{item}.0" for item in rows.item[rows.user == 1]]
    assert set(model.predict({"user": [1], "seen": [seen]}, params={"top": 30})[0]) == unseen
