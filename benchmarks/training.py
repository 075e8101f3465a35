"""Training, against the dense layers alone, plain PyTorch and TorchRec's own way. The baselines get ready tensors."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.bench import Bench, prepared_of, seconds_of_peer, training_rate
from benchmarks.comparing import Comparison, in_turn, steady_rate
from benchmarks.watching import CHECKOUT
from rec_spark import Pipeline
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake.encoded_table import partition_row_groups
from rec_spark.models.network import Embeddings, Network, build_network
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import assign_in_order
from rec_spark.tasks.task import LABEL
from rec_spark.terminal import say
from rec_spark.training.fit import has_bfloat16

USERS, ITEMS = 162_000, 59_000
_READY_BATCHES = 40
_DENSE_ALONE, _PLAIN, _FUSED = "its dense layers alone", "plain PyTorch, sparse Adagrad", "TorchRec's fused example"


def wide_deep(bench: Bench) -> Iterator[Comparison]:
    yield from _compare(bench, "Wide & Deep training", bench.criteo, [_DENSE_ALONE, _PLAIN, _FUSED])
    # With no hidden layer, what is left of a step is what a GPU's host would still have to do, and the lookups.
    settings = bench.criteo.config.model_dump(exclude_unset=True)
    for batch_size in (2720, 16_384):
        settings["model"] = settings["model"] | {"layers": [4], "dropout": 0}
        settings["train"] = settings["train"] | {"batch_size": batch_size, "max_steps": 150}
        milliseconds = 1000 * batch_size / training_rate(Pipeline(settings))
        say(f"With the dense layers taken away, a step of {batch_size:,} rows takes {milliseconds:.1f} ms.")


def two_tower(bench: Bench) -> Iterator[Comparison]:
    generator, source = np.random.default_rng(0), bench.folder / "ratings.parquet"
    count = 1_000_000
    if not source.exists():
        ids = {"userId": generator.permutation(count) % USERS, "movieId": generator.permutation(count) % ITEMS}
        pd.DataFrame(ids | {"rating": generator.integers(1, 6, count)}).to_parquet(source)
    overrides = {
        "workspace": str(bench.folder_of()),
        "data": {"source": str(source)},
        "train": {"batch_size": 1024, "max_steps": 600, "processes": 1, "accelerator": bench.accelerator},
    }
    pipeline = Pipeline.from_yaml(CHECKOUT / "conf/two_tower.yaml", overrides=overrides)
    pipeline.ingest()
    yield from _compare(bench, "two-tower training", pipeline, [_DENSE_ALONE, _PLAIN])


def sasrec(bench: Bench) -> Iterator[Comparison]:
    """The events have the shape of MovieLens 1M's: 3,700 items, and histories of about 165 with a long tail."""
    generator, source = np.random.default_rng(0), bench.folder / "histories.parquet"
    users = np.repeat(np.arange(2000), 20 + generator.exponential(145, 2000).astype(int))
    if not source.exists():
        columns = {"user": users, "item": generator.integers(3700, size=len(users))}
        pd.DataFrame(columns | {"timestamp": 10**9 + np.arange(len(users))}).to_parquet(source)
    batch_size = 2048
    pipeline = Pipeline(
        {
            "name": "sasrec",
            "workspace": str(bench.folder_of()),
            "data": {"source": str(source)},
            "split": {"method": "last_n", "validation": 0, "test": 0},
            "features": {"categorical": ["item"], "history": {"column": "item", "by": "user", "length": 200}},
            "model": {"type": "sasrec", "recency": "none"},
            "train": {"batch_size": batch_size, "max_steps": 250, "processes": 1, "accelerator": "cpu"},
        }
    )
    pipeline.ingest()
    pipeline.prepare()
    sides = {
        "ours": lambda: training_rate(pipeline),
        "replay": lambda: 1 / seconds_of_peer(bench, "with_replay.py", str(source), str(batch_size)),
    }
    rates = in_turn(sides, rounds=bench.rounds)
    yield Comparison("SASRec training", "RePlay's SASRec", rates["ours"], rates["replay"], "events a second")


