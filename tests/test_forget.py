"""`forget`: no file holds the id afterwards, and nobody else's score changes."""

import gzip

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.tiles import whole_weights
from rec_spark.features.encoder import Encoder
from rec_spark.features.keys import crossed, uncrossed
from rec_spark.stages import forget, purge
from rec_spark.workspace.context import Context
from rec_spark.workspace.model_copies import model_for_inference
from tests.commands import run
from tests.configs import context_of, ratings_config
from tests.shop import write_shop

# It sorts before every other id, so it is the minimum in Parquet's and Delta's statistics.
PERSON = "0-person-7f3a9c"


def files_that_hold(folder, text):
    def content(path):
        if path.suffix == ".parquet":
            return path.read_bytes() + str(pq.read_table(path, partitioning=None).to_pydict()).encode()
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    return [
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and text.encode() in content(path)
    ]


def test_a_cross_is_taken_apart_whatever_its_values_hold():
    columns = [["a:1", "é", ""], ["2:", ":", "x"], ["", "3", "4:4:4"]]

    assert [each.to_pylist() for each in uncrossed(crossed(list(map(pa.array, columns))), 3)] == columns


def test_an_empty_column_beside_the_ids_is_passed_over_and_a_filled_one_is_refused(spark, tmp_path):
    context, ids = context_of(ratings_config(tmp_path)), tmp_path / "ids.csv"

    ids.write_text("userId,\n7,\n")
    assert forget._read_ids(context, str(ids), None, frozenset()) == {"userId": pa.array(["7"])}

    ids.write_text("userId,email\n7,a@example.com\n")
    with pytest.raises(RecSparkError, match="has email, but each column must hold ids"):
        forget._read_ids(context, str(ids), None, frozenset())


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.long
@pytest.mark.latest
@pytest.mark.usefixtures("in_process")
def test_after_a_purge_that_is_killed_twice_no_file_has_the_id_and_other_scores_are_unchanged(
    spark, tmp_path, monkeypatch
):
    shop, settings = write_shop(tmp_path, rows=2500)
    for name in ("purchases", "users"):
        frame = getattr(shop, name)
        frame.assign(userId=frame.userId.map(lambda user: f"u{user}" if user else PERSON)).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    with (tmp_path / "purchases.csv").open("a") as file:
        file.write(f"{PERSON},5,yesterday\n{PERSON},5,1700000000,extra\nu1,5,yesterday\n")
    settings |= {
        "features": {"categorical": ["userId", "itemId"], "crosses": [["userId", "budget"]]},
        "model": {"type": "two_tower", "query": ["userId", "userId_x_budget"], "candidate": ["itemId"], "dim": 8},
        "train": {"epochs": 1, "refit": True, "export": "int8"},
        "evaluate": {"als": False, "by": "userId"},
    }
    pipeline, work, person = Pipeline(settings), tmp_path / "work", pd.DataFrame({"USERID": [PERSON]})
    source = (tmp_path / "purchases.csv").read_bytes()
    pairs = {"userId": ["u1", "u2", PERSON, "nobody"], "itemId": ["5"] * 4}
    before = mlflow.pyfunc.load_model(pipeline.run().model_uri).predict(pairs)
    context = Context(pipeline.config)
    row = Encoder(model_for_inference(context, None)[0].features).indices_of("userId", pa.array([PERSON]))[0]
    held_at_first = files_that_hold(work, PERSON)

    with pytest.raises(RecSparkError, match="not confirmed"):
        pipeline.forget(
            person, purge=True, confirm=lambda targets: not any("version 1 of shop" in each for each in targets)
        )
    with pytest.raises(RecSparkError, match="each column must hold ids"):
        pipeline.forget(person.assign(reason="asked"))
    assert set(held_at_first) <= set(files_that_hold(work, PERSON))
    for module, step in ((forget, "add_version"), (purge, "_delete_artifacts")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(module, step, interrupt)
            pipeline.forget(person, purge=True)
        assert mlflow.pyfunc.load_model("models:/shop@champion").predict(pairs)[:2] == before[:2]
    pipeline.forget(person, purge=True)
    assert files_that_hold(work, PERSON) == []
    pipeline.ingest(force=True)

    assert len(held_at_first) > 8
    assert files_that_hold(work, PERSON) == []
    assert (tmp_path / "purchases.csv").read_bytes() == source
    after = mlflow.pyfunc.load_model("models:/shop@champion").predict(pairs)
    assert after == [*before[:2], before[3], before[3]] != before
    assert [version.version for version in context.tracking.versions()] == [2]
    assert not whole_weights(model_for_inference(context, None)[0].weights)["table0"][row].any()
    raw, rejects = (spark.read.format("delta").load(str(work / "shop/tables" / name)) for name in ("raw", "rejects"))
    assert (raw.count(), rejects.count()) == ((shop.purchases.userId != 0).sum(), 1)
    assert Pipeline(settings | {"train": settings["train"] | {"init_from": "champion"}}).run().promoted
    assert files_that_hold(work, PERSON) == []


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_an_item_is_forgotten_from_a_delta_source_that_stays_as_it_is_and_a_job_must_confirm_a_purge(spark, tmp_path):
    shop, settings = write_shop(tmp_path, rows=1500)
    table = str(tmp_path / "purchases")
    spark.createDataFrame(shop.purchases).write.format("delta").save(table)
    history = {"column": "itemId", "by": "userId", "length": 5}
    settings["data"] |= {"source": table, "repeats": True}
    settings |= {
        "features": {"categorical": ["userId", "itemId"], "history": history},
        "model": {"type": "two_tower", "query": ["userId", "history"], "candidate": ["itemId"], "dim": 8},
        "train": {"epochs": 1},
        "evaluate": {"als": False},
    }
    pipeline = Pipeline(settings)
    pipeline.run()
    (tmp_path / "conf.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "ids.csv").write_text("itemId\n8.0\n")

    unconfirmed = run("rec-spark", "forget", "conf.yaml", "--input", "ids.csv", "--purge", cwd=tmp_path, status=1)
    pipeline.forget(str(tmp_path / "ids.csv"))

    assert "add --yes" in unconfirmed
    served = mlflow.pyfunc.load_model("models:/shop@champion").predict({"userId": [0, 1]}, params={"top": 100})
    assert [set(items) for items in served] == [set(shop.purchases.itemId) - {8}] * 2
    assert 8 not in np.unique(pipeline.recommend(top=100).toPandas().itemId)
    assert 8 in mlflow.pyfunc.load_model("models:/shop/1").predict({"userId": [0]}, params={"top": 100})[0]
    pipeline.prepare()
    catalogue = spark.read.format("delta").load(str(tmp_path / "work/shop/tables/catalogue"))
    assert catalogue.where("itemId = 8").isEmpty()
    assert spark.read.format("delta").load(table).count() == 1500
