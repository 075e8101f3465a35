"""The registered model, through every way of calling it."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
import requests
import torch
from pyspark.sql import functions as F

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.manifest import Tile, Weights
from rec_spark.bundle.tiles import write_tile
from rec_spark.cli import main
from rec_spark.models.network import Table
from rec_spark.serving import request as request_module
from rec_spark.serving.store import StoredTable, TieredTable
from rec_spark.training.rank import free_port as free_port
from rec_spark.workspace.context import Context
from tests.commands import BIN, serving
from tests.isolated import predict_in_isolation

INTEGERS = {"userId": [1, 2, 999_999, None], "movieId": [31, 7, 7, 3]}
STRINGS = {"userId": ["1", "2", "nobody", None], "movieId": ["31", "7", "7", "3"]}


@pytest.fixture(scope="module")
def folder(movies):
    Context(movies.pipeline.config).tracking.make_default()
    return mlflow.artifacts.download_artifacts("models:/movies@champion")


@pytest.fixture(scope="module")
def model(folder):
    return mlflow.pyfunc.load_model(folder)


@pytest.fixture(scope="module")
def expected(model):
    scores = model.predict(INTEGERS)
    assert len(set(scores)) == 4
    assert all(type(score) is float and 0 < score < 1 for score in scores)
    return pytest.approx(scores, abs=1e-6)


@pytest.mark.parametrize(
    "model_input",
    [
        STRINGS,
        pd.DataFrame(INTEGERS),
        pd.DataFrame(INTEGERS, dtype="Int64", index=[9, 8, 7, 6]),
        pd.DataFrame(STRINGS).assign(extra=1),
        {"userId": [1.0, "2", 10**25, float("nan")], "movieId": np.array([31, 7, 7, 3])},
        {"userId": [1, 2, 999_999, None], "movieId": pd.Series([31, 7, 7, 3], index=[5, 6, 7, 8])},
    ],
    ids=["strings", "frame", "nullable frame", "frame of strings", "mixed", "a series"],
)
@pytest.mark.core
def test_ids_of_any_type_give_the_same_scores(model, expected, model_input):
    assert model.predict(model_input) == expected


def test_one_row_and_no_rows_work(model):
    first = pytest.approx(model.predict(INTEGERS)[:1], abs=1e-6)

    for one in ({"userId": [1], "movieId": [31]}, {"userId": "1", "movieId": 31}, pd.DataFrame(STRINGS)[:1]):
        assert model.predict(one) == first
    assert model.predict({"userId": [], "movieId": []}) == model.predict(pd.DataFrame(STRINGS)[:0]) == []


@pytest.mark.parametrize(
    ("model_input", "message"),
    [
        ({"userId": [1]}, "The request has no movieId"),
        ({"movieId": [1]}, "The request has no userId"),
        ({"userId": [1, 2], "movieId": [3]}, r"'movieId': \[3\].* must be of the same length"),
        ({"userId": ["1"], "movieId": ["3", "4"]}, r"movieId has 2 value\(s\), but userId has 1"),
        ({"userId": [1e17], "movieId": [3]}, "userId has the id 1e.17, a float too large to be exact"),
        ({"userId": [[1], [2]], "movieId": [3, 4]}, "userId holds list"),
    ],
)
@pytest.mark.core
def test_a_bad_request_gets_a_message_that_names_the_column(model, model_input, message):
    with pytest.raises(mlflow.MlflowException, match=message):
        model.predict(model_input)


def test_a_request_past_the_limit_is_refused():
    rows = request_module.MAX_ROWS + 1

    with pytest.raises(RecSparkError, match="the limit is 5,000,000"):
        request_module.request_columns(pd.DataFrame({"a": np.zeros(rows, np.int8)}), ["a"])


def test_the_model_has_signatures_and_an_example_and_no_pickle(model, folder):
    assert model.metadata.get_input_schema().input_names() == ["userId", "movieId", "seen", "events"]
    assert model.metadata.get_output_schema().numpy_types() == [np.float64]
    assert len(model.predict(model.input_example)) == 2
    assert not [path for path in Path(folder).rglob("*") if path.suffix in (".pkl", ".pickle", ".pt", ".ckpt")]
    assert "spark" not in Path(folder, "requirements.txt").read_text()


def test_the_model_loads_where_spark_torchrec_and_rec_spark_cannot_be_imported(folder, expected, tmp_path):
    assert predict_in_isolation(folder, INTEGERS, tmp_path) == expected


def test_mlflows_server_gives_the_same_scores(folder, expected, tmp_path):
    port = free_port()
    options = ("-m", folder, "--env-manager=local", "-h", "127.0.0.1", "-p", port)

    def post(body):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)

    with serving(BIN / "mlflow", "models", "serve", *options, port=port, cwd=tmp_path):
        split = {"columns": list(STRINGS), "data": list(zip(*STRINGS.values(), strict=True))}
        for body in ({"inputs": INTEGERS}, {"inputs": STRINGS}, {"dataframe_split": split}):
            assert post(body).json()["predictions"] == expected
        refused = post({"inputs": {"userId": ["1", "2"], "movieId": ["3"]}})
        assert (refused.status_code, "movieId has 1 value" in refused.json()["message"]) == (400, True)
        refused = post({"inputs": INTEGERS, "params": {"tpo": 3}})
        assert (refused.status_code, "no param tpo" in refused.json()["message"]) == (400, True)


@pytest.mark.core
def test_spark_udf_gives_the_same_scores(spark, folder, expected):
    predict = mlflow.pyfunc.spark_udf(spark, folder, env_manager="local")
    integers = spark.createDataFrame(zip(*INTEGERS.values(), strict=True), "userId long, movieId long").coalesce(1)
    strings = spark.createDataFrame(zip(*STRINGS.values(), strict=True), "userId string, movieId string").coalesce(1)

    assert [row[0] for row in integers.select(predict("userId", "movieId")).collect()] == expected
    assert [row[0] for row in strings.select(predict(F.struct("userId", "movieId"))).collect()] == expected


@pytest.mark.core
def test_score_writes_one_csv_with_every_column_as_it_came_and_no_formula(movies, expected, tmp_path):
    (tmp_path / "in.csv").write_text('USERID,movieId,note\n1,31,=1+1\n2,7,"a,""b"""\nnobody,7,-4.50\n,3,007\n')

    assert (
        main(["score", str(movies.conf), "--input", str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")])
        == 0
    )

    scored = pd.read_csv(tmp_path / "out.csv", dtype={"note": str})
    assert list(scored) == ["userId", "movieId", "note", "score", "model_version"]
    assert (scored.score.tolist(), scored.note.tolist()) == (expected, ["'=1+1", 'a,"b"', "-4.50", "007"])


@pytest.mark.parametrize("destination", ["path", "default.scores"])
@pytest.mark.core
def test_score_writes_delta_from_the_best_checkpoint_in_batches_of_any_size(
    spark, movies, expected, tmp_path, destination
):
    rows = zip(*INTEGERS.values(), range(4), strict=True)
    frame = spark.createDataFrame(rows, "userId long, movieId int, `the.row` long")
    output = str(tmp_path / "scores") if destination == "path" else destination

    movies.pipeline.score(frame, output, checkpoint="best", batch_size=1, device="cpu")

    written = spark.read.format("delta").load(output) if destination == "path" else spark.table(output)
    assert written.dtypes == [*frame.dtypes, ("score", "double"), ("model_version", "string")]
    assert [row.score for row in written.orderBy("`the.row`").collect()] == expected


def test_a_pandas_frame_keeps_its_order_and_index_through_ranking_and_the_output_has_no_extra_column(movies, tmp_path):
    rows = pd.DataFrame({"userId": [2, 1, 2, 1, 3], "movieId": [7, 31, 3, 7, 7]}, index=list("edcba"))

    scored = movies.pipeline.score(rows, tmp_path / "out.csv", group="userId")

    pd.testing.assert_frame_equal(scored[["userId", "movieId"]], rows)
    assert list(scored) == list(pd.read_csv(tmp_path / "out.csv")) == [*rows, "score", "rank", "model_version"]


def test_the_unreadable_rows_that_are_allowed_are_kept_with_no_score(movies, tmp_path):
    (tmp_path / "in.csv").write_text("userId,movieId\n1,2,3\n" + "1,2\n" * 200)
    pipeline = Pipeline.from_yaml(movies.conf, overrides={"data.max_rejected": 0.01})

    scores = [row.score for row in pipeline.score(tmp_path / "in.csv").collect()]

    assert (len(scores), scores.count(None)) == (201, 1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("userId\n1\n", {}, "The model names 'movieId', but"),
        ("userId,movieId,Score\n1,2,3\n", {}, "has a column named 'score' already"),
        ("userId,movieId\n1,2,3\n", {}, "1 of the 1 rows"),
        (
            "userId,movieId\n1,2\n",
            {"checkpoint": 3},
            "There is no checkpoint 3. Choose best, last, or one of the steps",
        ),
        ("userId,movieId\n1,2\n", {"model": "models:/movies/9"}, "There is no model at models:/movies/9"),
        ("userId,movieId\n1,2\n", {"device": "tpu"}, "The device is auto, cpu, cuda"),
    ],
)
def test_a_score_that_fails_leaves_the_last_output_alone(movies, tmp_path, content, options, message):
    (tmp_path / "in.csv").write_text(content)
    (tmp_path / "out.csv").write_text("last night's")

    with pytest.raises(RecSparkError, match=message):
        movies.pipeline.score(tmp_path / "in.csv", tmp_path / "out.csv", overwrite=True, **options)

    assert (tmp_path / "out.csv").read_text() == "last night's"


@pytest.mark.core
def test_an_error_in_a_worker_reaches_the_user_as_its_own_message(spark, movies, tmp_path):
    frame = spark.createDataFrame([(1e17, 1)], "userId double, movieId long")

    with pytest.raises(RecSparkError, match=r"^userId has the id 1e\+17"):
        movies.pipeline.score(frame, tmp_path / "out.csv")
    with pytest.raises(RecSparkError, match="is not a Delta table, and is not empty"):
        movies.pipeline.score(frame, movies.folder)


@pytest.mark.parametrize("cache_share", [0, 0.3, 1])
@pytest.mark.parametrize(("kind", "tolerance"), [("float32", 0), ("float16", 1e-3), ("int8", 1 / 255 / 2 + 1e-6)])
@pytest.mark.core
def test_tiles_of_any_shape_and_type_with_any_cache_give_the_tables_rows(tmp_path, kind, tolerance, cache_share):
    table = torch.rand(10, 8)
    tiles = [
        Tile(row=0, column=0, rows=10, width=4),
        Tile(row=0, column=4, rows=6, width=4),
        Tile(row=6, column=4, rows=4, width=4),
    ]
    for tile in tiles:
        write_tile(str(tmp_path), "t", tile, table[tile.row :][: tile.rows, tile.column : tile.column + 4], kind=kind)
    stored = StoredTable(tmp_path, Table("t", "user", 0, 10, 8, 0.0), tiles, kind)

    actual = TieredTable(stored, torch.device("cpu"), cache_share=cache_share).look_up(
        np.int32([9, 0, 3, 6]), np.int32([1, 3])
    )

    torch.testing.assert_close(actual, torch.stack([table[9], table[[0, 3, 6]].mean(0)]), atol=tolerance + 1e-7, rtol=0)


def test_a_format_from_a_later_release_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99}))

    with pytest.raises(
        RecSparkError, match=r"^\S+ is in format 99, and this release of rec_spark reads formats up to 3"
    ):
        Weights.read(str(tmp_path / "manifest.json"))


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.core
def test_a_small_frame_is_scored_without_starting_spark_and_as_spark_scores_it(movies, library, monkeypatch):
    rows = library.DataFrame({"note": ["a", None, "c"], "userId": [1, 2, 10**6], "movieId": ["31", None, "7"]})
    on_spark = movies.pipeline.score(rows, column="liked")
    monkeypatch.setattr("rec_spark.stages.score.would_start_local_session", lambda: True)
    monkeypatch.setattr("rec_spark.workspace.context.get_session", None)

    here = Pipeline.from_yaml(movies.conf).score(rows, column="liked")

    assert (list(here.columns), list(here.dtypes)) == (list(on_spark.columns), list(on_spark.dtypes))
    assert list(here["liked"]) == pytest.approx(list(on_spark["liked"]), abs=1e-6)
    assert list(here["liked_model_version"]) == list(on_spark["liked_model_version"])
    assert list(rows.columns) == ["note", "userId", "movieId"]
