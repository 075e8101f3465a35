"""The generated data of the comparisons of speed. A file is written once, and every comparison shares it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from rec_spark.synthetic.criteo import write_criteo
from rec_spark.synthetic.shop import generate_shop

_NUMBERS = [f"I{number}" for number in range(1, 14)]
_IDS = [f"C{number}" for number in range(1, 27)]
_CARDINALITIES = 2 * [2_000_000, 20_000, 15_000, 7_000, 20_000, 4, 6_000, 1_200, 50, 2_000_000, 400_000, 150_000, 10]
_ROWS_PER_DAY = 1_000_000


def clicks(folder: Path, rows: int) -> Path:
    """Return a file in Criteo's format, with a signal that a model can learn."""
    return _once(folder / f"clicks-{rows}", partial(write_criteo, rows=rows))


def typed_clicks(folder: Path, rows: int) -> Path:
    """Return the rows of `clicks` as Parquet."""

    def write(path: Path) -> None:
        types = {"label": pa.int8()} | dict.fromkeys(_NUMBERS, pa.float64()) | dict.fromkeys(_IDS, pa.string())
        table = pyarrow.csv.read_csv(
            clicks(folder, rows),
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True),
        )
        pq.write_table(table, path, row_group_size=100_000)

    return _once(folder / f"clicks-{rows}.parquet", write)


def days_of_clicks(folder: Path, rows: int) -> Path:
    """Return a folder in Criteo's format, with a million rows to a file. A smaller one links to the same files."""
    days = folder / f"days-{rows}"
    days.mkdir(exist_ok=True)
    for day, start in enumerate(range(0, rows, _ROWS_PER_DAY)):
        size = min(_ROWS_PER_DAY, rows - start)
        shared = _once(folder / f"day-{day}-{size}", partial(_write_day, day=day, rows=size))
        if not (days / f"day_{day}").exists():
            os.link(shared, days / f"day_{day}")
    return days


def purchases(folder: Path, rows: int) -> Path:
    """Return a shop's events, of which a tenth are one user's and a tenth are of one item."""

    def write(path: Path) -> None:
        events = generate_shop(rows, users=rows // 100, items=20_000).purchases
        generator = np.random.default_rng(0)
        for name in ("userId", "itemId"):
            events.loc[generator.random(rows) < 0.1, name] = 0
        events["liked"] = generator.integers(2, size=rows)
        events.to_parquet(path, row_group_size=100_000)

    return _once(folder / f"purchases-{rows}.parquet", write)


def _write_day(path: Path, *, day: int, rows: int) -> None:
    """The ids follow Zipf's law. No model is trained on these rows, so the label is noise."""
    spellings = np.random.default_rng(0).choice(2**32, max(_CARDINALITIES), replace=False)
    ids = pa.array([f"{number:08x}" for number in spellings.tolist()])
    generator = np.random.default_rng([1, day])
    columns = {"label": pa.array((generator.random(rows) < 0.03).astype(int))}
    for name in _NUMBERS:
        columns[name] = pa.array(generator.geometric(0.02, rows), mask=generator.random(rows) < 0.15)
    for name, cardinality in zip(_IDS, _CARDINALITIES, strict=True):
        columns[name] = ids.take((cardinality ** generator.random(rows)).astype(int) - 1)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns), path, options)


def _once(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        draft = path.with_name(f"{path.name}.draft")
        write(draft)
        draft.rename(path)
    return path
