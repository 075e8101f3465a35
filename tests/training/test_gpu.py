"""The GPU code, on a simulated GPU."""

import json
import sys
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchrec.distributed.train_pipeline  # noqa: F401

from rec_spark.bundle.manifest import Bundle
from rec_spark.bundle.tiles import whole_weights
from rec_spark.config.train import Train
from rec_spark.lake import inference
from rec_spark.lake.gpus import device_of_task, max_gpu_tasks
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.workers import Workers
from rec_spark.models.network import Table
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.store import TieredTable
from rec_spark.stages.distributor import ranks_by_host
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import WITH_HISTORY as WITH_WHOLE_HISTORY
from rec_spark.testing.rows import ordered_events
from rec_spark.training.hosts import Hardware, detect_hardware
from rec_spark.training.job import JOB, OUTCOME, Job, Outcome
from rec_spark.training.recommenders.input_pipeline import LazyEmbeddings
from rec_spark.training.recommenders.kernels import gpu_fault
from rec_spark.training.recommenders.sharding import plan_tables
from tests import commands
from tests.gpu_ranks import RANKS
from tests.ranks import RETRIEVER, WITH_HISTORY, implicit_rows
from tests.simulated_gpu import COMPUTE_STREAM, simulated_gpu

pytestmark = pytest.mark.core
ADAGRAD = {"optimizer": "adagrad", "embedding_optimizer": "adagrad", "model": {"type": "dcn", "dim": 8, "layers": [16]}}
# Each kind of job is trained table-wise on CPUs, and on GPUs in the ways that follow.
JOBS = {
    # With two validation rows, one rank gets an empty batch.
    "ranker": {"validation": 2, "monitor": "log_loss", "decay": "linear"},
    "adagrad": ADAGRAD,
    "lists": {"list_length": 4, "model": {"type": "dlrm", "dim": 8, "layers": [16], "loss": "pairwise"}},
    # A softmax gives the bias no gradient, and Adam would magnify its rounding errors.
    "retriever": {
        "optimizer": "sgd",
        "features": WITH_HISTORY,
        "model": RETRIEVER,
        "make_rows": implicit_rows,
        "weighted": True,
    },
    "sasrec": {
        "optimizer": "sgd",
        "features": WITH_WHOLE_HISTORY,
        "model": {"type": "sasrec", "candidate": ["item"], "dim": 8, "dropout": 0},
        "make_rows": ordered_events,
    },
    "din": {"optimizer": "sgd", "features": WITH_WHOLE_HISTORY, "model": {"type": "din", "dim": 8, "layers": [16]}},
}
ON_GPUS = {
    "ranker-table_wise": {"sharding": "table_wise"},
    "ranker-row_wise": {"sharding": "row_wise"},
    "ranker-host_memory-driver": {"sharding": "host_memory"},
    "ranker-one_stream": {"sharding": "row_wise", "overlap": False},
    "adagrad-mixed-driver": {"sharding": {"user": "row_wise", "item": "column_wise", "tiny": "host_memory"}},
    "lists-auto": {},
    "retriever-row_wise": {"sharding": "row_wise"},
    "sasrec-row_wise": {"sharding": "row_wise"},
    "din-row_wise": {"sharding": "row_wise"},
}
IN_BFLOAT16 = {"retriever-bfloat16": {"sharding": {"user": "row_wise", "item": "table_wise"}, "precision": "bfloat16"}}


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    rows = {"sizes": [90, 64 * RANKS * 5 + 1], "epochs": 1, "reader": "arrow"}
    for kind, job in JOBS.items():
        # First weights depend on the shards, so all the runs of a kind start from one model.
        parent = tmp_path_factory.mktemp(kind)
        make_job(parent, **job, max_steps=1, reader="arrow")
        start = parent / train_here(parent).weights
        make_job(folder / kind, **job, **rows, warm_start=start, sharding="table_wise")
        for name, placement in (ON_GPUS | IN_BFLOAT16).items():
            if name.startswith(kind):
                make_job(folder / name, **job, **rows, **placement, warm_start=start, accelerator="gpu")
    commands.run(sys.executable, "-m", "tests.gpu_ranks", *sorted(folder.iterdir()), cwd=commands.CHECKOUT)
    return folder


@pytest.mark.parametrize("name", ON_GPUS)
def test_three_ranks_on_gpus_end_with_the_weights_and_the_metrics_of_three_on_cpus(three_ranks, name):
    on_gpus, on_cpus = three_ranks / name, three_ranks / name.partition("-")[0]

    weights = [whole_weights(run / "model-float32") for run in (on_gpus, on_cpus)]

    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    gpu_outcome, cpu_outcome = (Outcome.read(str(run / OUTCOME)) for run in (on_gpus, on_cpus))
    assert gpu_outcome.metrics == pytest.approx(cpu_outcome.metrics, abs=1e-4)


def events_of_ranks(run, step, kind):
    return [json.loads((run / f"steps-{rank}.json").read_text())[step][kind] for rank in range(RANKS)]


