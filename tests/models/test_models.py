"""What is particular to each built-in network. `test_contracts` has what they all share."""

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM, DLRM_DCN

from benchmarks.interactions import our_auroc
from rec_spark import RecSparkError
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Dropout
from rec_spark.models.network import build_network
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.testing.rows import FEATURE_SETS, FEATURES, WITH_HISTORY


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
        for our, their in (pair for both in pairs for pair in zip(*both, strict=True)):
            their.copy_(our.normal_(std=0.5))
    ids, numeric = torch.randint(50, (3, 11)), torch.randn(11, 2)

    embeddings = {
        table: bags.embedding_bags[name].weight[table_ids]
        for table, name, table_ids in zip(ours.tables, names, ids, strict=True)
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


def linear_widths(module):
    return [layer.out_features for layer in module.modules() if isinstance(layer, torch.nn.Linear)]


@pytest.mark.parametrize("model", ["sasrec", "hstu"])
def test_each_further_block_of_a_sequence_model_adds_as_many_weights(model):
    def weight_count(blocks):
        network = build_network({"type": model, "candidate": ["item"], "blocks": blocks}, WITH_HISTORY)
        return sum(weights.numel() for weights in network.parameters())

    one, two, four = map(weight_count, (1, 2, 4))

    assert four - one == 3 * (two - one) > 0


def test_dins_attention_has_the_layers_that_it_is_given():
    network = build_network({"type": "din", "attention_layers": [7, 5]}, WITH_HISTORY)

    assert linear_widths(network.attention) == [7, 5, 1]


def test_each_label_of_mmoe_has_a_tower_of_the_layers_that_it_is_given():
    features = FEATURES.model_copy(update={"labels": (FittedLabel(column="click"), FittedLabel(column="buy"))})

    widths = linear_widths(build_network({"type": "mmoe", "tower_layers": [7, 5]}, features))

    assert widths.count(7) == widths.count(5) == 2


def test_wide_and_deep_finds_pairs_among_ten_fields_within_three_epochs(tmp_path):
    """The single ids' effects give about 0.75."""
    assert our_auroc("wide_deep", tmp_path, epochs=3) > 0.77
