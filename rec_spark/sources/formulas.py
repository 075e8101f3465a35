"""Guard against CSV injection: escape text that a spreadsheet would run as a formula, and restore it on reading."""

import re

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.columns import column, is_internal

# A plain number with a sign is not a formula. Text that already looks escaped is escaped again, or else `-a` and `'-a`
# would be written alike.
_FORMULA = r"'*(?![-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$)[-+=@\t\r]"
_ESCAPE = rf"^'(?={_FORMULA})"


def escaped_name(name: str) -> str:
    return f"'{name}" if re.match(_FORMULA, name) else name


def escaped_text(text: Column) -> Column:
    return F.when(text.rlike(f"^{_FORMULA}"), F.concat(F.lit("'"), text)).otherwise(text)


def unescaped(frame: DataFrame) -> DataFrame:
    """Restore the column names and the values of a CSV file that rec_spark wrote."""
    return frame.select(
        *(
            name if is_internal(name) else F.regexp_replace(column(name), _ESCAPE, "").alias(re.sub(_ESCAPE, "", name))
            for name in frame.columns
        )
    )
