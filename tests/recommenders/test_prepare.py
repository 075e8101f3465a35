import math
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import functions as F

from rec_spark import RecSparkError
from rec_spark.config.features import Features
from rec_spark.datasets.splitting import SplitRows
from rec_spark.features.encoder import Encoder
from rec_spark.lake import encoded_table
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.readers.batches import read_batches
from rec_spark.readers.packing import unpack
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import assign_in_order
from rec_spark.recommenders.encoding import encode
from rec_spark.recommenders.fitting import features as fitted_ids
from rec_spark.recommenders.fitting import id_frequencies
from rec_spark.serving.request import request_columns
from rec_spark.stages.ingest import ingest
from rec_spark.stages.placement import Placement
from rec_spark.stages.prepare import prepare
from rec_spark.stages.runs import job_for
from rec_spark.workspace.manifests import SplitParameters
from tests.configs import context_of, ratings_config
from tests.plain import column_types

pytestmark = pytest.mark.core
BY_COLUMN = {"method": "column", "column": "part"}


def prepared_from(settings, frame=None):
    context = context_of(settings, frame)
    ingest(context)
    prepared = prepare(context)
    return prepared, job_for(context, prepared, context.config.variants()["model"], Placement(1, True, False, False))


def all_rows(job, groups):
    types = column_types(Encoder(job.features).features, weighted=job.label.weighted)
    (batch,) = read_batches(
        assign_in_order(groups, ranks=1, batch_size=10**6), rank=0, types=types, reader=read_with_arrow
    )
    return batch


def test_the_mean_is_exact(spark, tmp_path):
    rows = [("a", "x", rating, "train") for rating in (2.0, 3.5, 3.5, 5.001)] + [("a", "x", 1.0, "validation")]
    frame = spark.createDataFrame(rows, "userId string, movieId string, rating double, part string")

    prepared, _ = prepared_from(ratings_config(tmp_path, split=BY_COLUMN), frame)

    assert (prepared.label.threshold, prepared.label.mean) == (pytest.approx(3.50025, abs=1e-12), 0.25)


def test_the_threshold_and_the_vocabulary_come_from_the_training_split_alone(spark, tmp_path):
    rows = [("a", "x", 1.0, "train"), ("b", "x", 2.0, "Train"), ("b", None, 3.0, "train"), ("b", "x", 2.0, "train")]
    rows += [("b", "new", 5.0, "VAL"), ("a", "x", 1.5, "validation"), ("new", "x", 5.0, "test")]
    frame = spark.createDataFrame(rows, "userId string, movieId string, rating double, part string")

    prepared, job = prepared_from(ratings_config(tmp_path, split=BY_COLUMN), frame)

    assert (prepared.label.threshold, prepared.label.mean) == (2.0, 0.75)
    assert prepared.rows == {"train": 4, "validation": 2, "test": 1}
    assert [(feature.cardinality, feature.null_share, feature.unknown_share) for feature in prepared.report] == [
        (2, 0, 0),
        (1, 0.25, 0.5),
    ]
    columns = all_rows(job, job.validation_rows).columns
    # Null is 0, unknown is 1, and known ids follow from the most frequent down.
    assert sorted(zip(columns["ids0"], columns["ids1"], columns["label"], strict=True)) == [(2, 1, 1), (3, 2, 0)]


def test_after_an_overwrite_no_stale_row_is_read(spark, tmp_path):
    def frame(rows):
        return spark.range(rows).selectExpr("id as userId", "id as movieId", "id % 2 as rating")

    config = ratings_config(tmp_path, split={"fractions": [1, 0, 0]})
    prepared_from(config, frame(500))

    prepared, job = prepared_from(config, frame(30))

    in_folder = sum(
        pq.read_metadata(path).num_rows
        for path in (tmp_path / "work/movies/tables/encoded").glob("*/split=*/*.parquet")
    )
    assert (prepared.table.version, in_folder) == (1, 530)
    assert sorted(all_rows(job, job.training_rows).columns["ids0"]) == list(range(2, 32))


