"""The training loop, on one rank in this process."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from rec_spark import RecSparkError
from rec_spark.bundle.manifest import Bundle
from rec_spark.bundle.tiles import whole_weights
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.models.network import build_network
from rec_spark.models.plain import PlainModel
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import FEATURES, interacting_rows, random_rows
from rec_spark.training.fit import has_bfloat16, uses_bfloat16
from rec_spark.training.job import OUTCOME, Failure, checkpoint_folder, complete_checkpoints
from rec_spark.training.module import TrainingModule
from rec_spark.training.stopping import has_stopped_gaining
from tests.ranks import measurements, weighted_rows

pytestmark = pytest.mark.core


def test_training_stops_early_keeps_the_best_and_the_last_and_exports_the_best(tmp_path):
    model = {"type": "wide_deep", "layers": [64]}
    make_job(tmp_path, sizes=[128], model=model, epochs=200, patience=4, keep=2, learning_rate=0.03, monitor="log_loss")

    outcome = train_here(tmp_path)

    losses = dict(measurements(tmp_path, "validation/log_loss"))
    best, second = sorted(losses, key=losses.get)[:2]
    assert (outcome.best_step, outcome.steps) == (best, best + 4 * 2)
    assert complete_checkpoints(str(tmp_path)) == sorted({best, second, outcome.steps})
    exported = whole_weights(tmp_path / outcome.weights)
    torch.testing.assert_close(exported, whole_weights(checkpoint_folder(str(tmp_path), best)), atol=0, rtol=0)


def test_validation_counts_each_row_by_its_weight(tmp_path):
    job = make_job(tmp_path, make_rows=weighted_rows, weighted=True)

    outcome = train_here(tmp_path)

    rows = weighted_rows(FEATURES, 200, seed=1000)
    scores = PlainModel(job.model, FEATURES, whole_weights(tmp_path / outcome.weights))(rows).detach().sigmoid()
    assert outcome.metrics == {
        "auroc": pytest.approx(roc_auc_score(rows["label"], scores, sample_weight=rows["weight"]), abs=2e-4),
        "log_loss": pytest.approx(log_loss(rows["label"], scores.double(), sample_weight=rows["weight"]), abs=1e-6),
    }


def test_max_steps_runs_across_epochs_and_validates_every_so_many_steps(tmp_path):
    make_job(tmp_path, epochs=None, max_steps=27, eval_every=12, patience=None)

    assert train_here(tmp_path).steps == 27
    assert [step for step, _ in measurements(tmp_path, "validation/auroc")] == [12, 24, 27]
    assert [step for step, _ in measurements(tmp_path, "train/epoch_loss")] == [10, 20, 27]  # 600 rows, 64 a step


@pytest.mark.parametrize(
    ("decay", "at_step_9"), [("none", 1), ("linear", 0.5), ("cosine", (1 + math.cos(math.pi / 2)) / 2)]
)
def test_the_learning_rate_warms_up_and_decays(tmp_path, decay, at_step_9):
    make_job(tmp_path, max_steps=12, eval_every=1, patience=None, warmup_steps=4, decay=decay, learning_rate=0.1)

    train_here(tmp_path)

    rates = dict(measurements(tmp_path, "train/learning_rate"))
    last = {"none": 1, "linear": 1 / 8, "cosine": (1 + math.cos(7 / 8 * math.pi)) / 2}[decay]
    assert [rates[step] for step in (1, 4, 9, 12)] == pytest.approx([0.025, 0.1, 0.1 * at_step_9, 0.1 * last])


def test_the_schedule_reaches_the_fused_optimizer(tmp_path):
    settings = {"max_steps": 1, "validation": 0, "embedding_optimizer": "sgd"}
    make_job(tmp_path / "warm", embedding_learning_rate=4, warmup_steps=4, **settings)
    make_job(tmp_path / "flat", embedding_learning_rate=1, **settings)

    warm, flat = (whole_weights(tmp_path / name / train_here(tmp_path / name).weights) for name in ("warm", "flat"))

    assert flat["table4"].abs().sum() > 0  # a table of the wide part, which starts at zero
    torch.testing.assert_close(warm["table4"], flat["table4"])


@pytest.mark.parametrize("id_dropout", [0, 0.1])
def test_dropping_ids_trains_the_null_and_unknown_rows(tmp_path, id_dropout):
    make_job(tmp_path, id_dropout=id_dropout)

    wide = whole_weights(tmp_path / train_here(tmp_path).weights)["table4"]

    assert [bool(row.any()) for row in wide[:2]] == [bool(id_dropout)] * 2


def test_item_dropout_trains_the_unknown_row_of_the_items_main_table_alone(tmp_path):
    model = {"type": "two_tower", "dim": 8, "query": ["user", "tiny", "price"], "candidate": ["item", "tags"]}

    def trained_with(item_dropout):
        run = tmp_path / str(item_dropout)
        make_job(run, model=model, id_dropout=0, item_dropout=item_dropout, validation=0, epochs=1)
        return whole_weights(run / train_here(run).weights)

    without, with_dropout = trained_with(0), trained_with(0.5)

    network = build_network(model, FEATURES)
    moved = {name for name in network.tables if (without[name] != with_dropout[name])[UNKNOWN_INDEX].any()}
    assert moved == {network.main_table("item")}


@pytest.mark.parametrize(
    "optimizers", [("adam", "rowwise_adagrad"), ("adagrad", "adagrad"), ("sgd", "sgd")], ids="+".join
)
def test_a_run_that_failed_mid_epoch_resumes_to_the_weights_of_an_undisturbed_one(tmp_path, monkeypatch, optimizers):
    model = {"type": "wide_deep", "layers": [16], "dropout": 0.3}
    settings = {
        "optimizer": optimizers[0],
        "embedding_optimizer": optimizers[1],
        "decay": "cosine",
        "checkpoint_every": 7,
    }
    for name in ("calm", "disturbed"):
        make_job(tmp_path / name, sizes=[300, 300], validation=0, model=model, **settings)
    calm = train_here(tmp_path / "calm")

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingModule, "on_after_backward", lambda module: 1 / (module.global_step - 16))
        train_here(tmp_path / "disturbed")
    assert complete_checkpoints(str(tmp_path / "disturbed")) == [14]
    resumed = train_here(tmp_path / "disturbed")

    expected = whole_weights(tmp_path / "calm" / calm.weights)
    torch.testing.assert_close(whole_weights(tmp_path / "disturbed" / resumed.weights), expected, atol=0, rtol=0)


def test_a_nan_loss_stops_the_run_with_no_outcome(tmp_path):
    make_job(tmp_path, optimizer="sgd", learning_rate=1e20)

    with pytest.raises(RecSparkError, match="The loss became NaN or infinite by step 10"):
        train_here(tmp_path)

    assert not (tmp_path / OUTCOME).exists()
    assert complete_checkpoints(str(tmp_path)) == []
    assert "Lower train.learning_rate" in Failure.read(str(tmp_path / "failures" / "rank-0.json")).message


def test_bfloat16_trains_the_dense_layers_in_it_and_still_learns(tmp_path, monkeypatch):
    make_job(tmp_path, sizes=[2000], precision="bfloat16", learning_rate=0.01)
    kinds = {}

    def relu(layer, values):
        kinds["training" if layer.training else "validation"] = values.dtype
        return values.relu()

    monkeypatch.setattr(torch.nn.ReLU, "forward", relu)

    assert train_here(tmp_path).metrics["auroc"] > 0.85
    assert kinds == {"training": torch.bfloat16, "validation": torch.float32}


@pytest.mark.parametrize(("kind", "tolerance", "bytes_per_number"), [("float16", 0.002, 2), ("int8", 0.02, 1)])
def test_a_finished_run_exports_smaller_tables_without_training_again(
    tmp_path, monkeypatch, kind, tolerance, bytes_per_number
):
    job = make_job(tmp_path)
    exact = train_here(tmp_path)
    make_job(tmp_path, export=kind)
    monkeypatch.setattr(TrainingModule, "training_step", lambda *_: pytest.fail("It trained again."))

    small = train_here(tmp_path)

    rows = random_rows(FEATURES, 100)
    scorers = (
        Scorer(Bundle(features=job.features, weights=str(tmp_path / outcome.weights)), Runtime())
        for outcome in (exact, small)
    )
    first, second = (scorer.network(*scorer.inputs(rows, 100)).detach() for scorer in scorers)
    assert 0 < (first - second).abs().max() < tolerance
    assert np.load(Path(tmp_path, small.weights, "tiles/table0-0-0.weights.npy")).nbytes == 42 * 8 * bytes_per_number


@pytest.mark.slow
@pytest.mark.parametrize(
    ("merits", "may_gain_again", "stops"),
    [
        ([1, 1, 1], False, False),
        ([1, 1.01, 1.02, 1.09], False, True),
        ([1, 1.01, 1.02, 1.11], False, False),
        ([1, 1, 1, -0.9], True, False),
        ([1, 1, 1, -1.1], True, True),
    ],
)
def test_a_run_stops_on_gains_within_noise_but_on_a_plateau_only_if_clearly_worse(merits, may_gain_again, stops):
    assert has_stopped_gaining(merits, patience=3, error=1, may_gain_again=may_gain_again) == stops


def test_early_stopping_waits_out_the_plateau_before_an_interaction_is_learned(tmp_path):
    settings = {"sizes": [1500], "validation": 500, "make_rows": interacting_rows, "epochs": 60, "monitor": "log_loss"}
    settings |= {"model": {"type": "wide_deep", "dim": 8, "layers": [32, 16]}, "reader": "arrow"}
    make_job(tmp_path / "impatient", **settings)
    job = make_job(tmp_path / "waiting", **settings)
    job.model_copy(update={"plateau_steps": 1000}).write(str(tmp_path / "waiting/job.json"))

    impatient, waiting = train_here(tmp_path / "impatient"), train_here(tmp_path / "waiting")

    assert impatient.metrics["auroc"] < 0.6
    assert waiting.metrics["auroc"] > 0.9


def test_the_export_reads_no_checkpoint_if_the_last_step_is_the_best(tmp_path, monkeypatch):
    make_job(tmp_path, max_steps=3, reader="arrow")
    monkeypatch.setattr("rec_spark.training.shards.read_into", None)

    outcome = train_here(tmp_path)

    exported, saved = (whole_weights(tmp_path / folder) for folder in (outcome.weights, "checkpoints/step-000000003"))
    torch.testing.assert_close(exported, saved, atol=0, rtol=0)


def test_lists_on_a_cpu_train_in_float32_unless_bfloat16_is_asked_for(tmp_path):
    def in_bfloat16(precision, list_length):
        job = make_job(tmp_path / f"{precision}{list_length}", list_length=list_length, precision=precision)
        return uses_bfloat16(job, on_gpu=False)

    assert not in_bfloat16("auto", 5)
    assert in_bfloat16("bfloat16", 5)
    assert in_bfloat16("auto", None) == has_bfloat16(on_gpu=False)
