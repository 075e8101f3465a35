"""Text classifiers, from tokens to the registry."""

import json
import shutil
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import transformers
from sklearn import metrics as theirs

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.text import TextOptions
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.text.metrics import ClassMetrics
from rec_spark.text.pretrained import write_spec
from rec_spark.text.tasks import LabelSpec, Multiclass
from rec_spark.text.tokens import Tokenizer, padded
from rec_spark.workspace.manifests import PrepareManifest
from rec_spark.workspace.model_copies import find_model
from tests.configs import compare_with_itself
from tests.tiny_bert import write_tiny_bert

ODD = ["", None, "great " * 5000, "=ünknown"]


@pytest.mark.parametrize("classes", [2, 4])
def test_the_metrics_equal_scikit_learns(classes):
    generator = np.random.default_rng(classes)
    labels = generator.integers(classes, size=200)
    sampling_probabilities = (generator.dirichlet(np.ones(classes), 200) + 0.2 * np.eye(classes)[labels]) / 1.2
    metrics, predicted = ClassMetrics(classes), sampling_probabilities.argmax(axis=1)
    totals = np.zeros(metrics.size)

    for rows in (slice(0, 50), slice(50, 50), slice(50, 200)):
        metrics.add(totals, np.log(sampling_probabilities[rows]), labels[rows])

    assert metrics.summarize(totals) == pytest.approx(
        {
            "mcc": theirs.matthews_corrcoef(labels, predicted),
            "accuracy": theirs.accuracy_score(labels, predicted),
            "f1": theirs.f1_score(labels, predicted, average="binary" if classes == 2 else "macro"),
            "log_loss": theirs.log_loss(labels, sampling_probabilities),
        }
    )


def spec_of(pretrained, folder, columns=("a",), **keys):
    options = TextOptions(type="text_classifier", pretrained=str(pretrained), **keys)
    task = Multiclass((0, 1), LabelSpec())
    write_spec(options, columns, task, folder=str(folder / "features"), cache=str(folder / "cache"))
    return Tokenizer(str(folder / "features"))


@pytest.mark.core
def test_pairs_are_tokenized_cut_and_padded_as_transformers_does_it(tmp_path):
    tokenizer = spec_of(write_tiny_bert(tmp_path / "bert"), tmp_path, ("a", "b"))
    first, second = ["the film was great", "dull " * 99, "it"], ["i found it poor", "very plain", "was"]

    ours = padded(tokenizer.spec, *tokenizer.encode({"a": pa.array(first), "b": pa.array(second)}))

    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")
    expected = reference(first, second, padding=True, truncation=True, max_length=24)
    assert {name: array.tolist() for name, array in ours.items()} == dict(expected)


