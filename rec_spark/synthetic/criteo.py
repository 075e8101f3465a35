"""Click logs in the shape of Criteo's: a label, 13 skewed counts and 26 long-tailed hashes, with empty fields."""

from os import PathLike

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rec_spark.features.hashing import mix

# The distinct values of each column in ten million rows of the real logs.
CARDINALITIES = (
    1234907, 19683, 13780, 6867, 18490, 4, 6264, 1235, 50, 854680, 114026, 75736, 11,
    2159, 7533, 61, 4, 919, 15, 1307783, 404742, 1105613, 87714, 9032, 77, 34,
)  # fmt: skip
_ROWS_PER_CHUNK = 250_000
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo(path: str | PathLike[str], rows: int, *, seed: int = 0) -> None:
    """Write `rows` tab-separated lines, a chunk at a time. Files with other seeds share the signal, and no rows."""
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with pa.output_stream(str(path)) as file:
        for start in range(0, rows, _ROWS_PER_CHUNK):
            pyarrow.csv.write_csv(
                criteo_rows(min(_ROWS_PER_CHUNK, rows - start), start=start, seed=seed), file, options
            )


def criteo_rows(rows: int, *, start: int = 0, seed: int = 0) -> pa.Table:
    generator = np.random.default_rng([seed, start])
    columns, logits = {}, np.full(rows, -1.8)
    for place in range(13):
        size = generator.normal(size=rows)
        counts = np.floor(np.exp(1 + place % 4 + 1.3 * size)).astype(np.int64) - (place == 7)
        missing = generator.random(rows) < 0.1 * (place % 4)
        logits += np.where(missing, 0, size) * (0.3 if place % 3 == 0 else 0) * (-1) ** place
        columns[f"I{place + 1}"] = pa.array(counts, mask=missing)

    effects = []
    for place, cardinality in enumerate(CARDINALITIES):
        # Zipf's law, but every seventh row walks through all the values, so ten million rows hold each at least once.
        ranks = np.exp(generator.random(rows) * np.log(cardinality + 1)).astype(np.int64) - 1
        line = start + np.arange(rows) + place
        ranks = np.where(line % 7 == 0, line // 7 % cardinality, ranks)
        missing = (generator.random(rows) < 0.04 * (place % 5 == 0)) & (line % 7 != 0)
        draws = mix(ranks.astype(np.uint64) + np.uint64(place << 32)) / 2.0**64
        effects.append(np.where(missing, 0, np.sqrt(12) * (draws - 0.5)))
        # Multiplying by an odd number never gives two ranks the same 32 bits.
        columns[f"C{place + 1}"] = _hex((ranks + 977 * place + 1) * 2654435761 % 2**32, missing)
    logits += 0.2 * sum(effects) + 0.5 * effects[5] * effects[12]
    clicks = generator.random(rows) < 1 / (1 + np.exp(-logits))
    return pa.table({"label": clicks.astype(np.int8), **columns})


def _hex(values: np.ndarray, missing: np.ndarray) -> pa.Array:
    digits = _HEX[(values[:, None] >> np.arange(28, -4, -4)) & 15]
    return pa.array(digits.view("S8")[:, 0], pa.binary(), mask=missing).cast(pa.string())
