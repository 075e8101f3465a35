"""The tests that a network inherits. Each trains or runs it with the real Lightning, TorchRec and serving code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pytest
import torch

from rec_spark.bundle.manifest import Bundle
from rec_spark.bundle.tiles import whole_weights
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.plain import PlainModel
from rec_spark.models.retriever import Retriever
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from rec_spark.tasks.task import LABEL
from rec_spark.testing.jobs import make_job, train_here, validation_rows
from rec_spark.testing.rows import (
    FEATURE_SETS,
    FEATURES,
    ITEM_IDS,
    USER_IDS,
    WITH_HISTORY,
    interacting_events,
    interacting_rows,
    random_rows,
)
from rec_spark.training.job import Outcome

_VALIDATION_ROWS = 500
_FEATURE_SETS = FEATURE_SETS | {"a history": WITH_HISTORY}
_AWKWARD_REQUEST: dict[str, list[Any]] = {
    "user": ["1", "never seen", None],
    "item": [5, 6, None],
    "tiny": ["a", "", "b"],
    "tags": [["x", "y"], [], None],
    "history": [["5", "never seen", "7"], [], None],
    "price": [0.5, None, float("inf")],
    "age": [1.0, -2.0, float("nan")],
}


@dataclass(frozen=True)
class TrainedModel:
    outcome: Outcome
    served: Scorer
    plain: PlainModel


class NetworkContract:
    """The contract of any `Network`. Subclass it under a name that starts with `Test`, and set `model`."""

    model: ClassVar[dict[str, Any]]
    """The `model` section. It is tried at a small size, unless it sets `dim` and `layers`."""
    train: ClassVar[dict[str, Any]] = {}
    """Keys of the `train` section to change."""
    feature_sets: ClassVar[Sequence[str]] = tuple(FEATURE_SETS)
    """Which of `all kinds`, `no numbers` and `only numbers` the network supports. One that needs a history has only
    `a history`."""

    def model_section(self, features: FittedFeatures) -> dict[str, Any]:
        """Return the `model` section for these features. Override this if your options name features."""
        return {"dim": 8, "layers": [32, 16], **self.model}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "feature_set" in metafunc.fixturenames:
            metafunc.parametrize("feature_set", self.feature_sets, scope="class")

    @pytest.fixture(scope="class")
    @classmethod
    def trained(cls, feature_set: str, tmp_path_factory: pytest.TempPathFactory) -> TrainedModel:
        return cls()._train(tmp_path_factory.mktemp("run"), _FEATURE_SETS[feature_set], epochs=4)

    def test_it_learns_a_planted_signal(self, trained: TrainedModel) -> None:
        assert trained.outcome.metrics["auroc"] > 0.9

    def test_it_learns_an_interaction_that_biases_alone_cannot(self, tmp_path: Path) -> None:
        trained = self._train(tmp_path, self._features, make_rows=interacting_rows, epochs=8)

        assert trained.outcome.metrics["auroc"] > 0.95

    @pytest.mark.parametrize("loss", ["listnet", "listmle", "pairwise"])
    def test_it_learns_to_order_lists(self, tmp_path: Path, loss: str) -> None:
        trained = self._train(tmp_path, self._features, loss=loss, list_length=6, epochs=3)

        assert trained.outcome.metrics["grouped_auc"] > 0.85

    def test_the_exported_model_scores_as_the_trained_one_did(self, trained: TrainedModel) -> None:
        rows = validation_rows(trained.plain.network.features, _VALIDATION_ROWS)

        with torch.no_grad():
            logits = trained.served.network(*trained.served.inputs(rows, _VALIDATION_ROWS)).double()

        log_loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(rows[LABEL]).double())
        assert log_loss.item() == pytest.approx(trained.outcome.metrics["log_loss"], abs=1e-5)

    def test_unknown_ids_nulls_and_a_batch_of_one_score_as_in_plain_pytorch(self, trained: TrainedModel) -> None:
        served = trained.served
        columns = {name: pa.array(_AWKWARD_REQUEST[name]) for name in served.encoder.features.columns}

        together = served.logits(columns)
        alone = [served.logits({name: values[row : row + 1] for name, values in columns.items()}) for row in range(3)]

        expected = trained.plain(served.encoder.encode(columns) | {LABEL: np.zeros(3)}).detach().numpy()
        assert np.isfinite(expected).all()
        assert [logits.shape for logits in alone] == [(1,)] * 3
        np.testing.assert_allclose(together, expected, atol=1e-5)
        np.testing.assert_allclose(np.concatenate(alone), expected, atol=1e-5)

    @pytest.mark.parametrize("row_count", [0, 5])
    def test_every_parameter_gets_a_gradient_as_ddp_requires(self, feature_set: str, row_count: int) -> None:
        """A rank may have no rows in an epoch's last step, and still takes part in the backward pass."""
        features = _FEATURE_SETS[feature_set]
        plain = PlainModel(self.model_section(features), features)

        logits = plain(random_rows(features, row_count))
        logits.sum().backward()

        assert logits.shape == (row_count,)
        parameters = plain.network.named_parameters()
        assert [name for name, parameter in parameters if parameter.requires_grad and parameter.grad is None] == []

    @property
    def _features(self) -> FittedFeatures:
        """The richest features that the network supports. They start with a user and an item."""
        if "a history" in self.feature_sets:
            return WITH_HISTORY
        return FEATURES if "all kinds" in self.feature_sets else FEATURE_SETS["no numbers"]

    def _train(self, run: Path, features: FittedFeatures, *, loss: str = "bce", **settings: Any) -> TrainedModel:
        settings = {"learning_rate": 0.01, "batch_size": 128, "patience": None, "reader": "arrow"} | settings
        model = self.model_section(features) | {"loss": loss}
        job = make_job(
            run, features=features, sizes=[3000], validation=_VALIDATION_ROWS, model=model, **(settings | self.train)
        )
        outcome = train_here(run)
        weights = str(run / outcome.weights)
        served = Scorer(Bundle(features=job.features, weights=weights), Runtime())
        return TrainedModel(outcome, served, PlainModel(job.model, features, whole_weights(weights)).eval())


