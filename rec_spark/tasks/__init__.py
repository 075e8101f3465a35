"""What a recommender learns: each task's encoded columns, loss, link, metrics and baseline.

This is the only place that reads the name of a loss. Everything else asks the task.
"""

from collections.abc import Sequence
from typing import Literal

from rec_spark.tasks.binary import Binary
from rec_spark.tasks.graded_list import LISTMLE, LISTNET, PAIRWISE, POINTWISE, GradedList
from rec_spark.tasks.next_item import NextItem, NextItemInSequence
from rec_spark.tasks.several_labels import FittedLabel, SeveralLabels
from rec_spark.tasks.task import Task

LossName = Literal["bce", "listnet", "listmle", "pairwise", "softmax"]
IMPLICIT_FEEDBACK_LOSS: LossName = "softmax"
CANDIDATES_LOSS: LossName = "listnet"

_TASKS: dict[LossName, Task] = {
    "bce": Binary(),
    "listnet": GradedList(LISTNET),
    "listmle": GradedList(LISTMLE),
    "pairwise": GradedList(PAIRWISE),
    IMPLICIT_FEEDBACK_LOSS: NextItem(),
}
_TASKS_OVER_LISTS: dict[LossName, Task] = _TASKS | {"bce": GradedList(POINTWISE)}


def task_for(
    loss: LossName, *, has_lists: bool = False, is_sequential: bool = False, labels: Sequence[FittedLabel] = ()
) -> Task:
    """Return the task that `model.loss` stands for, or that of `labels`. `has_lists` says whether rows form lists."""
    if labels:
        return SeveralLabels(labels)
    if is_sequential:
        return NextItemInSequence()
    return _TASKS_OVER_LISTS[loss] if has_lists else _TASKS[loss]
