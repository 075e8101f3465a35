"""A task's hashes are Spark's."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from rec_spark.lake.xxhash import xxhash64


@pytest.mark.core
def test_numpy_hashes_text_of_every_length_and_numbers_as_spark_does(spark):
    generator = np.random.default_rng(0)
    texts = pa.array(["".join(generator.choice(list("ab0 é日"), size)) for size in range(140)])
    longs = generator.integers(-(2**63), 2**63, 140)
    floats = np.concatenate([[0.0, -0.0, np.nan, np.inf], generator.normal(size=136)]).astype(np.float32)
    frame = spark.createDataFrame(pa.table({"text": texts, "long": longs, "float": floats}))

    expected = frame.select(F.xxhash64(F.lit(0), "text", "long", "float", F.lit("7"), F.lit(2**40))).collect()

    assert xxhash64(0, texts, longs, floats, "7", 2**40).tolist() == [value for (value,) in expected]
