"""A business rule's condition: SQL that is parsed as data, and evaluated with Arrow and NumPy.

Only the operators named here are evaluated, so a condition can read nothing but the columns that it is given.
A truth value is 0, 1, or one half for SQL's unknown, so that AND is a minimum and OR is a maximum.
"""

import operator
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlglot
from sqlglot import exp

from rec_spark.errors import RecSparkError
from rec_spark.features.keys import canonical, id_text
from rec_spark.features.lists import is_list

SIDES = ("item", "query")
MAX_LENGTH = 4000
MAX_NESTING = 16
_MAX_DEPTH = 200
_UNKNOWN = np.float32(0.5)
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_WORDS = pa.array(["false", "true", "no", "yes", "f", "t", "n", "y"])
_LARGEST_EXACT = 2.0**53

_ORDERINGS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    exp.LT: (operator.lt, pc.less),
    exp.LTE: (operator.le, pc.less_equal),
    exp.GT: (operator.gt, pc.greater),
    exp.GTE: (operator.ge, pc.greater_equal),
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    exp.Add: np.add,
    exp.Sub: np.subtract,
    exp.Mul: np.multiply,
    exp.Div: np.divide,
}
_CASE_CHANGES: dict[type, Callable[..., Any]] = {exp.Lower: pc.utf8_lower, exp.Upper: pc.utf8_upper}
_ALLOWED = {
    *_ORDERINGS, *_ARITHMETIC, *_CASE_CHANGES,
    exp.And, exp.Or, exp.Not, exp.Paren, exp.EQ, exp.NEQ, exp.In, exp.Between, exp.Is, exp.Like, exp.Neg,
    exp.ArrayContains, exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null,
}  # fmt: skip


