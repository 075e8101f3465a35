"""The retriever's weights and its validation, on one rank in this process."""

from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rec_spark.bundle.tiles import whole_weights
from rec_spark.features.fitted import FittedFeatures
from rec_spark.metrics.top_k import TREND_WEIGHTS, TopKMetrics
from rec_spark.models.plain import PlainModel
from rec_spark.readers.batches import Batch
from rec_spark.readers.parquet import row_groups
from rec_spark.readers.plan import RowGroup, assign_in_order, assign_whole_batches
from rec_spark.tasks.losses import sampled_softmax
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import WEIGHT
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import FEATURES, write_rows
from rec_spark.training.learner import Seed
from rec_spark.training.recommenders import top_k_validation
from rec_spark.training.recommenders.top_k_validation import KeyLists, TopKValidation
from tests.plain import softmax_validation_loss
from tests.ranks import RETRIEVER, WITH_HISTORY, implicit_rows, ready_learner

IDS_ONLY = FittedFeatures(ids=FEATURES.ids[:2], numeric=())


@pytest.fixture
def loss_of(tmp_path):
    """A function from encoded rows to the summed loss of an untrained retriever."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def compute(rows, *, training=True, negatives=0):
        model = RETRIEVER | {"query": ["user"], "candidate": ["item"], "l2": 50, "negatives": negatives}
        weighted = WEIGHT in rows
        job = make_job(
            tmp_path, features=IDS_ONLY, model=model, make_rows=implicit_rows, weighted=weighted, id_dropout=0
        )
        # As in an encoded table, the catalogue's rows have a weight of 0.
        catalogue = implicit_rows(IDS_ONLY, 20, seed=5) | {WEIGHT: np.zeros(20, np.float32)}
        groups = row_groups([write_rows(tmp_path / "catalogue.parquet", catalogue, IDS_ONLY)])
        learner = ready_learner(job.model_copy(update={"catalogue_rows": tuple(groups)}))
        (inputs,) = learner.feed([learner.collate(Batch(rows, {}), seed=Seed(0, 0, 0))])
        return learner.train(training).summed_loss(inputs).item()

    yield compute
    dist.destroy_process_group()


@pytest.mark.parametrize(("training", "negatives"), [(True, 0), (True, 5), (False, 0)])
def test_a_row_of_weight_w_has_the_loss_of_w_rows(loss_of, training, negatives):
    rows = implicit_rows(IDS_ONLY, 30)
    repeats = rows[WEIGHT].astype(int)
    # An item that only such rows have gets no share.
    rows[ITEM_SHARE][repeats == 0] = 0
    repeated = {name: values.repeat(repeats) for name, values in rows.items() if name != WEIGHT}

    weighted_loss = loss_of(rows, training=training, negatives=negatives)

    assert set(repeats) == {0, 1, 2}
    assert weighted_loss == pytest.approx(loss_of(repeated, training=training, negatives=negatives), rel=1e-5)


def test_a_batch_with_no_weight_has_no_loss(loss_of):
    zeros = np.zeros(8, np.float32)

    assert loss_of(implicit_rows(IDS_ONLY, 8) | {WEIGHT: zeros, ITEM_SHARE: zeros}) == 0


@pytest.mark.parametrize("batch_size", [64, 4096])
def test_validation_has_batches_of_1024_rows_whatever_the_batch_size_of_training(tmp_path, batch_size):
    settings = {"make_rows": implicit_rows, "weighted": True, "batch_size": batch_size, "epochs": 1}
    job = make_job(tmp_path, features=WITH_HISTORY, model=RETRIEVER, validation=2100, **settings)

    outcome = train_here(tmp_path)

    plain = PlainModel(job.model, WITH_HISTORY, whole_weights(tmp_path / outcome.weights))
    assert outcome.metrics["softmax_loss"] == pytest.approx(softmax_validation_loss(plain, job), rel=1e-5)


@given(st.integers(0, 200), st.integers(1, 6), st.integers(1, 30))
def test_any_number_of_ranks_validates_on_the_batches_of_one_rank(rows, ranks, batch_size):
    def batches(assignment):
        ranges = []
        for rank in range(assignment.ranks):
            sizes = [assignment.size(rank, step) for step in range(assignment.steps)]
            starts = accumulate(sizes, initial=sum(piece.start for piece in assignment.unread(rank, 0)))
            ranges += [(start, size) for start, size in zip(starts, sizes, strict=False) if size]
        return ranges

    groups = [RowGroup("rows.parquet", 0, rows)]

    shared = assign_whole_batches(groups, ranks=ranks, batch_size=batch_size)

    assert batches(shared) == batches(assign_in_order(groups, ranks=1, batch_size=batch_size))


@pytest.mark.parametrize(("count", "negatives"), [(0, 3), (1, 0), (700, 0), (700, 9)])
def test_the_fused_softmax_has_the_loss_and_the_gradients_of_the_plain_one(count, negatives):
    torch.manual_seed(count)
    size = count + negatives
    queries, candidates = (torch.randn(rows, 5, dtype=torch.float64, requires_grad=True) for rows in (count, size))
    items, weights = torch.randint(200, (size,)), torch.randint(3, (size,)).double()
    probabilities, times, scales = torch.rand(size).double(), 90 * torch.rand(count).double(), torch.rand(count)

    fused = sampled_softmax(
        queries, candidates, items=items, sampling_probabilities=probabilities, weights=weights, times=times
    )

    gaps = torch.nn.functional.pad((times[:, None] - times).abs(), (0, negatives))
    factors = torch.where(torch.eye(count, size) > 0, 1, weights * (-gaps).exp() * (items[:count, None] != items))
    odds = (queries @ candidates.T).exp() * factors / probabilities
    plain = -(odds.diagonal() / odds.sum(dim=1)).log()
    torch.testing.assert_close(fused, plain)
    gradients = [torch.autograd.grad((losses * scales).sum(), [queries, candidates]) for losses in (fused, plain)]
    torch.testing.assert_close(*gradients)


def test_short_lists_give_the_metrics_of_a_full_search(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    queries, items = (0.7 * torch.randn(rows, 4, generator=generator) for rows in (300, 3000))
    log_shares = -torch.arange(1, 3001).log()
    picks = torch.multinomial((queries @ items.T + log_shares).exp(), 6, generator=generator).numpy()
    wanted, excluded = (KeyLists(keys.ravel(), np.full(300, 3)) for keys in (picks[:, :3], picks[:, 3:]))

    def totals():
        metrics = TopKMetrics(TREND_WEIGHTS)
        validation, sums = TopKValidation(metrics), np.zeros(metrics.size)
        validation.add_candidates(items, log_shares, np.arange(3000))
        validation.add_queries(sums, queries, wanted=wanted, excluded=excluded, weights=np.ones(300))
        return sums

    short = totals()
    monkeypatch.setattr(top_k_validation, "_MOST_POPULAR", 3000)

    np.testing.assert_allclose(short, totals(), rtol=0.01)
