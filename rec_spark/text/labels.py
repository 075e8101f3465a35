"""Tell from a label's cells whether each holds a class, several classes or a score, and read them so."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.text import TextTaskName
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import MISSING_NUMBERS
from rec_spark.features.keys import canonical
from rec_spark.features.lists import parsed_lists
from rec_spark.lake.columns import as_text, column
from rec_spark.sources.decimal_marks import evidence_in
from rec_spark.sources.numbers import parse_numbers
from rec_spark.sources.spark_values import parse_expression
from rec_spark.sources.values import ValueFormat
from rec_spark.text.tasks import LabelSpec

MEANINGS: dict[TextTaskName, str] = {
    "multiclass": "one class for each row",
    "multilabel": "a list of classes for each row",
    "regression": "a number for each row",
}
_LIST = re.compile(r"(?s)\[.*\]|\(.*\)|\{.*\}")


def cell_text(frame: DataFrame, name: str) -> Column:
    """Return the label as text, which is how classes are compared. An array is JSON, and an empty cell is null."""
    is_array = isinstance(frame.schema[name].dataType, ArrayType)
    return F.to_json(column(name)) if is_array else F.nullif(as_text(frame, name), F.lit(""))


def label_values(frame: DataFrame, name: str, label: LabelSpec) -> Column:
    """Return each row's class, its array of classes, or its number. It is null where a cell cannot be read."""
    if label.task == "regression":
        number, fault = parse_expression(frame, RequiredColumn(name, "label", ""), ValueFormat(label.decimal))
        return F.when(fault.isNull(), number)
    if label.task == "multiclass":
        return cell_text(frame, name)

    def classes(cells: pd.Series) -> pd.Series:
        lists = _split(cells.fillna("").tolist(), name, label.separator)
        if label.has_indicators:
            lists = [[str(position) for position, flag in enumerate(flags) if flag == "1"] for flags in lists]
        return pd.Series([sorted(set(names)) for names in lists], dtype=object)

    return F.pandas_udf(classes, "array<string>")(cell_text(frame, name))  # type: ignore[call-overload]


def detect_label(cells: Sequence[str], name: str, *, task: TextTaskName | None, decimal: str | None) -> LabelSpec:
    """Settle how to read a column from its distinct cells, or refuse two readings. `task` is the config's."""
    cells = [cell.strip() for cell in cells if cell.strip().lower() not in MISSING_NUMBERS]
    if task in ("multiclass", "regression") or not cells:
        return LabelSpec(task=task or "multiclass")
    regression = None if task else _as_decimals(cells, name, decimal)
    return regression or _as_lists(cells, name, is_declared=bool(task)) or LabelSpec()


def _as_lists(cells: list[str], name: str, *, is_declared: bool) -> LabelSpec | None:
    """Return a multilabel task if the cells are in brackets, or if their pieces recur in other combinations."""
    are_lists = 2 * sum(bool(_LIST.fullmatch(cell)) for cell in cells) > len(cells)
    joined = "\n".join(cell for cell in cells if not _LIST.fullmatch(cell))
    separator = next((mark for mark in "|;, " if mark in joined), "|")
    lists = _split(cells, name, separator)
    cells_of_class = defaultdict(list)
    for cell, names in zip(cells, lists, strict=True):
        for class_name in set(names):
            cells_of_class[class_name].append(cell)
    alone = {names[0] for names in lists if len(names) == 1}
    are_combined = max(map(len, lists)) > 1 and any(len(each) > 1 for each in cells_of_class.values())
    is_grouped = re.search(r"\d[, ]\d{3}", joined)
    are_ids = are_combined and "".join(cells_of_class).isdigit() and not is_grouped
    # Pieces that are never apart, as in "Arts, Crafts", may be one name. Two rare classes may also meet just once.
    shared_cells = [each for each, count in Counter(map(tuple, cells_of_class.values())).items() if count > 1]
    are_tied = any(len(each) > 1 or is_grouped or f"{separator} " in each[0] for each in shared_cells)
    are_free = are_combined and not are_tied and (alone >= set(cells_of_class) or len(cells) > len(cells_of_class))

    if separator == " " and not (are_ids or (is_declared and are_free)):
        # These spaces are those within names, as in "very good".
        separator, are_combined = "|", False
    if not (is_declared or are_lists or are_combined):
        return None
    if not (is_declared or are_lists or are_ids or are_free or separator == "|"):
        raise _two_readings(name, next(cell for cell in cells if separator in cell), "multilabel", "multiclass")
    has_indicators = set(cells_of_class) == {"0", "1"} and len(set(map(len, lists))) == 1 and not alone
    return LabelSpec(task="multilabel", separator=separator, has_indicators=has_indicators)


def _as_decimals(cells: list[str], name: str, decimal: str | None) -> LabelSpec | None:
    """Return a regression if most of the cells are numbers, and not all of those are whole."""
    evidence = evidence_in([cells], ",")
    mark = decimal or evidence.mark or "."
    numbers = parse_numbers(pa.array(cells), decimal=mark).values.drop_null().to_numpy()
    if 2 * len(numbers) <= len(cells) or any(re.search(r"\d,\d+,\d", cell) for cell in cells):
        return None
    if evidence.doubtful and not decimal:
        raise _two_readings(name, evidence.doubtful, *MEANINGS)
    if (numbers == numbers.round()).all():
        return None
    pairs = [cell.split(",") for cell in cells if re.fullmatch(r"\d+,\d+", cell)]
    # No list of classes has one of them twice, or pads only its second with a zero.
    if decimal or not pairs or any(left == right or re.match(r"0\d", right) for left, right in pairs):
        return LabelSpec(task="regression", decimal=mark)
    # Decimals would not all rise, as 0,3 and 1,2 do, unless they were only halves and quarters.
    are_rising = all(int(left) < int(right) and right in cells for left, right in pairs)
    if are_rising and len({right for _, right in pairs}) > 2:
        return None
    raise _two_readings(name, ",".join(pairs[0]), *MEANINGS)


def _split(cells: list[str], name: str, separator: str) -> list[list[str]]:
    """Return the names in each cell. Besides JSON, a list may be in the brackets of a tuple or of a set."""
    texts = [f"[{cell[1:-1]}]" if _LIST.fullmatch(cell) else cell for cell in map(str.strip, cells)]
    try:
        lists = parsed_lists(pa.array(texts, pa.string()), name, separator)
    except RecSparkError:
        advice = f"If it holds {MEANINGS['multiclass']}, set `label.task: multiclass`."
        raise RecSparkError(f"{name} holds lists of decimals, which are no lists of classes. {advice}") from None
    names = iter(canonical(pc.utf8_trim_whitespace(lists.flatten())).to_pylist())
    return [list(filter(None, [next(names) for _ in range(len(each))])) for each in lists]


def _two_readings(name: str, example: str, *tasks: TextTaskName) -> RecSparkError:
    choices = ", or ".join(f"`label.task: {task}` for {MEANINGS[task]}" for task in tasks)
    return RecSparkError(f"{name} has cells such as {example!r}, which can be read in several ways. Set {choices}.")
