"""A business rule's condition: SQL that is parsed as data, and evaluated with Arrow and NumPy.

Only the operators named here are evaluated, so a condition can read nothing but the columns that it is given.
A truth value is 0, 1, or one half for SQL's unknown, so that AND is a minimum and OR is a maximum.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from rec_spark.features.lists import is_list
from rec_spark.serving.condition_parser import SIDES, parse
from rec_spark.serving.rule_values import Values

_UNKNOWN = np.float32(0.5)
_LARGEST_EXACT = 2.0**53
_LARGEST_EXACT_SCALE = 12

_ORDERINGS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    exp.LT: (operator.lt, pc.less),
    exp.LTE: (operator.le, pc.less_equal),
    exp.GT: (operator.gt, pc.greater),
    exp.GTE: (operator.ge, pc.greater_equal),
}
# Each operation, with the decimal places of its result from those of its operands.
_ARITHMETIC: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    exp.Add: (np.add, max),
    exp.Sub: (np.subtract, max),
    exp.Mul: (np.multiply, operator.add),
    exp.Div: (lambda left, right: left / np.where(right == 0, np.nan, right), lambda *_: None),
}
_CASE_CHANGES: dict[type, Callable[..., Any]] = {exp.Lower: pc.utf8_lower, exp.Upper: pc.utf8_upper}

Row = Mapping[tuple[str, str], Values]
"""The values by side and column."""


class Condition:
    def __init__(self, text: str) -> None:
        self._tree = parse(text)
        names = [(node.table.lower(), node.name) for node in self._tree.find_all(exp.Column)]
        self.columns = {side: list(dict.fromkeys(name for each, name in names if each == side)) for side in SIDES}

    def holds(self, values: Row, time_zone: str = "UTC") -> np.ndarray:
        """Return whether the condition is true, which has one element if no value has more."""
        with np.errstate(all="ignore"):
            return _Evaluation(values, time_zone).truth(self._tree) == 1


@lru_cache(maxsize=64)
def parse_condition(text: str) -> Condition:
    return Condition(text)


@dataclass(frozen=True)
class _Evaluation:
    row: Row
    time_zone: str

    def truth(self, node: Any) -> np.ndarray:
        match node:
            case exp.Paren():
                return self.truth(node.this)
            case exp.And() | exp.Or():
                combine = np.minimum if isinstance(node, exp.And) else np.maximum
                return combine(self.truth(node.this), self.truth(node.expression))
            case exp.Not():
                return 1 - self.truth(node.this)
            case exp.In():
                value = self.value(node.this)
                truth = reduce(np.maximum, (self._equal(value, self.value(option)) for option in node.expressions))
            case exp.Between():
                value, low, high = (self.value(node.args[name]) for name in ("this", "low", "high"))
                truth = np.minimum(self._ordered(exp.GTE, value, low), self._ordered(exp.LTE, value, high))
            case exp.Is() if isinstance(node.expression, exp.Null):
                truth = self.value(node.this).is_null.astype(np.float32)
            case exp.Is():
                truth = (self.truth(node.this) == self.truth(node.expression)).astype(np.float32)
            case exp.Like():
                truth = _from_arrow(pc.match_like(self.value(node.this).text, node.expression.name))
            case exp.EQ() | exp.NEQ():
                truth = self._equal(self.value(node.this), self.value(node.expression))
                return truth if isinstance(node, exp.EQ) else 1 - truth
            case exp.ArrayContains():
                return self._contains(self.value(node.this), self.value(node.expression))
            case _ if type(node) in _ORDERINGS:
                return self._ordered(type(node), self.value(node.this), self.value(node.expression))
            case _:
                numbers = self.value(node).required_numbers
                return np.where(np.isnan(numbers), _UNKNOWN, numbers != 0)
        return 1 - truth if node.args.get("negate") else truth

    def value(self, node: Any) -> Values:
        match node:
            case exp.Paren():
                return self.value(node.this)
            case exp.Column():
                return self.row[node.table.lower(), node.name]
            case exp.Literal() if node.is_string:
                return Values(pa.array([node.name]))
            case exp.Literal() if node.name.isdigit() and int(node.name) < 2**63:
                return Values(pa.array([int(node.name)]))
            case exp.Literal():
                scale = None if "e" in node.name.lower() else len(node.name.partition(".")[2])
                return Values(pa.array([float(node.name)]), scale=scale)
            case exp.Boolean():
                return Values(pa.array([node.this]))
            case exp.Null():
                return Values(pa.nulls(1, pa.float64()))
            case exp.Neg():
                value = self.value(node.this)
                return Values(pa.array(-value.required_numbers), scale=value.scale)
            case _ if type(node) in _ARITHMETIC:
                return _calculate(type(node), self.value(node.this), self.value(node.expression))
            case _ if type(node) in _CASE_CHANGES:
                return Values(_CASE_CHANGES[type(node)](self.value(node.this).text))
            case _:
                truth = self.truth(node)
                return Values(pa.array(truth == 1, mask=truth == _UNKNOWN))

    def _equal(self, left: Values, right: Values) -> np.ndarray:
        """Two texts are equal as ids are, so "007" is not "7". Against a number, text is read as a number."""
        truth = _compare(pc.equal, left.ids, right.ids)
        if left.is_number or right.is_number:
            is_same = (left.numbers == right.numbers) & (np.abs(left.numbers) < _LARGEST_EXACT)
            return np.where(left.is_missing | right.is_missing, _UNKNOWN, np.where(is_same, np.float32(1), truth))
        if left.has_dates or right.has_dates:
            as_times = self._compare_times(pc.equal, left, right)
            return np.where(as_times == _UNKNOWN, truth, as_times)
        return truth

    def _ordered(self, kind: type, left: Values, right: Values) -> np.ndarray:
        """Compare as times where either side has dates, as numbers where both are, and otherwise as text."""
        compare_numbers, compare_arrays = _ORDERINGS[kind]
        if all(pa.types.is_signed_integer(side.array.type) for side in (left, right)):
            return _compare(compare_arrays, left.array, right.array)
        if left.is_number or right.is_number:
            first, second, otherwise = left.required_numbers, right.required_numbers, np.array([_UNKNOWN])
        elif left.has_dates or right.has_dates:
            for side in (left, right):
                is_time = side.times(self.time_zone).instants.is_valid().to_numpy(zero_copy_only=False)
                side.refuse_unless(is_time, "a time, such as 2024-01-15 or 2024-01-15T06:00:00Z")
            return self._compare_times(compare_arrays, left, right)
        else:
            first, second, otherwise = left.numbers, right.numbers, _compare(compare_arrays, left.text, right.text)
        return np.where(np.isnan(first) | np.isnan(second), otherwise, compare_numbers(first, second))

    def _compare_times(self, compare: Callable[..., Any], left: Values, right: Values) -> np.ndarray:
        first, second = left.times(self.time_zone), right.times(self.time_zone)
        truth = _compare(compare, first.instants, second.instants)
        if left.is_column == right.is_column:
            return truth
        # As in Spark SQL, a literal that is compared with a date loses its time of day.
        is_date = (first if left.is_column else second).is_date
        return np.where(is_date, _compare(compare, first.days, second.days), truth)

    def _contains(self, lists: Values, value: Values) -> np.ndarray:
        array = lists.array if is_list(lists.array.type) else pc.split_pattern(lists.text, "|")
        elements = Values(array.flatten(), lists.name)
        if len(array) == 1:
            found = pc.is_in(value.ids, elements.ids.drop_null()).to_numpy(zero_copy_only=False)
        else:
            parents = np.repeat(np.arange(len(array)), pc.list_value_length(array).fill_null(0))
            wanted = value if len(value.array) == 1 else Values(value.array.take(parents), value.name)
            found = np.bincount(parents, self._equal(elements, wanted) == 1, len(array)) > 0
        return np.where(lists.is_null | value.is_null, _UNKNOWN, found)


def _calculate(kind: type, left: Values, right: Values) -> Values:
    """Decimals stay exact, so that three times a price of 0.10 is 0.3."""
    operation, scale_of = _ARITHMETIC[kind]
    result = operation(left.required_numbers, right.required_numbers)
    scale = None if left.scale is None or right.scale is None else scale_of(left.scale, right.scale)
    if scale is None or scale > _LARGEST_EXACT_SCALE:
        return Values(pa.array(result))
    return Values(pa.array(result.round(scale)), scale=scale)


def _from_arrow(truth: pa.Array) -> np.ndarray:
    return truth.cast(pa.float32()).fill_null(0.5).to_numpy()


def _compare(compare: Callable[..., Any], left: pa.Array, right: pa.Array) -> np.ndarray:
    return _from_arrow(
        compare(left[0], right) if len(left) == 1 else compare(left, right[0] if len(right) == 1 else right)
    )
