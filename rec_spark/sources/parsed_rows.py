"""A source's rows, parsed. Ingest, the later stages and inference all type and reject rows through this class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, rows_where
from rec_spark.lake.faults import root_cause
from rec_spark.sources.origins import Origins
from rec_spark.sources.parsing import FAULT, ValueFormat, parse_columns
from rec_spark.sources.rejects import RejectCounts, audit

_RAW_ROW = "_rec_spark_raw"
_REASON = "_rec_spark_why"
_IS_MALFORMED = "_rec_spark_unparsed"


@dataclass(frozen=True)
class ParsedRows:
    frame: DataFrame
    """The rows as they were read, including the unreadable ones."""
    required_columns: Sequence[RequiredColumn]
    value_format: ValueFormat

    @property
    def values(self) -> dict[str, Column]:
        """The typed value of each required column that needs typing. Ids and text need none."""
        values, _ = self._parsed
        return values

    @property
    def fault(self) -> Column:
        """The first reason to reject a row. It is null for a readable row."""
        _, fault = self._parsed
        return fault

    @property
    def can_have_faults(self) -> bool:
        """False if no row could be rejected, since the frame was not parsed and has only ids and typed features."""
        types = dict(self.frame.dtypes)
        return FAULT in types or not all(
            each.kind in ("id", "ids", "text") or (each.kind == "number" and types[each.name] != "string")
            for each in self.required_columns
        )

    def readable(self) -> DataFrame:
        """Return the rows that have no fault, with their columns typed."""
        return rows_where(self.frame, self.fault.isNull()).select(*self._typed_columns())

    def typed(self) -> DataFrame:
        """Return every row with its columns typed. Where none has a fault, this spares parsing each value twice."""
        return self.frame.select(*self._typed_columns())

    def where(self, condition: str | None) -> "ParsedRows":
        """Keep the rows whose typed values meet an SQL condition. The rows themselves stay untyped.

        An unreadable row that the condition cannot judge is kept, so that it is counted among the rejected rows.
        """
        if not condition:
            return self
        is_malformed = column(FAULT).isNotNull() if FAULT in self.frame.columns else F.lit(False)
        typed_and_raw = self.frame.select(
            *self._typed_columns(),
            F.struct("*").alias(_RAW_ROW),
            self.fault.alias(_REASON),
            is_malformed.alias(_IS_MALFORMED),
        )
        meets_condition = F.coalesce(F.expr(condition), F.col(_REASON).isNotNull())
        is_kept = F.when(F.col(_IS_MALFORMED), True).otherwise(meets_condition)
        try:
            return replace(self, frame=rows_where(typed_and_raw, is_kept).select(f"{_RAW_ROW}.*"))
        except AnalysisException as error:
            raise RecSparkError(f"data.where cannot be applied: {root_cause(str(error))}") from None

    def reject_counts(self, *, source: str, origins: Origins | None = None, with_digest: bool = False) -> RejectCounts:
        """Count all the rows and the unreadable ones."""
        return audit(self.frame, self.fault, source=source, origins=origins, with_digest=with_digest)

    @cached_property
    def _parsed(self) -> tuple[dict[str, Column], Column]:
        return parse_columns(self.frame, self.required_columns, self.value_format)

    def _typed_columns(self) -> list[Column]:
        return [self.values.get(name, column(name)).alias(name) for name in self.frame.columns if name != FAULT]
