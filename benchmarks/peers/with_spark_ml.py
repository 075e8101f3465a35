"""The classic Criteo preparation in Spark ML: OUTPUT FILE... It prints its seconds, start-up aside.

It is spared the crosses and the shuffle, and given the memory that its vocabularies need on the driver.
"""

import sys
import time

from pyspark.ml.feature import StringIndexer
from pyspark.sql import functions as F

from rec_spark.lake.session import local_session

output, *files = sys.argv[1:]
spark = local_session(
    settings={"spark.driver.memory": "10g", "spark.kryoserializer.buffer.max": "1g", "spark.driver.maxResultSize": "0"}
)
started = time.perf_counter()
rows, ids = spark.read.parquet(*files), [f"C{number}" for number in range(1, 27)]
numbers = {f"I{number}": F.greatest(F.col(f"I{number}"), F.lit(0)) for number in range(1, 14)}
moments = rows.agg(*(F.struct(F.avg(values), F.stddev(values)) for values in numbers.values())).collect()[0]
scaled = [
    ((values - mean) / deviation).alias(name)
    for (name, values), (mean, deviation) in zip(numbers.items(), moments, strict=True)
]
indexed = [f"{name}_index" for name in ids]
indexer = StringIndexer(inputCols=ids, outputCols=indexed, handleInvalid="keep").fit(rows)
indexer.transform(rows).select("label", *indexed, *scaled).write.mode("overwrite").parquet(output)
print(time.perf_counter() - started)
