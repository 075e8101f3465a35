import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rec_spark.tasks import task_for
from rec_spark.tasks.losses import Lists
from rec_spark.tasks.task import LabelStatistics, Targets
from tests.plain import list_loss

ROWS = st.tuples(st.floats(-30, 30, width=32), st.integers(0, 3))

RANKING_LOSSES = ["listnet", "listmle", "pairwise"]


def summed_loss(name, scores, labels, *, weights, lists, top_label=1.0):
    task = task_for(name, has_lists=lists is not None)
    return task.summed_loss(scores, Targets(labels, weights, lists), LabelStatistics(top=top_label))


def lists_of(lengths, device="cpu"):
    return Lists.of(torch.tensor(lengths, device=device), rows=sum(lengths), pairs=sum(n * n for n in lengths))


@pytest.mark.parametrize("name", RANKING_LOSSES)
@given(st.lists(st.lists(ROWS, min_size=1, max_size=7), min_size=1, max_size=5))
def test_a_ranking_loss_and_its_gradient_equal_a_loop_over_the_lists(name, lists):
    lengths = [len(rows) for rows in lists]
    scores, labels = torch.tensor([row for rows in lists for row in rows]).T
    scores.requires_grad_()

    flat = summed_loss(name, scores, labels, weights=None, lists=lists_of(lengths))
    looped = sum(
        list_loss(name, *one_list) for one_list in zip(scores.split(lengths), labels.split(lengths), strict=True)
    )

    torch.testing.assert_close(flat, looped, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        torch.autograd.grad(flat, scores), torch.autograd.grad(looped, scores), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", RANKING_LOSSES)
def test_a_list_of_one_row_or_of_equal_labels_has_no_loss_and_no_gradient(name):
    scores = torch.tensor([2.0, -1, 0, 3], requires_grad=True)

    loss = summed_loss(name, scores, torch.tensor([4.0, 1, 1, 1]), weights=None, lists=lists_of([1, 3]))

    assert loss == 0
    assert torch.autograd.grad(loss, scores)[0].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("name", ["bce", *RANKING_LOSSES])
def test_no_loss_reads_a_value_back_from_the_device(name):
    # Tensors on the meta device have shapes and no values, so a read, or a shape that depends on one, would raise.
    scores = torch.empty(9, device="meta", requires_grad=True)
    labels = weights = torch.empty(9, device="meta")

    summed_loss(name, scores, labels, weights=weights, lists=lists_of([2, 7], "meta")).backward()

    assert scores.grad.shape == (9,)


def test_weights_multiply_a_rows_loss_and_their_mean_a_lists():
    scores, labels, weights = torch.zeros(2), torch.tensor([1.0, 0]), torch.tensor([1.0, 5])

    assert summed_loss("bce", scores, labels, weights=weights, lists=None) == pytest.approx(6 * math.log(2))
    assert summed_loss("pairwise", scores, labels, weights=weights, lists=lists_of([2])) == pytest.approx(
        3 * math.log(2)
    )


def test_cross_entropy_takes_a_grade_as_its_share_of_the_top_grade():
    loss = summed_loss(
        "bce", torch.tensor([math.log(3)]), torch.tensor([2.0]), weights=None, lists=lists_of([1]), top_label=4
    )

    assert loss == pytest.approx(-0.5 * math.log(0.75) - 0.5 * math.log(0.25))
