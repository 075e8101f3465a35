"""The tests that a sequence model inherits."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pytest
import torch

from rec_spark.bundle.manifest import Bundle
from rec_spark.bundle.tiles import whole_weights
from rec_spark.models.plain import PlainModel
from rec_spark.models.retriever import Retriever
from rec_spark.models.sequential import SequenceRetriever
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from rec_spark.tasks.task import LABEL
from rec_spark.testing.contracts import TrainedModel
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import ITEM_IDS, WITH_HISTORY, ordered_events


@torch.no_grad()
def share_of_next_items_found(plain: PlainModel) -> float:
    """Return how often a retriever's best item is the next one, in windows whose order alone tells it."""
    network = plain.network
    assert isinstance(network, Retriever)
    rows = ordered_events(WITH_HISTORY, 300, seed=7)
    inputs = plain.inputs(rows)
    best_rows = (network.query_vectors(*inputs) @ network.candidate_vectors(*inputs).T).argmax(dim=1).numpy()
    return float(np.mean(rows[ITEM_IDS][best_rows] == rows[ITEM_IDS]))


class SequenceContract:
    """The contract of a `SequenceRetriever`. Subclass it under a name that starts with `Test`, and set `model`."""

    model: ClassVar[dict[str, Any]]

    @classmethod
    def model_section(cls) -> dict[str, Any]:
        return {"dim": 32, "dropout": 0.0, "candidate": ["item"], **cls.model}

    @pytest.fixture(scope="class")
    @classmethod
    def trained(cls, tmp_path_factory: pytest.TempPathFactory) -> TrainedModel:
        run = tmp_path_factory.mktemp("run")
        settings: dict[str, Any] = {"learning_rate": 0.01, "epochs": 5, "patience": None, "reader": "arrow"}
        job = make_job(
            run, features=WITH_HISTORY, sizes=[3000], model=cls.model_section(), make_rows=ordered_events, **settings
        )
        outcome = train_here(run)
        weights = str(run / outcome.weights)
        served = Scorer(Bundle(features=job.features, weights=weights), Runtime())
        return TrainedModel(outcome, served, PlainModel(job.model, WITH_HISTORY, whole_weights(weights)).eval())

    def test_it_learns_what_only_the_order_of_events_tells(self, trained: TrainedModel) -> None:
        assert share_of_next_items_found(trained.plain) > 0.95

    @torch.no_grad()
    def test_no_position_sees_a_later_one(self, trained: TrainedModel) -> None:
        network = trained.plain.network
        assert isinstance(network, SequenceRetriever)
        embeddings, _ = trained.plain.inputs(ordered_events(WITH_HISTORY, 50))

        first_two = {**embeddings, network.history: embeddings[network.history][:, :2]}

        torch.testing.assert_close(network.states(first_two), network.states(embeddings)[:, :2], atol=1e-4, rtol=1e-4)

    def test_any_history_scores_alone_as_in_a_batch_and_as_in_plain_pytorch(self, trained: TrainedModel) -> None:
        served = trained.served
        histories = [["1", "never seen"], [], None, list("123456789")]
        columns = served.with_all_columns({"history": pa.array(histories), "item": pa.array([5, 6, None, 9])})

        together = served.logits(columns)
        alone = [served.logits({name: values[row : row + 1] for name, values in columns.items()}) for row in range(4)]

        expected = trained.plain(served.encoder.encode(columns) | {LABEL: np.zeros(4)}).detach().numpy()
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(together, expected, atol=1e-4)
        np.testing.assert_allclose(np.concatenate(alone), expected, atol=1e-4)

    @pytest.mark.parametrize("row_count", [0, 5])
    def test_every_parameter_gets_a_gradient_as_ddp_requires(self, row_count: int) -> None:
        plain = PlainModel(self.model_section(), WITH_HISTORY)

        plain(ordered_events(WITH_HISTORY, row_count)).sum().backward()

        assert [name for name, parameter in plain.network.named_parameters() if parameter.grad is None] == []