def test_a_separate_validation_source_takes_no_rows_from_the_main_one_and_may_type_its_ids_otherwise(spark, tmp_path):
    pd.DataFrame({"userId": ["007", "7"] * 20, "movieId": range(40), "rating": range(40)}).to_csv(tmp_path / "a.csv")
    pd.DataFrame({"rating": [1, 30], "userId": [7.0, None], "movieId": [3, 99]}).to_parquet(tmp_path / "b.parquet")
    data = {"validation": str(tmp_path / "b.parquet")}

    prepared, _ = prepared_from(
        ratings_config(tmp_path, tmp_path / "a.csv", data=data, split={"fractions": [0.5, 0.5, 0]})
    )

    assert prepared.rows == {"train": 40, "validation": 2, "test": 0}
    assert [(feature.cardinality, feature.unknown_share) for feature in prepared.report] == [(2, 0), (40, 0.5)]


def test_lists_are_stored_whole_in_bounded_files_and_one_too_long_is_refused(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(encoded_table, "_MOST_ROWS_PER_FILE", 100)
    # User u has 2u + 1 rows, and each of them has u as its weight and its rating's number of tags.
    frame = spark.range(900).selectExpr(
        "int(sqrt(id)) as userId", "id % 3 as rating", "repeat('t|', id % 3 + 1) as tags"
    )
    frame = frame.withColumn("weight", F.col("userId"))
    label = {"column": "rating", "group": "userId", "weight": "weight"}
    sections = {
        "features": {"multi_hot": ["tags"]},
        "model": {"type": "dlrm", "loss": "listnet"},
        "split": {"fractions": [1, 0, 0]},
    }

    _, job = prepared_from(ratings_config(tmp_path, label=label, **sections), frame)

    batch = all_rows(job, job.training_rows)
    lists = np.split(batch.columns["weight"], np.cumsum(batch.lengths["label"])[:-1])
    mean_weight = sum(user * (2 * user + 1) for user in range(30)) / 900
    assert sorted(np.round(weights * mean_weight).tolist() for weights in lists) == [
        [user] * (2 * user + 1) for user in range(30)
    ]
    assert (batch.columns["lengths0"] == batch.columns["label"] + 1).all()
    assert len(batch.columns["ids0"]) == 1800
    assert max(group.rows for group in job.training_rows) == 4
    with pytest.raises(RecSparkError, match=r"userId 29 has 59 rows, and label\.max_list_length is 58"):
        prepare(context_of(ratings_config(tmp_path, label=label | {"max_list_length": 58}, **sections)))
    with pytest.raises(RecSparkError, match="has changed since ingest ran"):
        prepare(context_of(ratings_config(tmp_path, label={"column": "rating", "group": "userId"}, **sections)))


TEXTS = ["", " ", "a", "a_b", "b_c", "c", "7", "007", "é", "日本語", "🙂", "a|é", "12345678901234567890", "x" * 50]
NUMBERS = [None, math.nan, math.inf, -math.inf, 0.0, -3.5, 7.0, 1e300]
ROW = st.fixed_dictionaries(
    {
        "text": st.none() | st.sampled_from(TEXTS) | st.text(max_size=5),
        "other text": st.none() | st.sampled_from(TEXTS),
        "big.id": st.none() | st.sampled_from([7, -1, 2**53 + 1, 2**63 - 1]) | st.integers(-(2**63), 2**63 - 1),
        "float id": st.sampled_from([None, math.nan, 7.0, 7.5]),
        "list": st.none() | st.lists(st.none() | st.sampled_from([7, 8, 2**53 + 1]), max_size=3),
        "joined": st.none() | st.sampled_from(TEXTS),
        "count": st.sampled_from(NUMBERS) | st.floats(),
    }
)
ROW_SCHEMA = (
    "text string, `other text` string, `big.id` long, `float id` double, list array<long>, joined string, count double"
)


@pytest.fixture(scope="module")
def fitted(spark, tmp_path_factory):
    """Features of every kind, with a vocabulary in several parts."""
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("fitted")

    def pick(values):
        return values[int(len(values) * generator.random() ** 2)]

    rows = [
        (
            pick(TEXTS),
            pick(TEXTS),
            pick([7, 2**53 + 1, None]),
            pick([7.0, 7.5]),
            [pick([7, 2**53 + 1])],
            pick(TEXTS),
            pick(NUMBERS),
        )
        for _ in range(300)
    ]
    features = Features(
        categorical=[
            {"column": "text", "max_size": 5},
            {"column": "other text", "hash_buckets": 3},
            "big.id",
            "float id",
        ],
        crosses=[
            {"columns": ["text", "other text"], "min_count": 3},
            {"columns": ["big.id", "text"], "hash_buckets": 9},
        ],
        multi_hot=["list", "joined"],
        numeric=[{"column": "count", "buckets": 4}],
    )
    frame = spark.createDataFrame(rows, ROW_SCHEMA).withColumn("y", F.lit(1.0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitted_ids, "KEYS_PER_SHARD", 10)
        patch.setattr(id_frequencies, "IDS_PER_BUCKET", 500)
        fitted_ids.fit_features(
            frame,
            features,
            label="y",
            min_count=1,
            max_rows=len(rows),
            folder=str(folder),
            scratch=str(folder / "scratch"),
        )
    return str(folder), rows


def test_max_size_and_min_count_keep_the_most_frequent_ids_in_order(fitted):
    folder, rows = fitted
    encoder = Encoder(folder)
    request = pd.DataFrame(
        [
            dict(
                zip(
                    ["text", "other text", "big.id", "float id", "list", "joined", "count"],
                    map(list, zip(*rows, strict=True)),
                    strict=True,
                )
            )
        ]
    )

    encoded = encoder.encode(request_columns(request, encoder.features.columns, lists=["list", "joined"]))

    by_index = np.bincount(encoded["ids0"])
    assert by_index[2:].tolist() == [count for _, count in Counter(row[0] for row in rows if row[0]).most_common(5)]
    frequent = [count for pair, count in Counter(row[:2] for row in rows).most_common() if count >= 3 and any(pair)]
    assert np.bincount(encoded["ids4"])[2:].tolist() == frequent
    assert len(encoder.features.parts) > 2
    present = np.array([row[-1] for row in rows if row[-1] is not None and math.isfinite(row[-1])])
    assert encoder.features.ids[-1].boundaries == tuple(
        np.unique(np.quantile(present, [0.25, 0.5, 0.75], method="inverted_cdf"))
    )


@settings(max_examples=12)
@given(rows=st.lists(ROW, min_size=8, max_size=40))
def test_spark_and_the_served_model_encode_alike_and_no_index_leaves_its_table(spark, fitted, rows):
    folder, encoder = fitted[0], Encoder(fitted[0])
    features = encoder.features
    frame = spark.createDataFrame(rows, ROW_SCHEMA).withColumns({SPLIT: F.lit("train"), ROW_HASH: F.lit(0)})
    request = pd.DataFrame([{name: [row[name] for row in rows] for name in features.columns}])

    split = SplitRows(frame.withColumn(ROW_HASH, F.lit(0).cast("long")), [], SplitParameters(), None)
    encoded, types = encode(split, features, folder=folder, targets={}, seed=0)
    on_spark = (
        encoded.each(lambda batch: batch.select(list(types))).frame(", ".join(map(" ".join, types.items()))).toArrow()
    )
    served = encoder.encode(request_columns(request, features.columns, lists=features.list_columns))

    for name, values in served.items():
        np.testing.assert_array_equal(unpack(on_spark[name].combine_chunks(), values.dtype.name), values, name)
        assert np.isfinite(values).all()
    for position, feature in enumerate(features.ids):
        assert 0 <= served[f"ids{position}"].min() <= served[f"ids{position}"].max() < feature.rows