def test_the_bottom_layers_start_before_the_embeddings_arrive_and_the_next_sizes_are_read_after_the_loss(three_ranks):
    for milestones in events_of_ranks(three_ranks / "adagrad-mixed-driver", "3", "milestones"):
        order = [name for name, _ in groupby(milestones)]

        assert order == ["dense layer", "embeddings awaited", "dense layer", "loss", "sizes read back", "backward"]


@pytest.mark.parametrize(
    ("name", "step", "expected"),
    [
        ("retriever-bfloat16", "3", "bfloat16"),
        ("retriever-bfloat16", "validation", "float32"),
        ("lists-auto", "3", "float32"),
    ],
)
def test_embeddings_and_their_gradients_travel_in_bfloat16_only_while_training_in_it(three_ranks, name, step, expected):
    for exchanges in events_of_ranks(three_ranks / name, step, "exchanges"):
        assert {dtype for dtype, _ in exchanges if "float" in dtype} == {expected}


def test_an_exchange_in_bfloat16_changes_each_tables_update_by_little(three_ranks):
    runs = [three_ranks / "retriever-bfloat16", three_ranks / "retriever"]
    start = whole_weights(Job.read(str(runs[0] / JOB)).warm_start)

    rounded, exact = (whole_weights(run / "model-float32") for run in runs)

    # Each number is rounded by up to 0.4%. These towers have no ReLU, whose gradient a rounding could switch off.
    tables = [name for name in exact if name.startswith("table")]
    errors = [(rounded[name] - exact[name]).norm() / (exact[name] - start[name]).norm() for name in tables]
    assert 1e-4 < max(errors) < 0.02


def test_a_first_read_without_gradients_leaves_the_embeddings_theirs():
    weights = torch.ones(2, requires_grad=True)
    embeddings = LazyEmbeddings(lambda: {"table0": 2 * weights})

    with torch.no_grad():
        assert list(embeddings) == ["table0"]
    embeddings["table0"].sum().backward()

    assert weights.grad.tolist() == [2, 2]


def waits_on_the_compute_stream(run):
    """The places at which any rank waited in steps 2 to 5. The first step starts up, and the last logs the loss."""
    waits = [wait for step in "2345" for of_rank in events_of_ranks(run, step, "waits") for wait in of_rank]
    assert waits, "TorchRec reads back the number of ids in every step, on some stream"
    return {place for stream, place in waits if stream == COMPUTE_STREAM}


@pytest.mark.parametrize("name", [name for name in ON_GPUS | IN_BFLOAT16 if "one_stream" not in name])
def test_within_a_step_the_host_never_waits_for_the_compute_stream(three_ranks, name):
    assert waits_on_the_compute_stream(three_ranks / name) == set()


def test_on_one_stream_the_host_waits_only_for_torchrecs_exchange_of_ids(three_ranks):
    places = waits_on_the_compute_stream(three_ranks / "ranker-one_stream")

    assert {place.split("/")[0] for place in places} == {"torchrec"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda on_gpu: on_gpu + torch.ones(2), "on the GPU and on the host"),
        (lambda on_gpu: on_gpu.numpy(), "NumPy cannot read"),
        (lambda on_gpu: on_gpu.to("cuda:1"), "used cuda:1"),
        (lambda on_gpu: torch.distributed.all_reduce(on_gpu.cpu()), "NCCL's all_reduce"),
    ],
)
def test_the_simulation_refuses_what_cuda_would(mistake, message):
    with simulated_gpu(gpu_count=2), pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(2, device="cuda"))


def test_the_simulation_counts_blocking_copies_and_reads():
    with simulated_gpu() as gpu:
        on_gpu = torch.ones(2).pin_memory().to("cuda", non_blocking=True) * 2
        assert gpu.waits == []

        torch.ones(2).to("cuda", non_blocking=True)
        on_gpu.sum().item()
        on_gpu[on_gpu > 0]

    assert len(gpu.waits) == 3


def test_one_gpu_holds_every_table_whole_and_trains_with_tf32_but_validates_without(tmp_path, monkeypatch):
    from rec_spark.training.recommenders.scoring_learner import ScoringLearner

    precisions, forward = set(), ScoringLearner.forward

    def recording_forward(learner, inputs):
        precisions.add((learner.training, torch.get_float32_matmul_precision()))
        return forward(learner, inputs)

    monkeypatch.setattr(ScoringLearner, "forward", recording_forward)
    make_job(tmp_path, accelerator="gpu", max_steps=3, reader="arrow")

    with simulated_gpu():
        train_here(tmp_path)

    plans = "".join(path.read_text() for path in (tmp_path / "events").iterdir())
    assert ("table_wise" in plans, "row_wise" in plans) == (True, False)
    assert precisions == {(True, "high"), (False, "highest")}


