"""The built-in networks, and two that a user might write, against the contract suite that the package ships."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from torch import nn

from rec_spark.testing import NetworkContract, RetrieverContract
from rec_spark.testing.rows import FEATURES, interacting_rows
from rec_spark.testing.sequence_contract import SequenceContract
from tests.outside_ranker import Factorization
from tests.outside_retriever import MatrixFactorization


class TestWideDeep(NetworkContract):
    model = {"type": "wide_deep"}


class TestDlrm(NetworkContract):
    model = {"type": "dlrm"}


class TestDcn(NetworkContract):
    model = {"type": "dcn"}


class TestMmoeWithPrivateExperts(NetworkContract):
    model = {"type": "mmoe", "experts": 2, "private_experts": 1}
    feature_sets = ["all kinds"]


class TestTwoTower(RetrieverContract):
    model = {"type": "two_tower"}


class TestDin(NetworkContract):
    model = {"type": "din"}
    feature_sets = ["a history"]


class TestSasRec(SequenceContract):
    model = {"type": "sasrec"}


class TestSasRecWithSampledNegatives(SequenceContract):
    model = {"type": "sasrec", "negatives": 12}


class TestHstu(SequenceContract):
    model = {"type": "hstu"}


class TestOutsideRanker(NetworkContract):
    model = {"type": "tests.outside_ranker.Factorization"}


class TestOutsideRetriever(RetrieverContract):
    model = {"type": "tests.outside_retriever.MatrixFactorization"}
    feature_sets = ["no numbers"]


def test_an_additive_model_is_near_chance_on_the_planted_interaction():
    training, validation = (interacting_rows(FEATURES, rows, seed=seed) for rows, seed in ((3000, 0), (500, 1000)))
    ids = [np.column_stack([rows["ids0"], rows["ids1"]]) for rows in (training, validation)]
    encoder = OneHotEncoder().fit(ids[0])

    biases = LogisticRegression().fit(encoder.transform(ids[0]), training["label"])

    auroc = roc_auc_score(validation["label"], biases.decision_function(encoder.transform(ids[1])))
    assert auroc == pytest.approx(0.5, abs=0.08)


class WithUnusedLayer(Factorization):
    def __init__(self, options, features):
        super().__init__(options, features)
        self.unused = nn.Linear(1, 1)


class WithLeakingQuery(MatrixFactorization):
    def query_vectors(self, embeddings, numeric):
        return super().query_vectors(embeddings, numeric) + embeddings[self.candidate_tables[0]]


def test_the_contract_catches_an_unused_layer():
    class Contract(NetworkContract):
        model = {"type": "tests.models.test_contracts.WithUnusedLayer"}

    with pytest.raises(AssertionError, match=r"unused\.weight"):
        Contract().test_every_parameter_gets_a_gradient_as_ddp_requires("all kinds", 5)


def test_the_contract_catches_a_query_that_reads_the_candidate(tmp_path):
    class Contract(TestOutsideRetriever):
        model = {"type": "tests.models.test_contracts.WithLeakingQuery"}

    trained = Contract()._train(tmp_path, Contract()._features, epochs=1)

    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        Contract().test_a_vector_depends_only_on_its_own_side(trained, "query")
