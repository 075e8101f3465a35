"""Texts and vectors, by which a retriever places an item that has no events."""

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.features import Text
from rec_spark.features.fitted import FittedFeatures, IdFeature
from rec_spark.models.plain import PlainModel
from rec_spark.stages.ingest import ingest
from rec_spark.synthetic.reviews import WORDS
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest
from tests.configs import context_of
from tests.tiny_bert import write_tiny_bert

TASTES, OLD_ITEMS, NEW_ITEMS = 4, 120, 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Red MUG, <2> Cafés!", "red mug 2 cafe\u0301s"),
        ("红色杯, 大", "红 红色 色 色杯 杯 大"),
        ("USB线2m长度", "usb 线 2m 长 长度 度"),
        ("ｺｰﾋｰ", "コ コー ー ーヒ ヒ ヒー ー"),
        ("かぎ", "か かき\u3099 き\u3099"),
        ("เสื้อXL", "เ เสื้ สื้ สื้อ อ xl"),
        ("ສີແດງ", "ສີ ສີແ ແ ແດ ດ ດງ ງ"),
        ("ទឹក។ដី", "ទឹ ទឹក ក ដី"),
        ("ရေခဲ", "ရေ ရေခဲ ခဲ"),
    ],
)
def test_a_text_is_cut_into_words_in_any_script_whatever_else_its_batch_holds(text, expected):
    feature, expected = IdFeature.declared_by(Text(column="a")), expected.split()

    alone, _ = feature.keys({"a": pa.array([text])})
    among_others, lengths = feature.keys({"a": pa.array(["杯", text, None])})

    assert alone.to_pylist() == expected
    assert (among_others.to_pylist(), lengths.tolist()) == (["杯", *expected, None], [1, len(expected), 1])


def test_a_feature_that_was_stored_without_bigrams_keeps_its_words():
    stored = IdFeature.model_validate({"name": "a", "kind": "multi_hot", "columns": ["a"], "rows": 9, "is_words": True})

    assert stored.keys({"a": pa.array(["红杯 เสื้อ"])})[0].to_pylist() == ["红", "杯", "เสื้อ"]


def test_a_rarer_word_counts_for_more_and_an_unknown_one_for_nothing():
    feature = IdFeature.declared_by(Text(column="a")).model_copy(update={"rows": 9})
    plain = PlainModel({"type": "dlrm", "biases": False}, FittedFeatures(ids=(feature,), numeric=()))
    rows = plain.bags["table0"].weight

    embeddings, _ = plain.inputs({"ids0": np.array([2, 8, 1, 0]), "lengths0": np.array([3, 1]), "label": np.zeros(2)})

    # The log of 8 is three times that of 2.
    torch.testing.assert_close(embeddings["table0"], torch.stack([(rows[2] + 3 * rows[8]) / 10**0.5, 0 * rows[0]]))


def shop(folder, feature):
    """Each user keeps to one taste, which an item's first word and its vector show."""
    generator = np.random.default_rng(0)
    tastes = np.arange(OLD_ITEMS + NEW_ITEMS) % TASTES
    items = pd.DataFrame(
        {
            "item": range(len(tastes)),
            "title": [f"{WORDS[taste]} {WORDS[taste]} {generator.choice(WORDS[TASTES:])}" for taste in tastes],
            "photo": list(np.eye(6)[tastes] + 0.2 * generator.normal(size=(len(tastes), 6))),
        }
    )
    items.to_parquet(folder / "items.parquet")
    users = generator.integers(80, size=2000)
    events = pd.DataFrame(
        {"user": users, "item": users % TASTES + TASTES * generator.integers(OLD_ITEMS // TASTES, size=2000)}
    )
    # The held-out rows have only new items.
    later = pd.DataFrame({"user": range(80), "item": OLD_ITEMS + np.arange(80) % NEW_ITEMS})
    pd.concat([events.assign(part="train"), later.assign(part="test")]).to_parquet(folder / "events.parquet")
    name = "photo" if "vector" in feature else "title"
    return items, {
        "name": "shop",
        "mlflow": {"gate": False},
        "workspace": str(folder),
        "data": {
            "source": str(folder / "events.parquet"),
            "joins": [{"source": str(folder / "items.parquet"), "key": "item"}],
        },
        "split": {"method": "column", "column": "part"},
        "features": {"categorical": ["user", "item"], **feature},
        "model": {"type": "two_tower", "query": ["user"], "candidate": ["item", name], "dim": 16},
        "train": {"epochs": 12, "reader": "arrow"},
        "evaluate": {"als": False},
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["words", "pretrained", "vector"])
def test_content_alone_places_an_item_that_has_no_events(spark, in_process, tmp_path, kind):
    feature = {"words": {"text": ["title"]}, "vector": {"vector": ["photo"]}}.get(kind)
    feature = feature or {"text": [{"column": "title", "pretrained": write_tiny_bert(tmp_path / "bert")}]}
    items, settings = shop(tmp_path, feature)
    pipeline = Pipeline(settings)

    result = pipeline.run()

    # No row has these ids, and training saw none of these texts.
    unseen = items[OLD_ITEMS:].assign(
        item=lambda rows: rows.item + 1000, title=lambda rows: rows.title + f" {WORDS[-1]}"
    )
    best = pipeline.recommend(top=5, candidates=unseen).toPandas()
    assert np.mean(best.user % TASTES == best.item % TASTES) > 0.9
    (new_items,) = (each for each in result.slices if (each.by, each.value) == ("item", "new"))
    assert new_items.methods["model"]["recall_at_50"] > 0.9
    request = best[:20].merge(unseen, on="item")
    served = mlflow.pyfunc.load_model(result.model_uri).predict(
        {name: request[name].tolist() for name in ("user", "item", "title", "photo")}
    )
    assert served == pytest.approx(request.score.tolist(), abs=1e-4)
    if kind == "vector":
        context = Context(pipeline.config)
        prepared = context.result_of(PrepareManifest)
        assert prepared.report[2].cardinality == OLD_ITEMS + NEW_ITEMS
        assert dict(context.resolved(prepared.table).read(spark).dtypes)["ids2"] == "int"
        with pytest.raises(RecSparkError, match="photo must hold null, or a list of 6 finite numbers"):
            mlflow.pyfunc.load_model(result.model_uri).predict({"user": [1], "item": [1], "photo": [[1.0]]})


def test_a_vector_of_another_length_or_with_nan_is_a_rejected_row(spark, tmp_path):
    cells = ["[1, 2]", "[3. 4.]", "", "[1, 2, 3]", "[1, NaN]"]
    pd.DataFrame({"photo": cells, "click": [0, 1, 0, 1, 0]}).to_csv(tmp_path / "a.csv", index=False)
    settings = {
        "name": "a",
        "workspace": str(tmp_path),
        "data": {"source": str(tmp_path / "a.csv"), "max_rejected": 0.5},
        "label": {"column": "click"},
        "features": {"vector": ["photo"]},
        "model": {"type": "dlrm"},
    }
    context = context_of(settings)

    ingested = ingest(context)

    stored = context.resolved(ingested.sources["train"].table).read(spark)
    assert sorted((row.photo for row in stored.collect()), key=str) == [None, [1, 2], [3, 4]]
    assert sorted(row.reason for row in context.resolved(ingested.rejects).read(spark).collect()) == [
        "photo '[1, 2, 3]' does not have 2 numbers, which features.vector needs",
        "photo '[1, NaN]' has NaN, an infinity, or something that is not a number",
    ]
