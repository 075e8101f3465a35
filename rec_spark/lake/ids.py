"""How a text column spells its ids. Whether "7.0" is the id 7 depends on the whole column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.features.keys import CAPITALIZED_BOOLEANS, WHOLE_WITH_POINT
from rec_spark.lake.columns import column, with_columns

IdForm = Literal["integer", "boolean", "decimal"]
"""An `integer` column has ids such as "7.0", and a `boolean` one such as "True", which are respelled as they are read.
A `decimal` column has ids such as "1.10", so that its "1.0" and "1" stay apart. Any other column has no form."""

_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
_COULD_BE_TYPED = re.compile(r"^(-?[\d.]+|true|false)$", re.IGNORECASE)
_FIRST_ROWS = 2000
# The kinds of value, as bits.
_WHOLE_WITH_POINT, _DECIMAL, _CAPITALIZED_BOOLEAN, _OTHER = 1, 2, 4, 8


@dataclass(frozen=True)
class IdSurvey:
    """What one column holds. Surveys of the same column in several sources add up."""

    kinds: int = 0
    missing: int = 0
    """The number of values such as `NA`."""
    rows: int = 0

    def __add__(self, other: "IdSurvey") -> "IdSurvey":
        return IdSurvey(self.kinds | other.kinds, self.missing + other.missing, self.rows + other.rows)

    @property
    def form(self) -> IdForm | None:
        if self.kinds & _DECIMAL:
            return "decimal"
        if self.kinds & _WHOLE_WITH_POINT:
            return "integer"
        return "boolean" if self.kinds == _CAPITALIZED_BOOLEAN else None


def survey_ids(frame: DataFrame, names: Sequence[str]) -> dict[str, IdSurvey]:
    """Survey those of the columns that are text, in one pass."""
    types = dict(frame.dtypes)
    names = [name for name in names if types.get(name) == "string"]
    if not names:
        return {}
    kinds = frame.select(*(_kind(column(name)).alias(f"c{index}") for index, name in enumerate(names)))
    aggregates = [F.struct(F.bit_or(name), F.count_if(F.col(name).isNull())) for name in kinds.columns]
    row_count, *surveys = kinds.agg(F.count("*"), *aggregates).collect()[0]
    return {name: IdSurvey(bits or 0, missing, row_count) for name, (bits, missing) in zip(names, surveys, strict=True)}


def could_have_form(frame: DataFrame, names: Sequence[str]) -> list[str]:
    """Return the text columns that are worth a survey: all but those whose first rows are mostly words or hashes."""
    names = [name for name in names if dict(frame.dtypes).get(name) == "string"]
    first_rows = frame.select(*map(column, names)).take(_FIRST_ROWS) if names else []
    worth_survey = []
    for index, name in enumerate(names):
        values = [row[index] for row in first_rows if row[index] is not None]
        plain_words = [text for text in values if not (text in _MISSING or _COULD_BE_TYPED.search(text))]
        if 2 * len(plain_words) <= len(values) or any("." in text for text in values):
            worth_survey.append(name)
    return worth_survey


def with_ids_respelled(frame: DataFrame, forms: Mapping[str, IdForm] | None) -> DataFrame:
    names = [name for name, type_name in frame.dtypes if type_name == "string" and name in (forms or {})]
    respelled = {name: canonical(column(name)) for name in names if forms and forms[name] != "decimal"}
    return with_columns(frame, respelled)


def verbatim_columns(forms: Mapping[str, IdForm] | None) -> list[str]:
    return [name for name, form in (forms or {}).items() if form == "decimal"]


def canonical(text: Column) -> Column:
    """Spell an id as a typed column would, which is what `features.keys.canonical` does in Arrow."""
    respelled = F.when(text.endswith(".0"), F.regexp_replace(text, WHOLE_WITH_POINT, "$1"))
    return respelled.when(text.isin(*CAPITALIZED_BOOLEANS), F.lower(text)).otherwise(text)


def _kind(text: Column) -> Column:
    """Return the bit of a value's kind: 0 for a value that says nothing of the form, and null for one such as `NA`."""
    with_point = F.when(text.rlike(WHOLE_WITH_POINT), _WHOLE_WITH_POINT)
    # In a list such as "7.0|8.0", each number counts.
    with_point = with_point.when(text.rlike(r"\d\.(?!0\b)\d|\d\.0\.\d"), _DECIMAL).otherwise(_OTHER)
    word = F.when(text.isin(*CAPITALIZED_BOOLEANS), _CAPITALIZED_BOOLEAN).when(text.isin("true", "false"), 0)
    word = word.when(~text.isin(*_MISSING), _OTHER)
    is_short = F.octet_length(text) <= len("false")
    return F.when(text.isNull(), 0).when(text.contains("."), with_point).when(is_short, word).otherwise(_OTHER)
