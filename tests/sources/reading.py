"""Read a delimited file as `ingest` does, without Spark."""

from collections import Counter
from dataclasses import replace

from rec_spark import RecSparkError
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.data import ReadOptions
from rec_spark.features.time_forms import settle
from rec_spark.lake.tasks import named_columns
from rec_spark.sources.delimited import read_delimited
from rec_spark.sources.files import list_files
from rec_spark.sources.parsing import require
from rec_spark.sources.values import parse_batch


def read_table(path, kinds, **options):
    """Return the rows of the columns in `kinds`, typed, or raise the first fault."""
    required = [RequiredColumn(name, kind, "The test") for name, kind in kinds.items()]
    numbers = [name for name, kind in kinds.items() if kind == "number"]
    files, data = list_files(str(path), movielens=False), ReadOptions(**options)
    read, value_format = read_delimited(None, str(path), files, data, wanted=list(kinds), numbers=numbers)
    require(read, required, source=str(path), is_delimited=True)
    rows = []
    for batch in read.rows.head(10**6):
        for name in (name for name, kind in kinds.items() if kind == "time" and not data.time_format):
            counts = Counter(filter(None, batch[name].to_pylist()))
            value_format = replace(value_format, time=settle(value_format.time, counts, column=name, earlier=None))
        columns, faults = parse_batch(named_columns(batch), required, value_format, "UTC")
        if faults.null_count < len(faults):
            raise RecSparkError(faults.drop_null()[0].as_py())
        rows += zip(*(columns[name].to_pylist() for name in kinds), strict=True)
    return rows
