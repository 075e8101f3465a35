"""Real ranks against plain PyTorch."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rec_spark import RecSparkError
from rec_spark.bundle.manifest import Tile, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.bundle.tiles import read_into, whole_weights, write_tile
from rec_spark.cli import main
from rec_spark.config.train import Train
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.models.network import Table
from rec_spark.models.plain import PlainModel
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import FEATURES
from rec_spark.testing.rows import WITH_HISTORY as WITH_WHOLE_HISTORY
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import JOB, Job, Outcome, complete_checkpoints
from rec_spark.training.recommenders.sharding import plan_tables
from tests.plain import (
    cross_entropy_sum,
    joined,
    list_loss,
    row_wise_adagrad_step,
    softmax_sum,
    softmax_validation_loss,
    training_steps,
)
from tests.ranks import RETRIEVER, WITH_HISTORY, implicit_rows, torchrun
from tests.sharded_ranks import LISTS, rank_rows

pytestmark = pytest.mark.core
SHARDINGS = ["table_wise", "column_wise"]
LOSSES = ["listnet", "listmle", "pairwise"]
LIST_WEIGHTS = {"table_wise": "equal", "column_wise": "rows"}
PLAIN_SGD = {"optimizer": "sgd", "embedding_optimizer": "sgd", "id_dropout": 0}
WITH_HISTORY_TOWERS = {
    "type": "two_tower",
    "dim": 8,
    "query": ["user", "history", "price"],
    "candidate": ["item", "tags"],
}
DIN = {"type": "din", "dim": 8, "layers": [16], "dropout": 0}
GROWN = WITH_HISTORY.model_copy(
    update={"ids": tuple(feature.model_copy(update={"rows": feature.rows + 5}) for feature in WITH_HISTORY.ids)}
)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    parent = tmp_path_factory.mktemp("parent")
    make_job(parent, features=WITH_HISTORY, model=WITH_HISTORY_TOWERS)
    parent /= train_here(parent).weights
    for sharding in SHARDINGS:
        towers = {"type": "two_tower", "dim": 8, "query": ["user", "tiny", "price"], "candidate": ["item", "tags"]}
        rates = {"learning_rate": 0.3, "embedding_learning_rate": 0.3}
        make_job(
            folder / f"fit-{sharding}",
            sizes=[90, 311],
            validation=0,
            model=towers,
            sharding=sharding,
            **rates,
            **PLAIN_SGD,
        )
        shared = {"features": WITH_HISTORY, "sizes": [90, 311], "sharding": sharding, **rates, **PLAIN_SGD}
        # Three batches of validation rows leave one of the two ranks an empty one.
        implicit = {"make_rows": implicit_rows, "weighted": True, "validation": 2100, "epochs": 1}
        make_job(folder / f"softmax-{sharding}", model=RETRIEVER, **implicit, **shared)
        shared |= {"validation": 0}
        make_job(folder / f"din-{sharding}", **shared | {"features": WITH_WHOLE_HISTORY, "model": DIN, "epochs": 1})
        make_job(folder / f"exchange-{sharding}", **shared | {"features": WITH_WHOLE_HISTORY, "model": DIN})
        shared |= {"model": WITH_HISTORY_TOWERS}
        make_job(folder / f"history-{sharding}", **shared)
        shared |= {"embedding_optimizer": "rowwise_adagrad", "embedding_learning_rate": 0.1, "embedding_epsilon": 0.5}
        make_job(folder / f"adagrad-{sharding}", **shared)
        make_job(folder / f"warm-{sharding}", warm_start=parent, **shared | {"features": GROWN})
        for loss in LOSSES:
            model = {"type": "dlrm", "dim": 8, "layers": [16], "loss": loss, "biases": False}
            model["list_weight"] = LIST_WEIGHTS[sharding]
            settings = {"sharding": sharding, "embedding_learning_rate": 1, **PLAIN_SGD}
            make_job(folder / f"step-{sharding}-{loss}", model=model, list_length=4, **settings)
    make_job(folder / "fit-defaults")
    make_job(folder / "held", epochs=1, checkpoint_every=3)
    torchrun(2, "tests.sharded_ranks", *sorted(folder.iterdir()))
    return folder


def trained_plainly(run, features, weights, *, accumulators=None):
    """The plain model, trained from `weights` on the batches of the run's two ranks."""
    job = Job.read(str(run / JOB))
    train, plain = job.train, PlainModel(job.model, features, weights)
    summed_loss = partial(softmax_sum, l2=job.model["l2"]) if job.model["loss"] == "softmax" else cross_entropy_sum
    dense_optimizer = torch.optim.SGD(plain.network.parameters(), lr=train.learning_rate)
    table_optimizer = torch.optim.SGD(plain.bags.parameters(), lr=train.embedding_learning_rate)
    # The epsilon is in units of one row's gradient, and the loss is a mean over both ranks' batches.
    adagrad = {"rate": train.embedding_learning_rate, "epsilon": train.embedding_epsilon / (2 * train.batch_size)}
    for batches in training_steps(job, features, ranks=2):
        plain.zero_grad()
        (sum(summed_loss(plain, rows) for rows in batches) / len(joined(batches)["label"])).backward()
        dense_optimizer.step()
        if train.embedding_optimizer == "sgd":
            table_optimizer.step()
        else:
            for name, bag in plain.bags.items():
                row_wise_adagrad_step(bag.weight, accumulators[name], **adagrad)
    return plain


