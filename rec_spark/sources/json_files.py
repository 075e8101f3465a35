"""Read files that have one JSON object on each line, or one array of objects each."""

from collections.abc import Collection

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column
from rec_spark.lake.names import distinct_names
from rec_spark.lake.session import with_settings
from rec_spark.sources.files import load
from rec_spark.sources.identity import with_file_position
from rec_spark.sources.parsing import FAULT


def read_json_files(
    spark: SparkSession, folder: str, paths: list[str], *, encoding: str, used: Collection[str], with_position: bool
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
    except AnalysisException:
        # Two keys may differ only in letter case.
        with with_settings(spark, {"spark.sql.caseSensitive": "true"}):
            schema = load(reader(), folder, paths).schema
        distinct_names(schema.names, used, source=paths[0])
        frame = load(reader().schema(_without_repeats(schema)), folder, paths)
    if frame.columns == [FAULT]:
        raise RecSparkError(f"{paths[0]} is neither an array of JSON objects, nor one object on each line.")
    if with_position:
        frame = with_file_position(frame)
    if FAULT not in frame.columns:
        return frame
    # Spark refuses a query that reads only the corrupt-record column, so this one reads another column too.
    other = next(name for name in frame.columns if name != FAULT)
    note = F.when(column(other).isNull(), "it is not valid JSON: ").otherwise("it is not a whole JSON object: ")
    return frame.withColumn(FAULT, F.concat(note, column(FAULT)))


def _without_repeats(struct: T.StructType) -> T.StructType:
    """Keep one of the fields whose names differ only in letter case, at every depth."""

    def cleaned(data_type: T.DataType) -> T.DataType:
        if isinstance(data_type, T.ArrayType):
            return T.ArrayType(cleaned(data_type.elementType))
        return _without_repeats(data_type) if isinstance(data_type, T.StructType) else data_type

    fields = {field.name.casefold(): T.StructField(field.name, cleaned(field.dataType)) for field in struct}
    return T.StructType(list(fields.values()))
