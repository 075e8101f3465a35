"""Criteo's text to shuffled, encoded Parquet, with pyarrow and DuckDB: OUTPUT FILE. It prints its seconds.

It does the work of `ingest` and `prepare`, but keeps no rejects or Delta log, and holds every vocabulary in memory.
"""

import sys
import time
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

output, source = Path(sys.argv[1]), sys.argv[2]
output.mkdir(exist_ok=True)
numbers, ids = [f"I{number}" for number in range(1, 14)], [f"C{number}" for number in range(1, 27)]
types = {"label": pa.int8(), **dict.fromkeys(numbers, pa.float64()), **dict.fromkeys(ids, pa.string())}
started = time.perf_counter()

batches = pyarrow.csv.open_csv(
    source,
    pyarrow.csv.ReadOptions(column_names=list(types), block_size=2**25),
    pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
    pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True),
)
with pq.ParquetWriter(output / "raw.parquet", batches.schema) as writer:
    for batch in batches:
        writer.write_batch(batch)

database = duckdb.connect(config={"temp_directory": str(output / "spill"), "preserve_insertion_order": False})
database.sql(
    f"""CREATE VIEW rows AS SELECT *, concat(C1, ':', C2) AS X1, concat(C3, ':', C4) AS X2,
        hash(file_row_number) AS draw,
        CASE draw % 10 WHEN 0 THEN 'test' WHEN 1 THEN 'validation' ELSE 'train' END AS split
    FROM read_parquet('{output}/raw.parquet', file_row_number = true)"""
)
ids += ["X1", "X2"]
for name in ids:
    database.sql(
        f"""CREATE TABLE vocabulary_{name} AS
        SELECT {name} AS key, (row_number() OVER (ORDER BY count(*) DESC) + 1)::INT AS id
        FROM rows WHERE split = 'train' AND {name} IS NOT NULL GROUP BY {name} HAVING count(*) >= 2"""
    )
    database.sql(f"COPY vocabulary_{name} TO '{output}/vocabulary_{name}.parquet'")
logged = [f"(sign({name}) * ln(1 + abs({name})))" for name in numbers]
moments = ", ".join(f"[avg({value}), stddev_pop({value})]" for value in logged)
scaled = [
    f"coalesce(({value} - {mean}) / {deviation}, 0)::FLOAT AS {name}"
    for name, value, (mean, deviation) in zip(
        numbers, logged, database.sql(f"SELECT {moments} FROM rows WHERE split = 'train'").fetchall()[0], strict=True
    )
]
indices = [f"CASE WHEN {name} IS NULL THEN 0 ELSE coalesce(vocabulary_{name}.id, 1) END AS {name}" for name in ids]
joins = " ".join(f"LEFT JOIN vocabulary_{name} ON {name} = vocabulary_{name}.key" for name in ids)
database.sql(
    f"""COPY (SELECT split, label::FLOAT AS label, {", ".join(scaled + indices)} FROM rows {joins} ORDER BY split, draw)
    TO '{output}/encoded.parquet'"""
)
print(time.perf_counter() - started)