def test_pickled_weights_and_a_folder_with_no_model_are_refused(tmp_path):
    folder = write_tiny_bert(tmp_path / "bert")
    shutil.move(f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin")

    with pytest.raises(RecSparkError, match="Weights that are pickled are never loaded"):
        spec_of(folder, tmp_path)
    with pytest.raises(RecSparkError, match="which is no folder or Hub model that loads"):
        spec_of(tmp_path, tmp_path)


def test_a_revision_chooses_among_the_hubs_snapshots(tmp_path, monkeypatch):
    cached = tmp_path / "hub/models--team--bert"
    (cached / "refs").mkdir(parents=True)
    for revision, commit, positions in (("main", "a" * 40, 24), ("short", "b" * 40, 16)):
        (cached / "refs" / revision).write_text(commit)
        write_tiny_bert(cached / "snapshots" / commit, positions=positions)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    default, chosen = (spec_of("team/bert", tmp_path / str(each), revision=each).spec for each in (None, "short"))

    assert (default.max_length, chosen.max_length) == (24, 16)


def test_held_out_rows_add_no_class_and_an_unlabelled_test_source_is_not_used(spark, tmp_path, capsys):
    generate_reviews(60).assign(label=-1).to_csv(tmp_path / "test.csv", index=False)
    overrides = {
        "workspace": str(tmp_path),
        "data": {"test": str(tmp_path / "test.csv")},
        "model.pretrained": write_tiny_bert(tmp_path / "bert"),
    }
    pipeline = Pipeline.from_yaml("conf/text.yaml", overrides=overrides, source=generate_reviews(100))

    pipeline.ingest()
    pipeline.prepare()

    prepared = json.loads(next(tmp_path.glob("*/prepare.json")).read_text())
    assert json.loads(next(tmp_path.rglob("text.json")).read_text())["classes"] == ["bad", "fair", "good"]
    assert prepared["rows"]["test"] == 0
    assert "60 test rows have a label that training lacks, such as -1" in " ".join(capsys.readouterr().err.split())


@pytest.fixture(scope="module")
def reviews(spark, tmp_path_factory):
    """The example config with a tiny network, on two real ranks."""
    folder = tmp_path_factory.mktemp("reviews")
    train, validation = generate_reviews(901), generate_reviews(120, seed=1)
    train.loc[: len(ODD) - 1, "sentence"] = ODD
    validation.loc[:19, "label"] = "fair"
    overrides = {
        "workspace": str(folder),
        "data": {"source": str(folder / "train.csv"), "validation": str(folder / "validation.csv")},
        "split.fractions": [1, 0, 0],
        "model.pretrained": write_tiny_bert(folder / "bert"),
        "train": {"processes": 2, "epochs": 8, "learning_rate": 0.003, "batch_size": 16, "keep": 2},
    }
    train.to_csv(folder / "train.csv", index=False)
    validation.to_csv(folder / "validation.csv", index=False)
    pipeline = Pipeline.from_yaml("conf/text.yaml", overrides=overrides)
    result = pipeline.run()
    for pretrained in ("bert", "_downloads"):
        shutil.rmtree(folder / pretrained)
    return SimpleNamespace(pipeline=pipeline, result=result, validation=validation, folder=folder)


@pytest.mark.slow
def test_score_reproduces_the_figure_that_training_logged(reviews):
    scored = reviews.pipeline.score(reviews.folder / "validation.csv").toPandas()

    logged = mlflow.MlflowClient(reviews.result.tracking_uri).get_metric_history(
        reviews.result.run_id, "validation/mcc"
    )
    actual = theirs.matthews_corrcoef(scored.label, scored.prediction)
    assert actual == pytest.approx(max(point.value for point in logged)) == reviews.result.metrics["mcc"]
    assert 0.75 < actual < 1
    low, high = reviews.result.intervals["accuracy"]
    accuracy = (scored.label == scored.prediction).mean()
    assert (high - low) / 2 == pytest.approx(2 * (accuracy * (1 - accuracy) / len(scored)) ** 0.5, rel=0.5)


@pytest.mark.slow
def test_the_gate_pairs_two_classifiers_row_by_row(reviews):
    context = reviews.pipeline._context

    paired = compare_with_itself(context, context.result_of(PrepareManifest), find_model(context, "1"), "validation")

    assert paired.methods["champion"]["mcc"] == pytest.approx(reviews.result.metrics["mcc"])
    assert paired.differences["champion"]["mcc"] == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.slow
def test_the_registered_model_needs_no_pretrained_files_and_takes_empty_null_and_long_texts(reviews):
    model, texts = mlflow.pyfunc.load_model(reviews.result.model_uri), ["the plot was awful", "superb book", *ODD]

    answered = model.predict({"sentence": texts})

    assert answered.prediction[:2].tolist() == ["bad", "good"]
    assert answered.score.between(1 / 2, 1).all()
    on_spark = reviews.pipeline.score(pd.DataFrame({"sentence": texts}), batch_size=1)
    pd.testing.assert_frame_equal(on_spark[["prediction", "score"]], answered, atol=1e-5)
    assert model.predict({"sentence": []}).empty
