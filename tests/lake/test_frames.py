"""pandas and polars frames cross to Spark and back with no value changed."""

from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rec_spark import RecSparkError
from rec_spark.lake.frames import to_input_library, to_spark

pytestmark = pytest.mark.core
LONG = 2**60 + 1


def test_score_gives_back_a_pandas_frames_own_columns_exactly(movies):
    times = pd.to_datetime(["2024-03-31 01:30:00.000000001"] * 4)
    rows = pd.DataFrame(
        {
            "userId": [1, "1", 2.0, None],
            "movieId": pd.Categorical([31, 31, 7, 3], categories=[99, 31, 7, 3], ordered=True),
            "order": pd.array([LONG, None, 1, 2], dtype="Int64"),
            "zoned": times.tz_localize("Asia/Kolkata"),
            "naive": times,
            "waited": pd.to_timedelta([1, 2, 3, None]),
            "unsigned": np.array([2**64 - 1, 0, 1, 2], np.uint64),
            "half": np.ones(4, np.float16),
            "month": pd.period_range("2024-01", periods=4, freq="M"),
            "tags": [[1, "a"], [], None, [2]],
            7: None,
            "Tags": [[1], 2, None, {"a": 1}],
            "nothing": [[], [], [], []],
        }
    ).set_axis(pd.MultiIndex.from_arrays([list("bbaa"), [2, 2, 1, 0]], names=["x", "y"]))
    plain = pd.DataFrame({"userId": ["1", "1", "2", None], "movieId": [31, 31, 7, 3]})

    scored = movies.pipeline.score(rows)

    pd.testing.assert_frame_equal(scored.drop(columns=["score", "model_version"]), rows, check_exact=True)
    assert scored.score.tolist() == pytest.approx(movies.pipeline.score(plain).score.tolist())
    assert scored.score.nunique() == 3


def test_score_gives_back_the_best_rows_of_a_polars_frame_exactly(movies):
    rows = pl.DataFrame(
        {
            "userId": pl.Series([2, 1, 2], dtype=pl.UInt32),
            "movieId": pl.Series(["7", "31", "3"], dtype=pl.Categorical),
            "order": [LONG, None, LONG + 2],
            "at": pl.Series([1, 2, 3]).cast(pl.Datetime("ns", "Asia/Kolkata")),
            "opens": [time(9), time(10), None],
        }
    )
    scores = movies.pipeline.score(rows)["score"]

    best = movies.pipeline.score(rows, group="userId", top=1)

    assert_frame_equal(best.drop("score", "rank", "model_version"), rows[[0, 1] if scores[0] > scores[2] else [1, 2]])


def test_a_long_id_beside_a_null_comes_back_whole_from_a_series(spark):
    users = pd.Series([LONG, None], dtype="Int64", name="user.id")

    pd.testing.assert_frame_equal(to_input_library(users, to_spark(spark, users)), users.to_frame(), check_exact=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.Series([1]), "The Series has no name"),
        (pd.DataFrame(), "has no columns"),
        (pd.Index([1]), "and not Index"),
        (pl.LazyFrame({"a": [1]}), "and not LazyFrame"),
    ],
)
def test_rows_that_are_no_table_get_a_message(spark, rows, message):
    with pytest.raises(RecSparkError, match=message):
        to_spark(spark, rows)


def test_a_column_that_is_null_in_every_row_is_written_to_a_table_and_to_a_csv_file(movies, tmp_path):
    rows = pd.DataFrame({"userId": None, "movieId": [31, 7], "note": [" padded ", 'a "b", c']})

    scores = movies.pipeline.score(rows, tmp_path / "out.csv").score
    movies.pipeline.score(rows, tmp_path / "table")

    for output in ("out.csv", "table"):
        again = movies.pipeline.score(tmp_path / output, column="again").toPandas().sort_values("note")
        assert (again.userId.tolist(), again.note.tolist()) == ([None, None], rows.note.tolist())
        assert again.again.tolist() == pytest.approx(scores.tolist())