def test_tables_are_planned_for_the_gpu_memory_that_is_free(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with simulated_gpu():
            hardware = detect_hardware(torch.device("cuda", 0))
    finally:
        torch.distributed.destroy_process_group()

    assert hardware.gpu_memory == 40 * 10**9


def plan_one_table(rows, width, hardware):
    return plan_tables({"table0": Table("table0", "user", 0, rows, width, 0.0)}, Train(), hardware)


@pytest.mark.parametrize(
    ("rows", "width", "sharding"),
    [(10**6, 16, "table_wise"), (2 * 10**7, 16, "column_wise"), (6 * 10**7, 4, "row_wise")],
)
def test_a_table_is_cut_only_if_it_must_be_and_by_columns_before_rows(rows, width, sharding):
    plan = plan_one_table(rows, width, Hardware(2, 2, host_memory=10**11, gpu_memory=10**9))

    assert (plan.shardings["table0"].sharding_type, plan.shardings["table0"].compute_kernel) == (sharding, "fused")


def test_a_table_in_host_memory_keeps_its_row_wise_state_on_the_gpu_and_leaves_room_on_the_host():
    plan = plan_one_table(10**8, 16, Hardware(1, 1, host_memory=10**10, gpu_memory=10**9))

    assert plan.bytes_by_rank() == ([4 * 10**8], [64 * 10**8])
    for hardware in (Hardware(1, 1, 8 * 10**9, gpu_memory=10**9), Hardware(1, 1, 10**10, gpu_memory=4 * 10**8)):
        with pytest.raises(ValueError, match="do not fit"):
            plan_one_table(10**8, 16, hardware)


def test_the_ranks_of_a_host_are_numbered_in_a_row():
    assert ranks_by_host(["b", "a", "b", "a", "c", "b"]) == [0, 3, 1, 4, 5, 2]


def test_a_card_for_which_fbgemm_has_no_code_is_named(monkeypatch):
    def launch(tensor):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")

    with simulated_gpu():
        assert gpu_fault(torch.device("cuda", 0)) is None
        monkeypatch.setattr(torch.ops.fbgemm, "asynchronous_complete_cumsum", launch)
        fault = gpu_fault(torch.device("cuda", 0))

    assert fault.text.startswith(
        "FBGEMM cannot run on the simulated GPU, of compute capability 9.0: CUDA error: no kernel"
    )


def task(partition=0, address=None):
    resources = {"gpu": SimpleNamespace(addresses=[address])} if address else {}
    return SimpleNamespace(partitionId=lambda: partition, resources=lambda: resources)


@pytest.mark.parametrize(
    ("spark_task", "requested", "visible", "expected"),
    [
        (task(3), "auto", "", "cpu"),
        (task(3), "cuda", "", "cuda:1"),
        (task(3), "cuda:0", "", "cuda:0"),
        (task(0, "1"), "auto", "", "cuda:1"),
        (task(0, "1"), "cpu", "", "cpu"),
        (task(0, "1"), "auto", "4,5", "cuda:1"),
        (task(1, "4"), "auto", "4,5", "cuda:0"),
    ],
)
def test_a_task_uses_the_gpu_that_it_was_granted(spark_task, requested, visible, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    with simulated_gpu(gpu_count=2):
        assert device_of_task(spark_task, requested) == expected


def test_without_grants_a_local_session_runs_one_task_for_each_gpu(spark):
    with simulated_gpu(gpu_count=3):
        limits = [max_gpu_tasks(spark, device) for device in ("auto", "cpu", "cuda", "cuda:1")]

    assert limits == [None, None, 3, 1]
    rows = spark.range(64, numPartitions=8)
    assert (
        inference.with_predictions(rows, {}, list, keep=["id"], added=[], workers=Workers(3)).rdd.getNumPartitions()
        == 3
    )


class Loaded:
    def __init__(self, bundle, runtime):
        self.device = runtime.device


def test_a_reused_worker_keeps_a_model_on_one_gpu_only(monkeypatch):
    model = WorkerModel(f"{__name__}:Loaded", Bundle(features="f", weights="w"), Runtime())
    loaded = []

    with simulated_gpu(gpu_count=2):
        for address in "001":
            monkeypatch.setattr(inference.TaskContext, "get", lambda address=address: task(0, address))
            loaded.append(model())

    assert [model.device for model in loaded] == ["cuda:0", "cuda:0", "cuda:1"]
    assert loaded[0] is loaded[1]
    assert inference._loaded.cache_info().currsize == 1


def test_a_served_table_looks_up_cached_and_stored_rows_with_no_wait():
    values = np.arange(40, dtype=np.float32).reshape(10, 4)
    stored = SimpleNamespace(rows=10, width=4, gather=lambda ids: values[ids])

    with simulated_gpu() as gpu:
        table = TieredTable(stored, torch.device("cuda"), cache_share=0.3)
        rows = table.look_up(np.array([1, 9, 2]), np.array([2, 1]))
        assert gpu.waits == []

        assert rows.cpu().tolist() == [[20, 21, 22, 23], [8, 9, 10, 11]]
