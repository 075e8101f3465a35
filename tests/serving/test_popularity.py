"""The scores of an unknown user's items, from two towers whose weights are set by hand."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from rec_spark.bundle.manifest import Bundle, Tile, Weights
from rec_spark.bundle.tensors import write_tensors
from rec_spark.bundle.tiles import write_tile
from rec_spark.config.model import parse_options
from rec_spark.features import fitted
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.models.network import build_network
from rec_spark.serving import items
from rec_spark.serving.recommender import open_predictor
from rec_spark.serving.runtime import Runtime
from rec_spark.testing.rows import FEATURES

IDS_ONLY = fitted.FittedFeatures(ids=FEATURES.ids[:2], numeric=())
SHARES = np.array([0.1, 0.5, 0.15, 0.25])
BY_POPULARITY = [1, 3, 2, 0]
# A known user's logits are the items' biases plus these. A null user's are the biases alone.
TASTES = np.array([3.0, 0, 1, -2])


def scores_by_user(folder, loss, biases, shares=SHARES):
    """The items, in order, and their scores: for a known user and for a null one."""
    model = {"type": "two_tower", "loss": loss, "dim": 4, "layers": [], "query": ["user"], "candidate": ["item"]}
    model = parse_options(model).model_dump(mode="json")
    bundle = Bundle(**{name: str(folder / name) for name in ("features", "weights", "items")})
    IDS_ONLY.write(f"{bundle.features}/{fitted.FILE_NAME}")
    network, tiles = build_network(model, IDS_ONLY), {}
    for name, table in network.tables.items():
        weights = torch.zeros(table.rows, table.width)
        if name in network.query.inputs.tables:
            weights[FIRST_INDEX:, 0] = 1
        tiles[name] = (Tile(row=0, column=0, rows=table.rows, width=table.width),)
        write_tile(bundle.weights, name, tiles[name][0], weights)
    write_tensors(f"{bundle.weights}/dense.safetensors", network.state_dict())
    Weights(model=model, step=0, tables=tiles).write(f"{bundle.weights}/manifest.json")
    vectors = np.column_stack([TASTES, np.zeros((4, 3)), biases, np.ones(4)])
    for part, ids in enumerate(([0], [1, 2, 3])):
        items.write_shard(bundle.items, part, pa.array(ids), shares[ids], vectors[ids])
    items.Catalogue(column="item", id_type="bigint", parts=(0, 1), size=4).write(f"{bundle.items}/{items.FILE_NAME}")

    results = open_predictor(bundle, Runtime()).best_items({"user": pa.array(["known", None])}, 4)

    return list(zip(results.ids.to_numpy().reshape(2, 4).tolist(), results.scores.reshape(2, 4), strict=True))


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def test_under_softmax_the_scores_are_log_shares_at_the_level_of_the_models_logits(tmp_path):
    biases = np.array([7.0, 6, 5, 8])

    (known_items, known_scores), (popular_items, scores) = scores_by_user(tmp_path, "softmax", biases)

    assert known_scores.tolist() == (biases + TASTES)[known_items].tolist()
    assert popular_items == BY_POPULARITY
    expected = np.log(SHARES) + np.average(biases - np.log(SHARES), weights=SHARES)
    assert scores == pytest.approx(expected[BY_POPULARITY], abs=1e-5)


def test_under_bce_the_scores_are_probabilities_fitted_to_the_models_own(tmp_path):
    biases = np.array([-1.0, 1.5, 0.5, 0])

    (known_items, known_scores), (popular_items, scores) = scores_by_user(tmp_path, "bce", biases)

    assert known_scores == pytest.approx(sigmoid(biases + TASTES)[known_items], abs=1e-12)
    assert popular_items == BY_POPULARITY
    line = np.polyfit(np.log(SHARES), biases, 1, w=np.sqrt(SHARES))
    assert scores == pytest.approx(sigmoid(np.polyval(line, np.log(SHARES)))[BY_POPULARITY], abs=1e-5)


def test_the_scores_fall_with_the_rank_even_where_popular_items_are_liked_least(tmp_path):
    biases = -np.log(SHARES)

    _, (popular_items, scores) = scores_by_user(tmp_path, "bce", biases)

    assert popular_items == BY_POPULARITY
    assert (np.diff(scores) < 0).all()
    assert scores == pytest.approx([sigmoid(np.average(biases, weights=SHARES))] * 4, abs=0.01)


def test_a_new_item_scores_as_half_as_popular_as_the_rarest(tmp_path):
    _, (popular_items, scores) = scores_by_user(tmp_path, "softmax", np.zeros(4), np.array([0, 0.5, 0.125, 0.25]))

    assert popular_items == BY_POPULARITY
    assert np.diff(scores) == pytest.approx([-np.log(2)] * 3)


@pytest.mark.parametrize(("loss", "expected"), [("softmax", 1.5), ("bce", sigmoid(1.5))])
def test_among_only_new_items_each_gets_the_mean_logit(tmp_path, loss, expected):
    _, (_, scores) = scores_by_user(tmp_path, loss, np.arange(4.0), np.zeros(4))

    assert scores == pytest.approx([expected] * 4)