class RetrieverContract(NetworkContract):
    """The contract of a `Retriever`. It fills in `query` and `candidate` itself."""

    def model_section(self, features: FittedFeatures) -> dict[str, Any]:
        return super().model_section(features) | {"query": features.columns[::2], "candidate": features.columns[1::2]}

    @torch.no_grad()
    def test_its_logit_is_the_dot_product_of_its_vectors(self, trained: TrainedModel) -> None:
        network = _retriever_of(trained)
        inputs = trained.plain.inputs(random_rows(network.features, 50))

        products = (network.query_vectors(*inputs) * network.candidate_vectors(*inputs)).sum(dim=1)

        torch.testing.assert_close(products, network(*inputs), atol=1e-4, rtol=1e-4)

    @pytest.mark.parametrize("side", ["query", "candidate"])
    def test_a_vector_depends_only_on_its_own_side(self, trained: TrainedModel, side: str) -> None:
        network = _retriever_of(trained)
        encode = network.query_vectors if side == "query" else network.candidate_vectors
        side_features = network.options.query if side == "query" else network.options.candidate
        columns = {name: pa.array(_AWKWARD_REQUEST[name]) for name in network.features.columns}

        with_both_sides = trained.served.apply(encode, columns)
        alone = trained.served.apply(encode, {name: columns[name] for name in side_features})

        np.testing.assert_allclose(alone, with_both_sides, atol=1e-6)

    @torch.no_grad()
    def _share_of_top_items_that_match(self, trained: TrainedModel) -> float:
        network = _retriever_of(trained)
        rows = random_rows(network.features, 200, seed=7)
        inputs = trained.plain.inputs(rows)
        top_items = (network.query_vectors(*inputs) @ network.candidate_vectors(*inputs).T).topk(10).indices.numpy()
        return float(np.mean(rows[ITEM_IDS][top_items] % 2 == rows[USER_IDS][:, None] % 2))

    def test_it_learns_each_users_items_from_implicit_feedback(self, tmp_path: Path) -> None:
        trained = self._train(tmp_path, self._features, loss="softmax", make_rows=interacting_events, epochs=8)

        # Half of all the items match a user.
        assert self._share_of_top_items_that_match(trained) > 0.95


def _retriever_of(trained: TrainedModel) -> Retriever:
    network = trained.plain.network
    assert isinstance(network, Retriever), "A retriever must be a subclass of rec_spark.models.Retriever."
    return network
