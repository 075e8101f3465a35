"""Criteo's text to shuffled, encoded Parquet, with pyarrow and DuckDB: OUTPUT FOLDER. It prints its seconds.

It does the work of `ingest` and `prepare`, but has no splits, rejects or Delta log, and holds every vocabulary in
memory.
"""

import sys
import time
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

output, source = map(Path, sys.argv[1:])
(output / "raw").mkdir(parents=True, exist_ok=True)
numbers, ids = [f"I{number}" for number in range(1, 14)], [f"C{number}" for number in range(1, 27)]
types = dict.fromkeys(["label", *numbers], pa.float64()) | dict.fromkeys(ids, pa.string())
started = time.perf_counter()

for file in source.iterdir():
    table = pyarrow.csv.read_csv(
        file,
        pyarrow.csv.ReadOptions(column_names=list(types)),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=types),
    )
    pq.write_table(table, output / "raw" / f"{file.name}.parquet")

database = duckdb.connect(config={"temp_directory": str(output / "spill")})
database.sql(
    f"CREATE VIEW rows AS SELECT *, C1 || ' ' || C2 AS X1, C3 || ' ' || C4 AS X2 FROM '{output}/raw/*.parquet'"
)
ids += ["X1", "X2"]
for name in ids:
    database.sql(
        f"""CREATE TABLE vocabulary_{name} AS
        SELECT {name} AS key, (row_number() OVER (ORDER BY count(*) DESC))::INT AS id
        FROM rows GROUP BY {name} HAVING count(*) >= 2"""
    )
logged = [f"ln(1 + coalesce({name}, 0))" for name in numbers]
moments = database.sql(f"SELECT {', '.join(f'[avg({value}), stddev({value})]' for value in logged)} FROM rows")
scaled = [
    f"(({value} - {mean}) / {deviation})::FLOAT AS {name}"
    for name, value, (mean, deviation) in zip(numbers, logged, moments.fetchall()[0], strict=True)
]
indices = [f"coalesce(vocabulary_{name}.id, 0) AS {name}" for name in ids]
joins = " ".join(f"LEFT JOIN vocabulary_{name} ON rows.{name} = vocabulary_{name}.key" for name in ids)
database.sql(
    f"""COPY (SELECT label, {", ".join(indices + scaled)} FROM rows {joins} ORDER BY random())
    TO '{output}/encoded.parquet'"""
)
print(time.perf_counter() - started)