def _compare(bench: Bench, work: str, pipeline: Pipeline, names: list[str]) -> Iterator[Comparison]:
    baselines = _Baselines(bench, pipeline)
    measures = {_DENSE_ALONE: baselines.dense_alone, _PLAIN: baselines.plain_pytorch, _FUSED: baselines.fused_example}
    sides: dict[str, Callable[[], float]] = {"ours": partial(training_rate, pipeline)}
    sides |= {name: measures[name] for name in names}
    rates = in_turn(sides, rounds=bench.rounds)
    for name in names:
        yield Comparison(work, name, rates["ours"], rates[name])


class _Baselines:
    """Each trains our own network, at our precision and with fused Adam, on the first batches of the same table."""

    def __init__(self, bench: Bench, pipeline: Pipeline) -> None:
        context, prepared = prepared_of(pipeline)
        features = FittedFeatures.read(context.path(prepared.features, FILE_NAME))
        self._device = torch.device(bench.device)
        self._network: Network = build_network(pipeline.config.variants()["model"].model, features).to(self._device)
        self._tables = self._network.tables
        groups = partition_row_groups(context.resolved(prepared.table))["train"]
        assignment = assign_in_order(groups, ranks=1, batch_size=pipeline.config.train.batch_size)
        types = layout.column_types(features) | {LABEL: "float32"}
        self._size = assignment.size(0, 0)
        self._batches: list[dict[str, Tensor]] = []
        for batch in read_batches(assignment, rank=0, types=types, reader=read_with_arrow):
            columns = {name: values[: self._size] for name, values in batch.columns.items()}
            arrays = {name: columns[layout.ids_column(table.position)] for name, table in self._tables.items()}
            arrays |= {"numeric": layout.numeric_matrix(columns, features, self._size), LABEL: columns[LABEL]}
            self._batches.append({name: torch.tensor(array, device=self._device) for name, array in arrays.items()})
            if len(self._batches) == _READY_BATCHES:
                break

    def dense_alone(self) -> float:
        ready = {
            name: torch.randn(self._size, table.width, device=self._device, requires_grad=True)
            for name, table in self._tables.items()
        }

        def embed(batch: dict[str, Tensor]) -> Embeddings:
            for embedding in ready.values():
                embedding.grad = None
            return ready

        return self._rate(embed)

    def plain_pytorch(self) -> float:
        tables = nn.ModuleDict(
            {name: nn.Embedding(table.rows, table.width, sparse=True) for name, table in self._tables.items()}
        ).to(self._device)
        optimizer = torch.optim.Adagrad(tables.parameters(), lr=0.01)
        return self._rate(lambda batch: {name: table(batch[name]) for name, table in tables.items()}, [optimizer])

    def fused_example(self) -> float:
        """Follow TorchRec's own example: the default plan, and row-wise Adagrad in the backward pass."""
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
        from torchrec.distributed import DistributedModelParallel
        from torchrec.optim import RowWiseAdagrad
        from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

        configs = [
            EmbeddingBagConfig(table.rows, table.width, name=name, feature_names=[name])
            for name, table in self._tables.items()
        ]
        collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
        apply_optimizer_in_backward(RowWiseAdagrad, collection.parameters(), {"lr": 0.01})
        for batch in self._batches:
            batch["ids"] = torch.cat([batch[name] for name in self._tables])
        lengths = torch.ones_like(self._batches[0]["ids"])
        with tempfile.TemporaryDirectory() as folder:
            backend = "nccl" if self._device.type == "cuda" else "gloo"
            dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=0, world_size=1)
            try:
                sharded = DistributedModelParallel(collection, device=self._device)
                keys = list(self._tables)
                return self._rate(
                    lambda batch: sharded(KeyedJaggedTensor(keys, batch["ids"], lengths=lengths)).wait().to_dict()
                )
            finally:
                dist.destroy_process_group()

    def _rate(
        self, embed: Callable[[dict[str, Tensor]], Embeddings], table_optimizers: Sequence[torch.optim.Optimizer] = ()
    ) -> float:
        on_gpu = self._device.type == "cuda"
        optimizers = [torch.optim.Adam(self._network.parameters(), fused=True), *table_optimizers]
        batches = cycle(self._batches)

        def step() -> None:
            batch = next(batches)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=has_bfloat16(on_gpu=on_gpu)):
                logits = self._network(embed(batch), batch["numeric"]).float()
            binary_cross_entropy_with_logits(logits, batch[LABEL]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if on_gpu:
                torch.cuda.synchronize()

        return steady_rate(self._size, step)
