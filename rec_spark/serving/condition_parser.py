"""Parse a business rule's condition, and refuse all but the SQL that `conditions` evaluates."""

import re
from collections.abc import Sequence
from itertools import accumulate

import sqlglot
from sqlglot import Token, TokenType, exp

from rec_spark.errors import RecSparkError

SIDES = ("item", "query")
MAX_LENGTH = 4000
MAX_NESTING = 16
_MAX_DEPTH = 200

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FUNCTIONS = {"LOWER", "UPPER", "LCASE", "UCASE", "ARRAY_CONTAINS"}
_OPERATORS = {
    "AND", "OR", "NOT", "IN", "BETWEEN", "IS", "LIKE",
    "(", ")", ",", ";", "=", "==", "!=", "<>", "<", "<=", ">", ">=", "+", "-", "*", "/", "!",
}  # fmt: skip
_OTHER_WORDS = {"NULL", "UNKNOWN", "TRUE", "FALSE", "."}
_NODES = {
    exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Lower, exp.Upper,
    exp.And, exp.Or, exp.Not, exp.Paren, exp.EQ, exp.NEQ, exp.In, exp.Between, exp.Is, exp.Like, exp.Neg,
    exp.ArrayContains, exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null,
}  # fmt: skip


def parse(text: str) -> exp.Expression:
    if len(text) > MAX_LENGTH:
        raise RecSparkError(f"The condition has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    try:
        _check_tokens(sqlglot.tokenize(text, "spark"))
        trees = sqlglot.Dialect.get_or_raise("spark").parse_into(exp.Condition, text)
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        if isinstance(error.__cause__ or error, RecursionError):
            raise _too_deep() from None
        raise RecSparkError(
            f"{text[:200]!r} is not an SQL condition, such as item.price < 10 AND item.in_stock."
        ) from None
    if len(trees) != 1 or not isinstance(tree := trees[0], exp.Expression):
        raise RecSparkError("Give one condition, with no semicolon.")
    # The walk is breadth first, so a node's ancestors have passed the check of depth.
    for node in tree.walk():
        if node.depth > _MAX_DEPTH:
            raise _too_deep()
        is_pattern_fixed = not isinstance(node, exp.Like) or node.expression.is_string
        is_list_given = not isinstance(node, exp.In) or bool(node.expressions)
        if type(node) not in _NODES or not is_pattern_fixed or not is_list_given:
            raise _unsupported(node.key.upper())
        if isinstance(node, exp.Column) and (node.table.lower() not in SIDES or node.db):
            raise _not_a_column(node.sql("spark"))
    # Links to parents are cycles, which only a full garbage collection frees. A server may go days without one.
    for node in list(tree.walk()):
        node.parent = None
    return tree


def _check_tokens(tokens: Sequence[Token]) -> None:
    """Refuse other SQL before it is parsed. The parser backtracks, in exponential time, on joins, types and arrays."""
    literals = (TokenType.STRING, TokenType.NUMBER)
    words = ["" if token.token_type in literals else token.text.upper() for token in tokens]
    if max(accumulate({"(": 1, ")": -1}.get(word, 0) for word in words), default=0) > MAX_NESTING:
        raise _too_deep()
    for token, before, word, after in zip(tokens, ["", *words], words, [*words[1:], ""], strict=False):
        is_name = token.token_type in (TokenType.VAR, TokenType.IDENTIFIER)
        if token.token_type in literals:
            is_allowed = token.token_type == TokenType.STRING or bool(_NUMBER.fullmatch(token.text))
        elif before == ".":
            # A column may be named as a keyword is.
            is_allowed = after != "("
        elif after == "(":
            is_allowed = word in (_FUNCTIONS if is_name else _OPERATORS)
        elif is_name and not (after == "." and word.lower() in SIDES):
            raise _not_a_column(token.text)
        else:
            is_allowed = word in _OPERATORS | _OTHER_WORDS or (after == "." and word.lower() in SIDES)
        if not is_allowed:
            raise _unsupported(token.text.upper())


def _too_deep() -> RecSparkError:
    return RecSparkError(
        f"The condition is too deep. The limit is {MAX_NESTING} levels of brackets, and {_MAX_DEPTH} of operators."
    )


def _unsupported(word: str) -> RecSparkError:
    return RecSparkError(
        f"The condition cannot use {word[:100]} in this way. It may have item.COLUMN, query.COLUMN, text in single "
        "quotes, comparisons, AND, OR, NOT, IN with a list, BETWEEN, IS NULL, LIKE with a fixed pattern, arithmetic, "
        "lower, upper and array_contains."
    )


def _not_a_column(name: str) -> RecSparkError:
    return RecSparkError(
        f"The condition names {name[:100]}. Write item.COLUMN or query.COLUMN, and put text in single quotes."
    )
