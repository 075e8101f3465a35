"""The defaults that follow from the data."""

import numpy as np
import pytest
import torch

from rec_spark.bundle.tiles import whole_weights
from rec_spark.config.load import parse_config
from rec_spark.features.fitted import FittedFeatures, IdFeature, NumericFeature
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.tables import Snapshot
from rec_spark.models.layers import knot_weights
from rec_spark.models.network import build_network
from rec_spark.models.plain import PlainModel
from rec_spark.recommenders.defaults import with_data_defaults
from rec_spark.tasks.task import LABEL
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import FEATURES, random_rows
from rec_spark.workspace.manifests import PrepareManifest

TOWERS = {"type": "two_tower", "query": ["id0"], "candidate": ["id1", "year"]}


def resolved(row_count, table_rows, *, model=None, parent=None, counts=(), ranks=1, **train):
    names = [f"id{index}" for index in range(len(table_rows))]
    settings = {"name": "a", "features": {"categorical": names, "numeric": ["year"]}, "train": train}
    settings |= {"model": model} if model else {"model": {"type": "wide_deep"}, "label": {"column": "click"}}
    ids = [
        IdFeature(name=name, kind="categorical", columns=(name,), rows=rows)
        for name, rows in zip(names, table_rows, strict=True)
    ]
    prepared = PrepareManifest(
        settings="",
        inputs="",
        features="",
        table=Snapshot(location="", version=0),
        rows={"train": row_count},
        has_validation_queries=True,
    )
    features = FittedFeatures(ids=ids, numeric=[NumericFeature(name="year")], counts=counts)
    return with_data_defaults(parse_config(settings), prepared, features, parent, ranks=ranks)


@pytest.mark.parametrize(
    ("row_count", "size", "interval"), [(10_000, 128, None), (10**6, 2048, 0.25), (10**9, 8192, 0.25)]
)
def test_the_batch_and_the_validation_interval_follow_the_rows(row_count, size, interval):
    train = resolved(row_count, [50, 50]).train

    assert (train.batch_size, train.eval_every) == (size, interval)


@pytest.mark.parametrize(
    ("row_count", "ranks", "size"), [(10**6, 2, 2048), (10**6, 8, 512), (10_000, 8, 64), (10**9, 8, 8192)]
)
def test_many_ranks_share_twice_the_batch_of_one_within_the_limits(row_count, ranks, size):
    assert resolved(row_count, [50, 50], ranks=ranks).train.batch_size == size
    assert resolved(row_count, [50, 50], ranks=ranks, batch_size=100).train.batch_size == 100


def test_on_eight_ranks_a_ranker_with_counts_still_takes_about_a_thousand_steps():
    train = resolved(400_000, [50, 50], counts=[FittedCount(by=("id0",), period=60, windows=(60,))], ranks=8).train

    # An epoch has 400,000 / (8 * 256) = 195 steps.
    assert (train.batch_size, train.epochs) == (256, 5)


def test_the_tables_learn_more_slowly_only_if_many_features_have_rare_ids():
    assert resolved(10_000, [1000] * 16).train.embedding_learning_rate == pytest.approx(0.05 / 8, rel=0.01)
    assert resolved(10**7, [1000] * 16).train.embedding_learning_rate == 0.05
    assert resolved(10_000, [1000] * 2).train.embedding_learning_rate == 0.05


@pytest.mark.parametrize(("row_count", "epochs"), [(1000, 20), (10_000, 13), (400_000, 3), (10**8, 2)])
def test_a_ranker_with_counts_trains_for_about_a_thousand_steps_with_slow_tables(row_count, epochs):
    model, train = resolved(row_count, [50, 50], counts=[FittedCount(by=("id0",), period=60, windows=(60,))])

    assert (train.epochs, train.decay, train.embedding_learning_rate, model["dropout"]) == (
        epochs,
        "linear",
        0.01,
        0.15,
    )
    assert resolved(row_count, [50, 50]).train.decay == "none"


def test_a_key_that_is_set_is_kept_even_at_its_fixed_default():
    train = resolved(10_000, [1000] * 16, batch_size=1024, embedding_learning_rate=0.05, patience=3).train

    assert (train.batch_size, train.embedding_learning_rate) == (1024, 0.05)
    assert resolved(10_000, [5000, 50], model=TOWERS | {"l2": 0.06}).model["l2"] == 0.06
    assert resolved(10_000, [5000, 50], model=TOWERS).model["l2"] > 0.15


def test_a_warm_start_keeps_its_parents_shape():
    assert resolved(10_000, [5000, 50], model=TOWERS).model["numeric_knots"] == 8
    assert resolved(10_000, [5000, 50], model=TOWERS, parent=TOWERS).model["numeric_knots"] == 0


@pytest.mark.parametrize("model", ["wide_deep", "dlrm", "dcn", "two_tower"])
def test_a_network_can_start_at_the_prior(model):
    sides = {"query": ["user", "tiny"], "candidate": ["item", "tags", "price"]} if model == "two_tower" else {}
    network = build_network({"type": model, **sides}, FEATURES).eval()
    embeddings = {name: torch.zeros(1, table.width) for name, table in network.tables.items()}

    network.initialize_output_bias(-4.0)

    assert network(embeddings, torch.zeros(1, 1)).item() == pytest.approx(-4, abs=0.3)


def test_knots_interpolate_and_do_not_extrapolate():
    weights = knot_weights(torch.tensor([[-40.0], [0.0], [0.625], [2.5]]), knots=3)

    assert weights.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0.75, 0.25], [0, 0, 1]]


def test_with_knots_a_users_best_value_of_a_number_is_the_one_that_they_like_and_not_an_extreme(tmp_path):
    features = FittedFeatures(ids=FEATURES.ids[:2], numeric=FEATURES.numeric)

    def liking_a_range(features, row_count, *, seed):
        """Even users take items whose price is near 0.8, and odd ones near -0.8."""
        rows = random_rows(features, row_count, seed=seed)
        rows["number0"] = (0.8 - 1.6 * (rows["ids0"] % 2) + 0.3 * rows["number0"]).astype(np.float32)
        # As in any catalogue, a few items lie far out.
        rows["number0"][::20] *= 4
        return rows | {LABEL: np.full(row_count, 1 / 30, np.float32)}

    best_prices = {}
    prices = np.linspace(-6, 6, 49, dtype=np.float32)
    request = {"ids0": np.full(49, 2), "ids1": np.full(49, 2), "number0": prices, LABEL: prices}
    for knots in (0, 8):
        model = {"type": "two_tower", "loss": "softmax", "query": ["user"], "candidate": ["item", "price"]}
        run = tmp_path / str(knots)
        settings = {"sizes": [3000], "validation": 0, "epochs": 5, "learning_rate": 0.02, "reader": "arrow"}
        job = make_job(
            run, features=features, model=model | {"numeric_knots": knots}, make_rows=liking_a_range, **settings
        )
        plain = PlainModel(job.model, features, whole_weights(run / train_here(run).weights))
        best_prices[knots] = prices[plain(request).argmax()]

    assert best_prices[0] == 6
    assert 0 < best_prices[8] < 2.5
