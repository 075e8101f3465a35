"""Read files that have one JSON object on each line, or one array of objects each."""

from collections.abc import Collection

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.installation import is_serverless
from rec_spark.lake.columns import as_valid_text, column, rows_where
from rec_spark.lake.faults import root_cause
from rec_spark.lake.names import distinct_names
from rec_spark.lake.settings import with_settings
from rec_spark.sources.files import load
from rec_spark.sources.identity import with_file_position
from rec_spark.sources.parsing import FAULT, not_text_in
from rec_spark.sources.rejects import is_empty


def read_json_files(
    spark: SparkSession, folder: str, paths: list[str], *, encoding: str, used: Collection[str]
) -> DataFrame:
    with storage.open_text(paths[0], encoding=encoding) as file:
        file.reconfigure(errors="replace")
        is_array = file.read(4096).lstrip("\ufeff \t\r\n").startswith("[")

    def reader() -> DataFrameReader:
        # With no encoding, Spark tells UTF-8 from UTF-16 itself, and skips a byte-order mark.
        options = {} if encoding.startswith("utf") else {"encoding": encoding, "lineSep": "\n"}
        return spark.read.format("json").options(multiLine=is_array, columnNameOfCorruptRecord=FAULT, **options)

    try:
        frame = load(reader(), folder, paths)
        _ = frame.schema
    except AnalysisException as error:
        # Two keys may differ only in letter case.
        if is_serverless():
            raise RecSparkError(
                f"Spark cannot read {paths[0]}: {root_cause(str(error))} Keys that differ only in letter case cannot "
                "be told apart on serverless compute. Rename them, or save the rows as Parquet."
            ) from None
        with with_settings(spark, {"spark.sql.caseSensitive": "true"}):
            schema = load(reader(), folder, paths).schema
        distinct_names(schema.names, used, source=paths[0])
        frame = load(reader().schema(_without_repeats(schema)), folder, paths)
    if frame.columns == [FAULT]:
        raise RecSparkError(
            f"{paths[0]} is neither an array of JSON objects, nor one object on each line. "
            f"If it is not text in {encoding}, set data.encoding."
        )
    names = frame.columns
    frame = with_file_position(frame)
    if FAULT not in frame.columns:
        return frame
    # Spark refuses a query that reads only the corrupt-record column, so this one reads another column too.
    other = next(name for name in names if name != FAULT)
    note = (
        F.when(F.lit(encoding == "utf-8") & (as_valid_text(FAULT) != column(FAULT)), f"{not_text_in(encoding)}: ")
        .when(column(other).isNull(), "it is not valid JSON: ")
        .otherwise("it is not a whole JSON object: ")
    )
    return rows_where(frame, ~is_empty(frame)).withColumn(FAULT, F.concat(note, as_valid_text(FAULT)))


def _without_repeats(struct: T.StructType) -> T.StructType:
    """Keep one of the fields whose names differ only in letter case, at every depth."""

    def cleaned(data_type: T.DataType) -> T.DataType:
        if isinstance(data_type, T.ArrayType):
            return T.ArrayType(cleaned(data_type.elementType))
        return _without_repeats(data_type) if isinstance(data_type, T.StructType) else data_type

    fields = {field.name.casefold(): T.StructField(field.name, cleaned(field.dataType)) for field in struct}
    return T.StructType(list(fields.values()))
