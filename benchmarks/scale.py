"""Each stage's time and peak memory on generated Criteo rows, at one size and at ten times that."""

import tempfile
from pathlib import Path

import typer

from benchmarks.watching import CHECKOUT, MEMORY_HEADINGS, rec_spark
from rec_spark.synthetic.criteo import write_criteo
from rec_spark.terminal import table_text

# One pass of a small network. The vocabularies are capped, so that only the rows grow.
SETTINGS = (
    "data.source=clicks",
    "features.categorical=[{column: 'C*', max_size: 20000}]",
    "features.crosses=[{columns: [C1, C2], hash_buckets: 50000}, {columns: [C3, C4], hash_buckets: 50000}]",
    "model.layers=[256, 128]",
    "model.dropout=0",
    "train.max_steps=null",
    "train.eval_every=null",
    "train.epochs=1",
)


def main(rows: int = 1_000_000) -> None:
    options = [part for setting in SETTINGS for part in ("--set", setting)]
    table = []
    for size in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            write_criteo(Path(folder, "clicks"), size)
            for stage in ("ingest", "prepare", "train", "evaluate", "register"):
                watched = rec_spark(stage, CHECKOUT / "conf/criteo_wide_deep.yaml", *options, cwd=Path(folder))
                table.append((stage, size, round(watched.seconds), *watched.megabytes))
    print(table_text(("stage", "rows", "seconds", *MEMORY_HEADINGS), table))


if __name__ == "__main__":
    typer.run(main)
