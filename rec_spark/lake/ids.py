"""How a text column spells its ids. Whether "7.0" is the id 7 depends on the whole column."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.features.keys import CAPITALIZED_BOOLEANS, WHOLE_WITH_POINT
from rec_spark.lake.columns import column, with_columns
from rec_spark.lake.tasks import ArrowRows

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


def text_columns(frame: DataFrame, names: Sequence[str]) -> list[str]:
    types = dict(frame.dtypes)
    return [name for name in names if types.get(name) == "string"]


def survey_ids(rows: ArrowRows, names: Sequence[str]) -> dict[str, IdSurvey]:
    """Survey text columns, in one pass."""

    def survey(batches: Iterable[pa.RecordBatch]) -> list[tuple[int, ...]]:
        surveys = [IdSurvey()] * len(names)
        for batch in batches:
            surveys = [total + _survey(batch[name]) for name, total in zip(names, surveys, strict=True)]
        return list(map(astuple, surveys))

    by_task = rows.results(survey) if names else []
    return {name: sum((IdSurvey(*each[index]) for each in by_task), IdSurvey()) for index, name in enumerate(names)}


def could_have_form(rows: ArrowRows, names: Sequence[str]) -> list[str]:
    """Return the text columns that are worth a survey: all but those whose first rows are mostly words or hashes."""
    first_rows = rows.head(_FIRST_ROWS) if names else []
    worth_survey = []
    for name in names:
        values = [text for batch in first_rows for text in batch[name].drop_null().to_pylist()]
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


def _survey(ids: pa.Array) -> IdSurvey:
    counted = ids.drop_null().value_counts()
    texts, counts = counted.field("values"), counted.field("counts")
    is_missing = pc.is_in(texts, pa.array(_MISSING))
    texts = texts.filter(pc.invert(pc.or_(is_missing, pc.is_in(texts, pa.array(["true", "false"])))))
    with_point = texts.filter(pc.match_substring(texts, "."))
    kinds = {
        _WHOLE_WITH_POINT: pc.match_substring_regex(with_point, WHOLE_WITH_POINT),
        # In a list such as "7.0|8.0", each number counts.
        _DECIMAL: pc.match_substring_regex(with_point, r"\d\.([1-9]|0\w)|\d\.0\.\d"),
        _CAPITALIZED_BOOLEAN: (is_boolean := pc.is_in(texts, pa.array(CAPITALIZED_BOOLEANS))),
        _OTHER: pc.invert(is_boolean),
    }
    bits = sum(bit for bit, flags in kinds.items() if pc.any(flags).as_py())
    return IdSurvey(bits, pc.sum(counts.filter(is_missing)).as_py() or 0, len(ids))
