"""The contract that every model passes. A new one is added to `MODELS`."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM, DLRM_DCN

from rec_spark import RecSparkError
from rec_spark.bundle.manifest import Bundle
from rec_spark.features.fitted import FittedFeatures, NumericFeature
from rec_spark.models.layers import Dropout
from rec_spark.models.network import build_network
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from tests.plain import PlainModel
from tests.ranks import FEATURES, make_job, random_rows, train_here, whole_weights

MODELS = ["two_tower", "wide_deep", "dlrm", "dcn", "tests.own_model.Factorization"]
FEATURE_SETS = {
    "all kinds": FEATURES,
    "no numbers": FEATURES.model_copy(update={"numeric": ()}),
    "only numbers": FittedFeatures(ids=(), numeric=(NumericFeature(name="price"), NumericFeature(name="age"))),
}
REQUEST = {
    "user": ["1", "never seen", None],
    "item": [5, 6, None],
    "tiny": ["a", "", "b"],
    "tags": [["x", "y"], [], None],
    "price": [0.5, None, float("inf")],
    "age": [1.0, -2.0, float("nan")],
}


def options_of(model, features, **more):
    names = features.columns
    sides = {"query": names[::2], "candidate": names[1::2]} if model == "two_tower" else {}
    return {"type": model, "dim": 8, "layers": [32, 16], **sides, **more}


@pytest.fixture(scope="module", params=[(model, kinds) for model in MODELS for kinds in FEATURE_SETS], ids=", ".join)
def trained(request, tmp_path_factory):
    model, features, run = request.param[0], FEATURE_SETS[request.param[1]], tmp_path_factory.mktemp("run")
    settings = {"learning_rate": 0.01, "batch_size": 128, "epochs": 4, "reader": "arrow"}
    job = make_job(run, features=features, sizes=[3000], validation=500, model=options_of(model, features), **settings)
    outcome = train_here(run)
    weights = str(run / outcome.weights)
    scorer = Scorer(Bundle(features=job.features, weights=weights), Runtime())
    return job, outcome, scorer, PlainModel(job.model, features, whole_weights(weights)).eval()


def test_a_model_learns_a_planted_signal(trained):
    assert trained[1].metrics["auroc"] > 0.9


def interacting_rows(features, rows, *, seed):
    """A user likes the items of their own parity, so each user and each item is liked half of the time."""
    encoded = random_rows(features, rows, seed=seed)
    return encoded | {"label": np.float32((encoded["ids0"] + encoded["ids1"]) % 2 == 0)}


def test_an_additive_model_is_near_chance_on_the_planted_interaction():
    training, validation = (interacting_rows(FEATURES, rows, seed=seed) for rows, seed in ((3000, 0), (500, 1000)))
    ids = [np.column_stack([rows["ids0"], rows["ids1"]]) for rows in (training, validation)]
    encoder = OneHotEncoder().fit(ids[0])

    biases = LogisticRegression().fit(encoder.transform(ids[0]), training["label"])

    auroc = roc_auc_score(validation["label"], biases.decision_function(encoder.transform(ids[1])))
    assert auroc == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_learns_a_planted_interaction(tmp_path, model):
    settings = {"learning_rate": 0.01, "batch_size": 128, "epochs": 8, "patience": None, "reader": "arrow"}
    make_job(
        tmp_path,
        sizes=[3000],
        validation=500,
        model=options_of(model, FEATURES),
        make_rows=interacting_rows,
        **settings,
    )

    assert train_here(tmp_path).metrics["auroc"] > 0.95


def test_the_exported_model_scores_as_the_trained_one_did(trained):
    _, outcome, scorer, _ = trained
    rows = random_rows(scorer.encoder.features, 500, seed=1000)

    with torch.no_grad():
        served = scorer.network(*scorer.inputs(rows, 500)).sigmoid()

    assert log_loss(rows["label"], served.double()) == pytest.approx(outcome.metrics["log_loss"], abs=1e-5)


def test_unknown_ids_nulls_and_a_batch_of_one_score_as_in_plain_pytorch(trained):
    _, _, scorer, plain = trained
    columns = {name: pa.array(REQUEST[name]) for name in scorer.encoder.features.columns}

    together = scorer.logits(columns)
    alone = [scorer.logits({name: values[row : row + 1] for name, values in columns.items()}) for row in range(3)]

    expected = plain(scorer.encoder.encode(columns) | {"label": np.zeros(3)}).detach().numpy()
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(together, expected, atol=1e-5)
    np.testing.assert_allclose(np.concatenate(alone), expected, atol=1e-5)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("loss", ["listnet", "listmle", "pairwise"])
def test_any_model_learns_to_rank_under_any_ranking_loss(tmp_path, model, loss):
    options = options_of(model, FEATURES, loss=loss)
    make_job(
        tmp_path,
        sizes=[3000],
        validation=600,
        list_length=6,
        model=options,
        learning_rate=0.01,
        batch_size=128,
        epochs=3,
        reader="arrow",
    )

    assert train_here(tmp_path).metrics["grouped_auc"] > 0.85


@pytest.mark.parametrize("model", ["dlrm", "dcn"])
def test_our_network_equals_torchrecs_given_the_same_weights(model):
    names = ["user", "item", "tiny"]
    features = FittedFeatures(ids=FEATURES.ids[:3], numeric=FEATURE_SETS["only numbers"].numeric)
    crosses = {"cross_layers": 2, "cross_rank": 5} if model == "dcn" else {}
    ours = build_network(
        {"type": model, "dim": 8, "bottom_layers": [6], "layers": [7, 5], "biases": False, **crosses}, features
    )
    bags = EmbeddingBagCollection([EmbeddingBagConfig(50, 8, name=name, feature_names=[name]) for name in names])
    theirs = DLRM(bags, 2, [6, 8], [7, 5, 1]) if model == "dlrm" else DLRM_DCN(bags, 2, [6, 8], [7, 5, 1], 2, 5)
    pairs = [
        (ours.bottom.parameters(), theirs.dense_arch.parameters()),
        (ours.top.parameters(), theirs.over_arch.parameters()),
    ]
    if model == "dcn":
        net = theirs.inter_arch.crossnet
        pairs += [
            (layer.parameters(), (net.V_kernels[i], net.W_kernels[i], net.bias[i]))
            for i, layer in enumerate(ours.crosses)
        ]
    with torch.no_grad():
        for own, their in (pair for both in pairs for pair in zip(*both, strict=True)):
            their.copy_(own.normal_(std=0.5))
    ids, numeric = torch.randint(50, (3, 11)), torch.randn(11, 2)

    embeddings = {
        table: bags.embedding_bags[name].weight[own] for table, name, own in zip(ours.tables, names, ids, strict=True)
    }

    jagged = KeyedJaggedTensor(names, ids.flatten(), lengths=torch.ones(33, dtype=torch.long))
    torch.testing.assert_close(ours(embeddings, numeric), theirs(numeric, jagged)[:, 0], atol=1e-4, rtol=1e-4)


def test_the_wide_part_is_linear_in_the_features_that_it_is_given():
    options = {"type": "wide_deep", "wide": ["item", "price"], "deep": ["user", "tiny", "tags"]}
    network = build_network(options, FEATURES).eval()
    network.slopes.data.fill_(2)
    embeddings = {name: torch.randn(1, table.width) for name, table in network.tables.items()}
    (item,) = (name for name, table in network.tables.items() if table.feature == "item")

    before = network(embeddings, torch.tensor([[1.0]]))
    after = network(embeddings | {item: embeddings[item] + 0.25}, torch.tensor([[4.0]]))

    assert (after - before).item() == pytest.approx(2 * 3 + 4 * 0.25, abs=1e-5)


def test_dlrm_refuses_tables_of_different_widths():
    features = FEATURES.model_copy(update={"ids": (FEATURES.ids[0].model_copy(update={"dim": 32}), FEATURES.ids[1])})

    with pytest.raises(RecSparkError, match="all need one width"):
        build_network({"type": "dlrm"}, features)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_dropout_drops_its_share_of_every_column_and_keeps_the_mean(share):
    dropped = Dropout(share)(torch.ones(20_001, 7))

    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([share] * 7, abs=0.015)
