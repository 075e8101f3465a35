"""The first rows of a source, which is opened with no config to say what it holds."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.config.data import ReadOptions
from rec_spark.config.load import describe_validation_error
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import MISSING_NUMBERS
from rec_spark.features.time_forms import TimeForm
from rec_spark.features.time_parsing import MICROS_PER_DAY, parse_times
from rec_spark.lake.columns import column, is_internal
from rec_spark.lake.names import field_paths, with_names_spelled_as
from rec_spark.lake.session import get_session
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.sources.decimal_marks import DecimalEvidence, evidence_in
from rec_spark.sources.numbers import parse_numbers
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.reader import Source, SourceFiles, SourceReader
from rec_spark.sources.spark_values import parsed_time
from rec_spark.sources.times import settled_form

SAMPLE_SIZE = 50_000
_ROWS_TO_SETTLE = 2000
_EITHER_FIRST = (TimeForm(first="day"), TimeForm(first="month"))
_130_YEARS = 130 * 365 * MICROS_PER_DAY
# These formats have no header and often no suffix, so they are known by their first line.
_FIRST_LINES = {
    "criteo": rb"[01](\t-?\d*){13}(\t[0-9a-f]*){26}\r?\n?",
    "svmlight": rb"[-+]?[\d.]+( +qid:\S+)?( +\d+:\S+)+\s*(#.*)?\s*",
    "json": rb"""(\xef\xbb\xbf)?\s*\{\s*["'].*\s*""",
}


@dataclass(frozen=True)
class Sample:
    source: Source
    """The whole source, in which each field of a struct is a column too."""
    read_options: dict[str, Any]
    types: dict[str, T.DataType]
    texts: pd.DataFrame
    """The first readable rows, with every value as text."""

    @property
    def is_whole(self) -> bool:
        return len(self.texts) < SAMPLE_SIZE

    def values(self, name: str) -> pd.Series:
        return self.texts[name].dropna()

    def numbers(self, name: str, *, least_share: float = 1) -> pd.Series | None:
        """Return a column's values as numbers, without the missing ones, or None if too few are numbers."""
        return self._numbers(self.values(name), name, self.decimal.mark or ".", least_share)

    @cached_property
    def decimal(self) -> DecimalEvidence:
        """What the columns of numbers that are text show of the decimal mark."""
        value_format, head = self.source.value_format, self.texts.head(_ROWS_TO_SETTLE)
        if value_format.decimal:
            return DecimalEvidence(value_format.decimal)
        texts = [head[name].dropna() for name, data_type in self.types.items() if isinstance(data_type, T.StringType)]
        columns = [list(values) for values in texts if self._numbers(values, str(values.name), ".") is not None]
        return evidence_in(columns, ";" if value_format.is_point_in_doubt else ",", beside=list(head.iloc[0].dropna()))

    def spells_times(self, name: str) -> bool:
        """Whether a column has dates or the labels of periods, and no bare numbers, from 1840 to 2100."""
        values = self.values(name).head(_ROWS_TO_SETTLE)
        may_be_dates = values.str.contains(r"\d") & ~values.str.fullmatch(r"[-+]?\d*\.?\d*([eE][-+]?\d+)?|[\da-f]+")
        if values.empty or not may_be_dates.all():
            return False
        readings = (parse_times(pa.array(values, pa.string()), form) for form in _EITHER_FIRST)
        return any((times.is_valid & (abs(times.local) < _130_YEARS)).all() for times in readings)

    def _numbers(self, values: pd.Series, name: str, mark: str, least_share: float = 1) -> pd.Series | None:
        values = values[~values.str.strip().str.lower().isin(MISSING_NUMBERS)]
        text = pa.array(values, pa.string())
        readings = [parse_numbers(text, decimal=each) for each in (mark, "," if mark == "." else ".")]
        numbers = pd.Series(pc.coalesce(*(each.values for each in readings)).to_numpy(False), values.index)
        is_plain = isinstance(self.types[name], T.NumericType | T.StringType | T.BooleanType)
        are_enough = len(numbers) and numbers.notna().mean() >= least_share
        return numbers.dropna() if is_plain and are_enough and not readings[0].doubtful else None

    def times(self, name: str) -> tuple[pd.Series, TimeForm]:
        """Return a column's times, which are null where they cannot be read, and its form."""
        frame = self.source.frame
        form = settled_form(frame, name, self.source.value_format.time)
        time = parsed_time(frame, name, form)
        micros = to_arrow_table(self.readable.select(time.cast("timestamp_ntz")).limit(SAMPLE_SIZE)).column(0)
        return micros.to_pandas(), form

    @cached_property
    def readable(self) -> DataFrame:
        return _without_faults(self.source.frame)


def read_sample(location: str, read_options: Mapping[str, Any], *, wanted: Collection[str]) -> Sample:
    """Open a source, whose columns are spelled as in `wanted`."""
    try:
        options = ReadOptions.model_validate(read_options)
    except ValidationError as error:
        raise RecSparkError(describe_validation_error(error)) from None
    spark = get_session(paths=[location])
    reader = SourceReader(lambda: spark, options, storage.absolute("work/_downloads"), wanted)
    located = reader.locate(location)
    detected = {}
    if isinstance(located, SourceFiles):
        if options.format is None and located.format == "csv" and (file_format := _format_by_first_line(located)):
            detected = {"format": file_format}
            reader = replace(reader, data=options.model_copy(update=detected))
        located = reader.open(location)
    return sample_of(located, {**detected, **read_options})


def sample_of(located: Source, read_options: dict[str, Any]) -> Sample:
    names = [path for field in located.frame.schema for path in field_paths(field.name, field.dataType)]
    names = [name for name in names if not is_internal(name)]
    frame = with_names_spelled_as(located.frame, [name for name in names if "." in name], source=located.name)
    types = {name: frame.schema[name].dataType for name in names if name in frame.columns}
    as_text = [column(name).cast("string").alias(f"c{index}") for index, name in enumerate(types)]
    texts = to_arrow_table(_without_faults(frame).select(*as_text).limit(SAMPLE_SIZE)).to_pandas()
    if texts.empty:
        raise RecSparkError(f"{located.name} has no rows that can be read.")
    return Sample(located.with_frame(frame), read_options, types, texts.set_axis(list(types), axis=1))


def _without_faults(frame: DataFrame) -> DataFrame:
    return frame.where(column(FAULT).isNull()) if FAULT in frame.columns else frame


def _format_by_first_line(files: SourceFiles) -> str | None:
    with storage.open_file(files.files[0].path, compression="infer") as file:
        line = file.readline(2**20)
    return next((name for name, pattern in _FIRST_LINES.items() if re.fullmatch(pattern, line)), None)
