"""The retriever's weights and its validation, on one rank in this process."""

from itertools import accumulate

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rec_spark.bundle.tiles import whole_weights
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.plain import PlainModel
from rec_spark.readers.batches import Batch
from rec_spark.readers.parquet import row_groups
from rec_spark.readers.plan import RowGroup, assign_in_order, assign_whole_batches
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import WEIGHT
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import FEATURES, write_rows
from rec_spark.training.learner import Seed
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
