"""The classic Criteo preparation in NVTabular: OUTPUT FILE... It prints its seconds, imports aside."""

import sys
import time

import nvtabular as nvt
from nvtabular import ops

output, *files = sys.argv[1:]
started = time.perf_counter()
ids = [f"C{number}" for number in range(1, 27)] >> ops.Categorify(out_path=output)
crosses = [["C1", "C2"], ["C3", "C4"]] >> ops.Categorify(
    encode_type="combo", freq_threshold=2, out_path=f"{output}/crosses"
)
numbers = [f"I{number}" for number in range(1, 14)] >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize()
rows = nvt.Workflow(ids + crosses + numbers + ["label"]).fit_transform(nvt.Dataset(files, engine="parquet", cpu=True))
rows.to_parquet(f"{output}/rows", shuffle=nvt.io.Shuffle.PER_PARTITION)
print(time.perf_counter() - started)
