"""The paths that large data takes give what the plain paths give."""

import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from rec_spark.config.features import Features
from rec_spark.features import frequencies
from rec_spark.features.encoder import Encoder
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.lake import encoded_table, read_ahead
from rec_spark.lake.tasks import ArrowRows
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.recommenders.fitting import features as fitted_ids
from rec_spark.recommenders.fitting import id_frequencies


def test_ids_that_share_a_hash_keep_their_own_counts():
    entries = {"hash": [5, 5, 5, 5, 3], "feature": [0, 0, 1, 0, 0], "key": list("abaaz"), "count": [1, 2, 4, 8, 16]}

    merged = frequencies.merged([pa.table(entries, frequencies.SCHEMA)])

    assert [tuple(entry.values()) for entry in merged.to_pylist()] == [
        (3, 0, "z", 16),
        (5, 0, "a", 9),
        (5, 0, "b", 2),
        (5, 1, "a", 4),
    ]


def test_ids_are_numbered_by_count_and_hash_in_any_number_of_buckets_and_a_warm_start_appends(
    spark, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitted_ids, "KEYS_PER_SHARD", 40)
    generator = np.random.default_rng(0)
    expected = []
    parent = None
    for night, (highest, ids_per_bucket) in enumerate([(100, 10**6), (200, 150), (210, 10**6)]):
        monkeypatch.setattr(id_frequencies, "IDS_PER_BUCKET", ids_per_bucket)
        ids = [str(number) for number in (generator.random(900) ** 2 * highest).astype(int)]
        rows = spark.createDataFrame([(key, 1.0) for key in ids], "user string, y double").repartition(3)
        folder = str(tmp_path / str(night))
        places = {"folder": folder, "scratch": f"{folder}-scratch", "parent_folder": parent}

        fitted_ids.fit_features(rows, Features(categorical=["user"]), label="y", min_count=2, max_rows=900, **places)

        counts = Counter(ids)
        new = [key for key, count in counts.items() if count >= 2 and key not in expected]
        hashes = dict(zip(new, hash_keys(pa.array(new, pa.string()), salt_of("user")), strict=True))
        expected += sorted(new, key=lambda key: (-counts[key], hashes[key]))
        indices = Encoder(folder).encode({"user": pa.array([*expected, "never"])})["ids0"]
        assert indices.tolist() == [*range(2, len(expected) + 2), 1]
        parent = folder
    assert len(Encoder(parent).features.parts) > 2


@pytest.mark.core
def test_rows_that_are_shuffled_in_blocks_arrive_whole_in_their_splits_in_bounded_files_and_in_no_order(
    spark, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoded_table, "_MOST_ROWS_PER_FILE", 100)
    split = F.when(F.col("id") % 10 == 0, "test").otherwise("train")
    columns = [F.col("id").cast("int"), (-F.col("id") / 4).cast("float"), split, F.xxhash64("id"), F.xxhash64("id")]
    rows = spark.range(1000, numPartitions=3).select(*columns).toDF("row", "number", "split", "order", "key")
    encoded, types = ArrowRows.of_frame(rows), {"row": "int", "number": "float"}

    def written(name):
        groups = encoded_table.partition_row_groups(encoded_table.write_encoded(encoded, types, str(name), rows=1000))
        assert max(group.rows for group in groups["train"]) == 100
        blocks = {split: [read_with_arrow(group, ["row", "number"]) for group in groups[split]] for split in groups}
        assert all((block["number"] == -block["row"] / 4).all() for block in blocks["train"] + blocks["test"])
        return {split: np.concatenate([block["row"] for block in blocks[split]]).tolist() for split in blocks}

    first, second = written(tmp_path / "first"), written(tmp_path / "second")

    assert first == second
    assert sorted(first["test"]) == list(range(0, 1000, 10))
    assert sorted(first["train"]) == [row for row in range(1000) if row % 10]
    assert 0.4 < np.mean(np.diff(first["train"]) > 0) < 0.6


def test_a_worker_whose_write_waits_for_it_to_read_goes_on_and_keeps_its_rows_in_order(monkeypatch):
    monkeypatch.setattr(read_ahead, "_PATIENCE_SECONDS", 0.02)
    has_read_all = threading.Event()

    def batches():
        yield from (pa.record_batch([[number]], ["n"]) for number in range(5))
        has_read_all.set()

    results = read_ahead.reading_ahead_when_blocked(lambda rows: rows)(batches())
    first = next(results)

    assert has_read_all.wait(60)
    assert [batch["n"][0].as_py() for batch in (first, *results)] == [0, 1, 2, 3, 4]
