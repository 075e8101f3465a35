"""Generate click logs in Criteo's format: a label, 13 skewed counts and 26 long-tailed hashes, with empty fields."""

from os import PathLike

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rec_spark.features.hashing import mix

# These are the numbers of distinct values in each categorical column of ten million rows of the real logs.
CARDINALITIES = (
    1234907, 19683, 13780, 6867, 18490, 4, 6264, 1235, 50, 854680, 114026, 75736, 11,
    2159, 7533, 61, 4, 919, 15, 1307783, 404742, 1105613, 87714, 9032, 77, 34,
)  # fmt: skip
_NUMERIC_COLUMNS = 13
_ROWS_PER_CHUNK = 250_000
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo(path: str | PathLike[str], rows: int, *, seed: int = 0) -> None:
    """Write `rows` tab-separated lines, a chunk at a time. Every seed gives the same signal, but different rows."""
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with pa.output_stream(str(path)) as file:
        for start in range(0, rows, _ROWS_PER_CHUNK):
            chunk = criteo_rows(min(_ROWS_PER_CHUNK, rows - start), start=start, seed=seed)
            pyarrow.csv.write_csv(chunk, file, options)


def criteo_rows(rows: int, *, start: int = 0, seed: int = 0) -> pa.Table:
    """Generate `rows` rows, of which the first is line `start` of its file."""
    generator = np.random.default_rng([seed, start])
    columns = {}
    logits = np.full(rows, -1.8)
    for position in range(_NUMERIC_COLUMNS):
        latent = generator.normal(size=rows)
        counts = np.floor(np.exp(1 + position % 4 + 1.3 * latent)).astype(np.int64)
        if position == 7:
            # One column has negative counts too.
            counts -= 1
        missing = generator.random(rows) < 0.1 * (position % 4)
        if position % 3 == 0:
            coefficient = 0.3 if position % 2 == 0 else -0.3
            logits += np.where(missing, 0, latent) * coefficient
        columns[f"I{position + 1}"] = pa.array(counts, mask=missing)

    effects = []
    for position, cardinality in enumerate(CARDINALITIES):
        # Values follow Zipf's law, but every seventh row cycles through them all, so ten million rows hold each one.
        ranks = np.exp(generator.random(rows) * np.log(cardinality + 1)).astype(np.int64) - 1
        shifted_lines = start + np.arange(rows) + position
        is_cycling = shifted_lines % 7 == 0
        ranks = np.where(is_cycling, shifted_lines // 7 % cardinality, ranks)
        missing_share = 0.04 if position % 5 == 0 else 0.0
        missing = (generator.random(rows) < missing_share) & ~is_cycling
        # A value's effect on the logit is a hash of it, scaled to a uniform draw with mean 0 and variance 1.
        draws = mix(ranks.astype(np.uint64) + np.uint64(position << 32)) / 2.0**64
        effects.append(np.where(missing, 0, np.sqrt(12) * (draws - 0.5)))
        # Multiplying by an odd number never gives two ranks the same 32 bits.
        columns[f"C{position + 1}"] = _as_hex((ranks + 977 * position + 1) * 2654435761 % 2**32, missing)
    interaction = 0.5 * effects[5] * effects[12]
    logits += 0.2 * sum(effects) + interaction
    clicks = generator.random(rows) < 1 / (1 + np.exp(-logits))
    return pa.table({"label": clicks.astype(np.int8), **columns})


def _as_hex(values: np.ndarray, missing: np.ndarray) -> pa.Array:
    """Format 32-bit integers as eight hexadecimal digits."""
    digits = _HEX_DIGITS[(values[:, None] >> np.arange(28, -4, -4)) & 15]
    return pa.array(digits.view("S8")[:, 0], pa.binary(), mask=missing).cast(pa.string())
