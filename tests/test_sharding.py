"""Real ranks against plain PyTorch."""

from itertools import islice

import pytest
import torch

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.manifest import Tile, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.bundle.tiles import read_into, write_tile
from rec_spark.config.train import Train
from rec_spark.features import layout
from rec_spark.models.network import Table
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import Position, stretches
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import JOB, Job, Outcome
from rec_spark.training.sharding import lay_out
from tests.plain import PlainModel, joined, list_loss
from tests.ranks import FEATURES, make_job, torchrun, whole_weights
from tests.sharded_ranks import LISTS, rank_rows

pytestmark = pytest.mark.core
SHARDINGS = ["table_wise", "column_wise"]
LOSSES = ["listnet", "listmle", "pairwise"]
LIST_WEIGHTS = {"table_wise": "equal", "column_wise": "rows"}
PLAIN_SGD = {"optimizer": "sgd", "embedding_optimizer": "sgd", "id_dropout": 0}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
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
        for loss in LOSSES:
            model = {"type": "dlrm", "dim": 8, "layers": [16], "loss": loss, "biases": False}
            model["list_weight"] = LIST_WEIGHTS[sharding]
            settings = {"sharding": sharding, "embedding_learning_rate": 1, **PLAIN_SGD}
            make_job(folder / f"step-{sharding}-{loss}", model=model, list_length=4, **settings)
    make_job(folder / "fit-defaults")
    torchrun(2, "tests.sharded_ranks", *sorted(folder.iterdir()))
    return folder


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_ranks_under_sgd_end_with_the_weights_of_plain_pytorch_on_the_joined_batches(runs, sharding):
    run = runs / f"fit-{sharding}"
    job = Job.read(str(run / JOB))
    plain = PlainModel(job.model, FEATURES, whole_weights(run / "initial"))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.3)
    reading = {"types": layout.column_types(FEATURES, weighted=False), "reader": read_with_arrow}

    for epoch, stretch in enumerate(
        islice(stretches(job.training_rows, Position(), ranks=2, batch_size=64, seed=0), 2)
    ):
        by_rank = [read_batches(stretch.deal, rank=rank, shuffle=(0, epoch), **reading) for rank in range(2)]
        for batches in zip(*by_rank, strict=True):
            rows = joined([batch.columns for batch in batches])
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(plain(rows), torch.tensor(rows["label"])).backward()
            optimizer.step()

    torch.testing.assert_close(whole_weights(run / "model-float32"), plain.weights(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("loss", LOSSES)
def test_sharded_scores_and_gradients_equal_an_unsharded_models_row_for_row(runs, sharding, loss):
    run = runs / f"step-{sharding}-{loss}"
    initial, stepped = whole_weights(run / "initial"), whole_weights(run / "stepped")
    plain = PlainModel(Job.read(str(run / JOB)).model, FEATURES, initial)
    rows, lengths = joined([rank_rows(0), rank_rows(1)]), LISTS[0] + LISTS[1]

    scores = plain(rows)
    by_list = zip(scores.split(lengths), torch.tensor(rows["label"]).split(lengths), strict=True)
    weights = torch.tensor(lengths) / 4 if LIST_WEIGHTS[sharding] == "rows" else 1
    (torch.stack([list_loss(loss, *own) for own in by_list]) * weights).mean().backward()

    close = {"atol": 1e-7, "rtol": 1e-4}
    ranks = [read_tensors(str(run / f"rank-{rank}.safetensors")) for rank in range(2)]
    torch.testing.assert_close(torch.cat([own.pop("scores") for own in ranks]), scores, **close)
    for own in ranks:
        torch.testing.assert_close(own, {name: value.grad for name, value in plain.network.named_parameters()}, **close)
    for name, bag in plain.bags.items():
        assert bag.weight.grad.abs().max() > 1e-5
        torch.testing.assert_close(initial[name] - stepped[name], bag.weight.grad, **close)
    widths = {
        tile.width for tiles in Weights.read(str(run / "stepped/manifest.json")).tables.values() for tile in tiles
    }
    assert widths == {8 if sharding == "table_wise" else 4}


def test_every_tables_weights_move_a_tiny_one_included(runs):
    initial, final = (whole_weights(runs / "fit-defaults" / name) for name in ("initial", "model-float32"))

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
    planned = lay_out(one_table(20_000_000), Train(), Hardware(ranks=2, ranks_per_host=1, host_memory=10**9))

    assert sorted((rank, tile.width) for rank, tile in planned.tiles("table0")) == [(0, 8), (1, 8)]


def test_tables_that_do_not_fit_are_refused_with_their_size():
    with pytest.raises(RecSparkError, match=r"do not fit: with their optimizer they need 6\.8 GB"):
        lay_out(one_table(100_000_000), Train(), Hardware(ranks=2, ranks_per_host=2, host_memory=10**9))


def test_a_table_too_large_for_the_gpus_goes_to_host_memory():
    planned = lay_out(one_table(100_000_000), Train(), Hardware(2, 2, host_memory=10**11, gpu_memory=10**9))

    assert planned.plan.plan["bags"]["table0"].compute_kernel == "fused_uvm"


def test_on_executors_each_shard_is_placed_on_the_gpu_that_its_rank_sees():
    hardware = Hardware(2, 2, host_memory=10**11, gpu_memory=10**10, gpu_numbers=(0, 0))

    shards = (
        lay_out(one_table(1000), Train(sharding="row_wise"), hardware).plan.plan["bags"]["table0"].sharding_spec.shards
    )

    assert [(str(shard.placement), shard.shard_sizes) for shard in shards] == [
        ("rank:0/cuda:0", [500, 16]),
        ("rank:1/cuda:0", [500, 16]),
    ]


@pytest.mark.parametrize("gpus", [8, 64])
def test_mlperfs_model_is_planned_with_no_gpu_present(tmp_path, gpus):
    text = Pipeline.from_yaml("conf/mlperf_dlrm_dcnv2.yaml", overrides={"workspace": str(tmp_path)}).plan(gpus=gpus)

    assert text.count("40,000,002") == 5
    assert f"the tables fit on {gpus} GPU(s) of 80 GB" in text
