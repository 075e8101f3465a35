"""Training, against plain TorchRec, a peer, and the dense layers alone."""

import sys
from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.bench import Bench, prepared_of, training_rate
from benchmarks.comparing import Comparison, in_turn, steady_rate
from benchmarks.watching import CHECKOUT
from rec_spark import Pipeline
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.models.network import Network, build_network
from rec_spark.training.fit import has_bfloat16

USERS, ITEMS = 162_000, 59_000


def wide_deep(bench: Bench) -> Iterator[Comparison]:
    network, size = _network(bench.criteo), bench.criteo.config.train.batch_size
    ids = {feature.name: torch.randint(feature.rows, (size,), device=bench.device) for feature in network.features.ids}
    numeric = torch.randn(size, len(network.numeric_features), device=bench.device)
    labels = torch.rand(size, device=bench.device).round()

    def dense_alone() -> float:
        ready = {
            name: torch.randn(size, table.width, device=bench.device, requires_grad=True)
            for name, table in network.tables.items()
        }
        return _step_rate(
            bench, size, network, lambda: binary_cross_entropy_with_logits(network(ready, numeric).float(), labels)
        )

    def unsharded() -> float:
        model = _Unsharded(network)
        return _step_rate(
            bench, size, model, lambda: binary_cross_entropy_with_logits(model(ids, numeric).float(), labels)
        )

    def rechub() -> float:
        model, inputs = _rechub(network), ids | dict(zip(network.numeric_features, numeric.T, strict=True))
        return _step_rate(
            bench, size, model, lambda: binary_cross_entropy_with_logits(model(inputs).float().logit(1e-6), labels)
        )

    baselines = {
        "unsharded TorchRec, dense Adam": (unsharded, 5),
        "its dense layers alone": (dense_alone, 0.85),
        "torch-rechub": (rechub, 3),
    }
    sides = {"ours": lambda: training_rate(bench.criteo)} | {name: baseline[0] for name, baseline in baselines.items()}
    rates = in_turn(sides, rounds=bench.rounds)
    for name, (_, target) in baselines.items():
        yield Comparison("Wide & Deep training", name, rates["ours"], rates[name], target)


def two_tower(bench: Bench) -> Iterator[Comparison]:
    generator, source = np.random.default_rng(0), bench.folder / "ratings.parquet"
    count = 1_000_000
    rows = pd.DataFrame(
        {"userId": generator.permutation(count) % USERS, "movieId": generator.permutation(count) % ITEMS}
    )
    rows.assign(rating=generator.integers(1, 6, count)).to_parquet(source)
    overrides = {
        "workspace": str(bench.folder),
        "data": {"source": str(source)},
        "train": {"batch_size": 1024, "max_steps": 600, "processes": 1, "accelerator": bench.accelerator},
    }
    pipeline = Pipeline.from_yaml(CHECKOUT / "conf/two_tower.yaml", overrides=overrides)
    pipeline.ingest()
    network = _network(pipeline)

    def row_at_a_time() -> float:
        model = _Unsharded(network)
        ids = [torch.tensor(rows[feature.name].to_numpy() % feature.rows) for feature in network.features.ids]
        batches = cycle(DataLoader(TensorDataset(*ids, torch.rand(count).round()), batch_size=1024, shuffle=True))

        def loss() -> Tensor:
            *batch_ids, labels = (tensor.to(bench.device) for tensor in next(batches))
            logits = model(dict(zip(network.id_features, batch_ids, strict=True)), labels.new_empty(len(labels), 0))
            return binary_cross_entropy_with_logits(logits.float(), labels)

        return _step_rate(bench, 1024, model, loss)

    rates = in_turn({"ours": lambda: training_rate(pipeline), "theirs": row_at_a_time}, rounds=bench.rounds)
    yield Comparison("two-tower training", "a row-at-a-time Dataset, dense Adam", rates["ours"], rates["theirs"], 20)


class _Unsharded(nn.Module):
    """The network over a plain `EmbeddingBagCollection`, as TorchRec's tutorial starts."""

    def __init__(self, network: Network) -> None:
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__()
        self.network = network
        configs = [
            EmbeddingBagConfig(table.rows, table.width, name=name, feature_names=[name])
            for name, table in network.tables.items()
        ]
        self.bags = EmbeddingBagCollection(configs)

    def forward(self, ids: dict[str, Tensor], numeric: Tensor) -> Tensor:
        from torchrec import KeyedJaggedTensor

        values = torch.cat([ids[table.feature] for table in self.network.tables.values()])
        jagged = KeyedJaggedTensor(list(self.network.tables), values, lengths=torch.ones_like(values))
        return self.network(self.bags(jagged).to_dict(), numeric)


def _rechub(network: Network) -> nn.Module:
    sys.path.append(str(CHECKOUT / ".venv-peers/rechub"))
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models.ranking import WideDeep

    crosses = [
        SparseFeature(feature.name, feature.rows, 1) for feature in network.features.ids if feature.kind == "cross"
    ]
    deep = [
        SparseFeature(feature.name, feature.rows, 16) for feature in network.features.ids if feature.kind != "cross"
    ]
    deep += map(DenseFeature, network.numeric_features)
    return WideDeep(crosses, deep, {"dims": list(network.options.layers), "dropout": network.options.dropout})


def _network(pipeline: Pipeline) -> Network:
    context, prepared = prepared_of(pipeline)
    return build_network(
        pipeline.config.variants()["model"].model, FittedFeatures.read(context.path(prepared.features, FILE_NAME))
    )


def _step_rate(bench: Bench, rows: int, model: nn.Module, loss: Callable[[], Tensor]) -> float:
    """At our own precision, and with Adam as PyTorch gives it. Only the dense layers alone get our fused one."""
    on_gpu = bench.device == "cuda"
    optimizer = torch.optim.Adam(
        model.to(bench.device).parameters(), fused=True if isinstance(model, Network) else None
    )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(bench.device, torch.bfloat16, enabled=has_bfloat16(on_gpu=on_gpu)):
            value = loss()
        value.backward()
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()

    return steady_rate(rows, step)