class Values:
    """A column, or a single value that stands for a column of it. It can be read as text or as numbers."""

    def __init__(self, array: pa.Array, name: str = "A value") -> None:
        self.array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        self.name = name

    @property
    def is_number(self) -> bool:
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
        return any(is_kind(self.array.type) for is_kind in kinds)

    @cached_property
    def text(self) -> pa.Array:
        if is_list(self.array.type):
            raise RecSparkError(f"{self.name} holds lists. Ask about them with array_contains({self.name}, VALUE).")
        if pa.types.is_floating(self.array.type):
            return pc.if_else(pc.is_nan(self.array), None, self.array).cast(pa.string())
        return canonical(id_text(self.array, self.name))

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN stands for null, and for text that is neither a number nor a word such as true."""
        if self.is_number:
            return self.array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        text = pc.utf8_lower(pc.utf8_trim_whitespace(self.text))
        parsed = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
        words = pc.bit_wise_and(pc.index_in(text, _WORDS), 1).cast(pa.float64())
        return pc.coalesce(parsed, words).to_numpy(zero_copy_only=False)

    @cached_property
    def is_null(self) -> np.ndarray:
        values = self.array if self.is_number or is_list(self.array.type) else self.text
        return values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)

    @cached_property
    def required_numbers(self) -> np.ndarray:
        if np.isnan(self.numbers).all() and not self.is_null.all():
            example = self.text.drop_null()[0].as_py()[:40]
            raise RecSparkError(
                f"The condition takes {self.name} for a number or a truth value, but it is {example!r}."
            )
        return self.numbers


Row = Mapping[tuple[str, str], Values]
"""The values by side and column."""


class Condition:
    def __init__(self, text: str) -> None:
        self._tree = _parse(text)
        names = [(node.table.lower(), node.name) for node in self._tree.find_all(exp.Column)]
        self.columns = {side: list(dict.fromkeys(name for each, name in names if each == side)) for side in SIDES}

    def holds(self, values: Row) -> np.ndarray:
        """Return whether the condition is true, which has one element if no value has more."""
        with np.errstate(all="ignore"):
            return _truth(self._tree, values) == 1


@lru_cache(maxsize=64)
def parse_condition(text: str) -> Condition:
    return Condition(text)


def _parse(text: str) -> exp.Expression:
    if len(text) > MAX_LENGTH:
        raise RecSparkError(f"The condition has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    too_deep = RecSparkError(
        f"The condition is too deep. The limit is {MAX_NESTING} levels of brackets, and {_MAX_DEPTH} of operators."
    )
    try:
        steps = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
        symbols = [token for token in sqlglot.tokenize(text, "spark") if token.token_type != sqlglot.TokenType.STRING]
        if max(accumulate(steps.get(token.text, 0) for token in symbols), default=0) > MAX_NESTING:
            raise too_deep
        trees = sqlglot.Dialect.get_or_raise("spark").parse_into(exp.Condition, text)
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        if isinstance(error.__cause__ or error, RecursionError):
            raise too_deep from None
        raise RecSparkError(
            f"{text[:200]!r} is not an SQL condition, such as item.price < 10 AND item.in_stock."
        ) from None
    if len(trees) != 1 or not isinstance(tree := trees[0], exp.Expression):
        raise RecSparkError("Give one condition, with no semicolon.")
    # The walk is breadth first, so a node's ancestors have passed the check of depth.
    for node in tree.walk():
        if node.depth > _MAX_DEPTH:
            raise too_deep
        is_pattern_fixed = not isinstance(node, exp.Like) or node.expression.is_string
        is_list_given = not isinstance(node, exp.In) or bool(node.expressions)
        if type(node) not in _ALLOWED or not is_pattern_fixed or not is_list_given or node.args.get("symmetric"):
            raise RecSparkError(
                f"The condition cannot use {node.key.upper()} in this way. It may have comparisons, AND, OR, NOT, "
                "IN with a list, "
                "BETWEEN, IS NULL, LIKE with a fixed pattern, arithmetic, lower, upper and array_contains."
            )
        if isinstance(node, exp.Column) and (node.table.lower() not in SIDES or node.db):
            raise RecSparkError(
                f"The condition names {node.sql('spark')[:100]}. Write item.COLUMN or query.COLUMN, "
                "and put text in single quotes."
            )
    return tree


def _truth(node: Any, row: Row) -> np.ndarray:
    match node:
        case exp.Paren():
            return _truth(node.this, row)
        case exp.And() | exp.Or():
            combine = np.minimum if isinstance(node, exp.And) else np.maximum
            return combine(_truth(node.this, row), _truth(node.expression, row))
        case exp.Not():
            return 1 - _truth(node.this, row)
        case exp.In():
            value = _value(node.this, row)
            truth = reduce(np.maximum, (_equal(value, _value(option, row)) for option in node.expressions))
        case exp.Between():
            value, low, high = (_value(node.args[name], row) for name in ("this", "low", "high"))
            truth = np.minimum(_ordered(exp.GTE, value, low), _ordered(exp.LTE, value, high))
        case exp.Is() if isinstance(node.expression, exp.Null):
            truth = _value(node.this, row).is_null.astype(np.float32)
        case exp.Is():
            truth = (_truth(node.this, row) == _truth(node.expression, row)).astype(np.float32)
        case exp.Like():
            truth = _from_arrow(pc.match_like(_value(node.this, row).text, node.expression.name))
        case exp.EQ() | exp.NEQ():
            truth = _equal(_value(node.this, row), _value(node.expression, row))
            return truth if isinstance(node, exp.EQ) else 1 - truth
        case exp.ArrayContains():
            return _contains(_value(node.this, row), _value(node.expression, row))
        case _ if type(node) in _ORDERINGS:
            return _ordered(type(node), _value(node.this, row), _value(node.expression, row))
        case _:
            numbers = _value(node, row).required_numbers
            return np.where(np.isnan(numbers), _UNKNOWN, numbers != 0)
    return 1 - truth if node.args.get("negate") else truth


def _value(node: Any, row: Row) -> Values:
    match node:
        case exp.Paren():
            return _value(node.this, row)
        case exp.Column():
            return row[node.table.lower(), node.name]
        case exp.Literal() if node.is_string:
            return Values(pa.array([node.name]))
        case exp.Literal():
            is_whole = node.name.isdigit() and int(node.name) < 2**63
            return Values(pa.array([int(node.name) if is_whole else float(node.name)]))
        case exp.Boolean():
            return Values(pa.array([node.this]))
        case exp.Null():
            return Values(pa.nulls(1, pa.float64()))
        case exp.Neg():
            return Values(pa.array(-_value(node.this, row).required_numbers))
        case _ if type(node) in _ARITHMETIC:
            result = _ARITHMETIC[type(node)](
                *(_value(each, row).required_numbers for each in (node.this, node.expression))
            )
            return Values(pa.array(np.where(np.isfinite(result), result, np.nan)))
        case _ if type(node) in _CASE_CHANGES:
            return Values(_CASE_CHANGES[type(node)](_value(node.this, row).text))
        case _:
            truth = _truth(node, row)
            return Values(pa.array(truth == 1, mask=truth == _UNKNOWN))


def _from_arrow(truth: pa.Array) -> np.ndarray:
    return truth.cast(pa.float32()).fill_null(0.5).to_numpy()


def _compare_text(compare: Callable[..., Any], left: Values, right: Values) -> np.ndarray:
    return _from_arrow(
        compare(left.text[0], right.text)
        if len(left.text) == 1
        else compare(left.text, right.text[0] if len(right.text) == 1 else right.text)
    )


def _equal(left: Values, right: Values) -> np.ndarray:
    """Two texts are equal as ids are, so "007" is not "7". Against a number, text is read as a number."""
    truth = _compare_text(pc.equal, left, right)
    if left.is_number or right.is_number:
        return np.where((left.numbers == right.numbers) & (np.abs(left.numbers) < _LARGEST_EXACT), np.float32(1), truth)
    return truth


def _ordered(kind: type, left: Values, right: Values) -> np.ndarray:
    """Compare as numbers where both are, and otherwise as text, which suits ISO dates."""
    compare_numbers, compare_text = _ORDERINGS[kind]
    if left.is_number or right.is_number:
        first, second, otherwise = left.required_numbers, right.required_numbers, np.array([_UNKNOWN])
    else:
        first, second, otherwise = left.numbers, right.numbers, _compare_text(compare_text, left, right)
    return np.where(np.isnan(first) | np.isnan(second), otherwise, compare_numbers(first, second))


def _contains(lists: Values, value: Values) -> np.ndarray:
    array = lists.array if is_list(lists.array.type) else pc.split_pattern(lists.text, "|")
    elements, parents = (
        Values(array.flatten()),
        np.repeat(np.arange(len(array)), pc.list_value_length(array).fill_null(0)),
    )
    if len(array) == 1:
        found = pc.is_in(value.text, elements.text.drop_null()).to_numpy(zero_copy_only=False)
    else:
        wanted = value if len(value.array) == 1 else Values(value.array.take(parents))
        found = np.bincount(parents, _equal(elements, wanted) == 1, len(array)) > 0
    return np.where(lists.is_null | value.is_null, _UNKNOWN, found)