def zero_accumulators(weights, sharding):
    """Two ranks cut a table of width 8 into two column shards, and cannot cut one of width 4."""
    shard_width = 4 if sharding == "column_wise" else 8
    tables = {name: table for name, table in weights.items() if name.startswith("table")}
    return {name: torch.zeros(len(table), max(table.shape[1] // shard_width, 1)) for name, table in tables.items()}


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize(
    ("kind", "features"),
    [("fit", FEATURES), ("history", WITH_HISTORY), ("softmax", WITH_HISTORY), ("din", WITH_WHOLE_HISTORY)],
)
def test_two_ranks_under_sgd_end_with_the_weights_of_plain_pytorch(two_ranks, sharding, kind, features):
    run = two_ranks / f"{kind}-{sharding}"

    plain = trained_plainly(run, features, whole_weights(run / "initial"))

    torch.testing.assert_close(whole_weights(run / "model-float32"), plain.weights(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_an_unpooled_history_adds_only_its_own_rows_to_the_exchange(two_ranks, sharding):
    by_rank = [json.loads((two_ranks / f"exchange-{sharding}/exchanges-{rank}.json").read_text()) for rank in range(2)]

    sent = sum(count for exchanges in by_rank for dtype, count in exchanges if dtype == "float32")

    # Each of two ranks gets 4 rows of width 8 for each of four features and 24 for the history, and returns gradients.
    assert sent == 2 * (4 * 4 + 24) * 8 * 2


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_ranks_report_the_softmax_validation_loss_of_one(two_ranks, sharding):
    run = two_ranks / f"softmax-{sharding}"
    job, outcome = Job.read(str(run / JOB)), Outcome.read(str(run / "outcome.json"))

    plain = PlainModel(job.model, WITH_HISTORY, whole_weights(run / "model-float32"))

    assert outcome.metrics["softmax_loss"] == pytest.approx(softmax_validation_loss(plain, job), rel=1e-5)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_row_wise_adagrad_on_two_ranks_equals_plain_pytorch_with_a_shared_table(two_ranks, sharding):
    run = two_ranks / f"adagrad-{sharding}"
    initial = whole_weights(run / "initial")

    plain = trained_plainly(run, WITH_HISTORY, initial, accumulators=zero_accumulators(initial, sharding))

    torch.testing.assert_close(whole_weights(run / "model-float32"), plain.weights(), atol=1e-5, rtol=1e-4)


def warm_started(parent, run, sharding):
    """The weights and accumulators that a run should start from: new rows copy the unknown row, and sums are halved."""
    weights, grown = whole_weights(parent), whole_weights(run / "model-float32")
    accumulators = zero_accumulators(grown, sharding)
    for name, tiles in Weights.read(str(parent / "manifest.json")).tables.items():
        sums = np.mean([np.load(parent / tile.file(name, "accumulator")) for tile in tiles], axis=0)
        accumulators[name][: len(sums)] = torch.tensor(sums) / 2
        new_rows = weights[name][UNKNOWN_INDEX].expand(len(grown[name]) - len(sums), -1)
        weights[name] = torch.cat([weights[name], new_rows])
    return weights, accumulators


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_ranks_continue_from_one_ranks_model_with_grown_tables_as_plain_pytorch_does(two_ranks, sharding):
    run = two_ranks / f"warm-{sharding}"
    weights, accumulators = warm_started(Path(Job.read(str(run / JOB)).warm_start), run, sharding)

    plain = trained_plainly(run, GROWN, weights, accumulators=accumulators)

    torch.testing.assert_close(whole_weights(run / "initial"), weights, atol=0, rtol=0)
    torch.testing.assert_close(whole_weights(run / "model-float32"), plain.weights(), atol=1e-5, rtol=1e-4)


def test_one_rank_continues_from_the_column_shards_of_two(two_ranks, tmp_path):
    parent = two_ranks / "adagrad-column_wise/model-float32"
    # With a rate of nearly zero, the exported model is the one that the run started from.
    rates = {"learning_rate": 1e-30, "embedding_learning_rate": 1e-30}
    make_job(tmp_path, features=GROWN, model=WITH_HISTORY_TOWERS, warm_start=parent, max_steps=1, **rates)

    outcome = train_here(tmp_path)

    weights, _ = warm_started(parent, tmp_path, "table_wise")
    torch.testing.assert_close(whole_weights(tmp_path / outcome.weights), weights, atol=1e-20, rtol=0)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("loss", LOSSES)
def test_sharded_scores_and_gradients_equal_an_unsharded_models_row_for_row(two_ranks, sharding, loss):
    run = two_ranks / f"step-{sharding}-{loss}"
    initial, stepped = whole_weights(run / "initial"), whole_weights(run / "stepped")
    plain = PlainModel(Job.read(str(run / JOB)).model, FEATURES, initial)
    rows, lengths = joined([rank_rows(0), rank_rows(1)]), LISTS[0] + LISTS[1]

    scores = plain(rows)
    by_list = zip(scores.split(lengths), torch.tensor(rows["label"]).split(lengths), strict=True)
    weights = torch.tensor(lengths) / 4 if LIST_WEIGHTS[sharding] == "rows" else 1
    (torch.stack([list_loss(loss, *one_list) for one_list in by_list]) * weights).mean().backward()

    close = {"atol": 1e-7, "rtol": 1e-4}
    ranks = [read_tensors(str(run / f"rank-{rank}.safetensors")) for rank in range(2)]
    torch.testing.assert_close(torch.cat([recorded.pop("scores") for recorded in ranks]), scores, **close)
    for recorded in ranks:
        torch.testing.assert_close(
            recorded, {name: value.grad for name, value in plain.network.named_parameters()}, **close
        )
    for name, bag in plain.bags.items():
        assert bag.weight.grad.abs().max() > 1e-5
        torch.testing.assert_close(initial[name] - stepped[name], bag.weight.grad, **close)
    widths = {
        tile.width for tiles in Weights.read(str(run / "stepped/manifest.json")).tables.values() for tile in tiles
    }
    assert widths == {8 if sharding == "table_wise" else 4}


def test_a_checkpoint_has_no_manifest_until_the_slower_rank_has_written_its_files(two_ranks):
    started, complete = json.loads((two_ranks / "held/while-held.json").read_text())

    assert (started, complete, complete_checkpoints(str(two_ranks / "held"))) == ([3], [], [5])


def test_every_tables_weights_move_a_tiny_one_included(two_ranks):
    initial, final = (whole_weights(two_ranks / "fit-defaults" / name) for name in ("initial", "model-float32"))

    tables = [name for name in initial if name.startswith("table")]
    assert sorted(len(initial[name]) for name in tables) == [4, 4, 12, 12, 32, 32, 42, 42]
    assert all((initial[name] != final[name]).any(dim=1)[2:].all() for name in tables)


@pytest.mark.slow
def test_three_ranks_finish_together_on_uneven_files_and_on_fewer_rows_than_ranks(tmp_path):
    make_job(tmp_path / "uneven", sizes=[0, 1, 7, 1000], validation=2, batch_size=50, monitor="log_loss")
    make_job(tmp_path / "few", sizes=[2], validation=0, model={"type": "dlrm"})
    make_job(tmp_path / "few-lists", sizes=[8], validation=0, list_length=4, model={"type": "dcn", "loss": "listmle"})

    torchrun(3, "tests.sharded_ranks", *sorted(tmp_path.iterdir()))

    steps = {run.name: Outcome.read(str(run / "outcome.json")).steps for run in tmp_path.iterdir()}
    assert steps == {"uneven": 14, "few": 2, "few-lists": 2}


def test_row_wise_adagrads_state_is_averaged_over_the_column_shards_that_a_new_shard_spans(tmp_path):
    left, right = Tile(row=0, column=0, rows=2, width=4), Tile(row=0, column=4, rows=2, width=12)
    write_tile(str(tmp_path), "t", left, torch.tensor([[4.0], [8.0]]), content="accumulator")
    write_tile(str(tmp_path), "t", right, torch.tensor([[0.0], [4.0]]), content="accumulator")
    state = torch.empty(1, 1)

    read_into(state, Tile(row=1, column=0, rows=1, width=16), str(tmp_path), "t", [left, right], content="accumulator")

    assert state.item() == (8 * 4 + 4 * 12) / 16


def one_table(rows, width=16):
    return {"table0": Table("table0", "user", 0, rows, width, 0.0)}


def test_a_table_too_large_for_one_cpu_rank_is_cut_by_columns():
    planned = plan_tables(one_table(20_000_000), Train(), Hardware(ranks=2, ranks_per_host=1, host_memory=10**9))

    assert sorted((rank, tile.width) for rank, tile in planned.tiles("table0")) == [(0, 8), (1, 8)]


@pytest.mark.parametrize("lookup", ["pooled", "sequence"])
def test_a_table_with_long_bags_gets_a_rank_to_itself(lookup):
    tables = {f"table{index}": Table(f"table{index}", "id", index, 10_000, 16, 0.0) for index in range(6)}
    tables["table2"] = replace(tables["table2"], lookup=lookup)
    sample = {f"ids{index}": np.arange(64) for index in range(6)}
    sample |= {"ids2": np.arange(6400), "lengths2": np.full(64, 100)}

    def neighbours(sample):
        planned = plan_tables(tables, Train(), Hardware(2, 2, host_memory=10**11, gpu_memory=10**10), sample=sample)
        ranks = [rank for name in tables for rank, _ in planned.tiles(name)]
        return ranks.count(ranks[2]) - 1

    assert (neighbours(None), neighbours(sample)) == (2, 0)


@pytest.mark.parametrize(
    ("ranks", "gpu_memory", "sharding", "width"),
    [
        (3, 10**10, "auto", 128),
        (4, 10**10, "auto", 64),
        (8, 10**10, "auto", 32),
        (16, 10**10, "auto", 32),
        (8, 10**10, "table_wise", 128),
        (8, 0, "auto", 128),
    ],
)
def test_two_wide_tables_are_spread_over_spare_gpus_and_narrow_ones_stay_whole(ranks, gpu_memory, sharding, width):
    widths = {"user": 128, "item": 128, "hour": 32, "bias": 4}
    tables = {name: Table(name, name, 0, 1000, table_width, 0.0) for name, table_width in widths.items()}

    planned = plan_tables(tables, Train(sharding=sharding), Hardware(ranks, ranks, 10**11, gpu_memory))

    assert [planned.tiles(name)[0][1].width for name in tables] == [width, width, 32, 4]
    assert len({rank for name in ("user", "item") for rank, _ in planned.tiles(name)}) == 2 * 128 // width


def test_tables_that_do_not_fit_are_refused_with_their_size():
    with pytest.raises(RecSparkError, match=r"do not fit: with their optimizer they need 6\.8 GB"):
        plan_tables(one_table(100_000_000), Train(), Hardware(ranks=2, ranks_per_host=2, host_memory=10**9))


def test_a_table_too_large_for_the_gpus_goes_to_host_memory():
    planned = plan_tables(one_table(100_000_000), Train(), Hardware(2, 2, host_memory=10**11, gpu_memory=10**9))

    assert planned.shardings["table0"].compute_kernel == "fused_uvm"


def test_on_executors_each_shard_is_placed_on_the_gpu_that_its_rank_sees():
    hardware = Hardware(2, 2, host_memory=10**11, gpu_memory=10**10, gpu_numbers=(0, 0))

    shards = plan_tables(one_table(1000), Train(sharding="row_wise"), hardware).shardings["table0"].sharding_spec.shards

    assert [(str(shard.placement), shard.shard_sizes) for shard in shards] == [
        ("rank:0/cuda:0", [500, 16]),
        ("rank:1/cuda:0", [500, 16]),
    ]


@pytest.mark.parametrize("gpus", [8, 64])
def test_mlperfs_model_is_planned_with_no_gpu_present(tmp_path, capsys, gpus):
    assert main(["plan", "conf/mlperf_dlrm_dcnv2.yaml", "--gpus", str(gpus), "--set", f"workspace={tmp_path}"]) == 0

    text = capsys.readouterr().out
    assert text.count("40,000,002") == 5
    assert f"the tables fit on {gpus} GPU(s) of 80 GB" in text
