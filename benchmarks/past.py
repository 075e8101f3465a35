"""`prepare` with counts, and with candidates, on purchases with skewed keys."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks import generated
from benchmarks.bench import Bench
from benchmarks.checkouts import compare_checkouts
from benchmarks.comparing import Comparison
from benchmarks.watching import Watched, timed_call

# Whatever has had another default in some release is set, so that two checkouts do the same work.
_SHARED = {
    "name": "past",
    "split": {"method": "time", "validation": "7d", "test": "0d"},
    "features": {
        "counts": [
            {"by": by, "refresh": "1d", "windows": ["1d", "7d", "28d"]}
            for by in (["userId"], ["itemId"], ["userId", "itemId"])
        ]
    },
    "model": {"type": "dcn"},
    "train": {"refit": False},
}
_SOURCES = [{"type": kind, "top": 20} for kind in ("repeats", "trending", "neighbours")]


def counts(bench: Bench) -> Iterator[Comparison]:
    """Every event gets the counts of its own day, and is encoded."""
    yield from _compare(bench, "counts", {"label": {"column": "liked"}})


def candidates(bench: Bench) -> Iterator[Comparison]:
    """At two cut-offs, one for training and one for validation, users get candidates with their counts."""
    section = {"query": "userId", "item": "itemId", "horizon": "7d", "cutoffs": 1, "from": _SOURCES}
    yield from _compare(bench, "candidates", {"candidates": section})


def _compare(bench: Bench, name: str, sections: dict[str, Any]) -> Iterator[Comparison]:
    def measure(folder: Path, *, checkout: Path) -> dict[str, Watched]:
        data = {"source": str(generated.purchases(bench.folder, bench.events)), "time": "timestamp", "repeats": True}
        (folder / "conf.yaml").write_text(yaml.safe_dump(_SHARED | sections | {"data": data}))
        timed = partial(timed_call, config="conf.yaml", cwd=folder, checkout=checkout)
        timed("ingest()")
        return {f"prepare with {name}, {bench.events:,} events": timed("prepare()")}

    yield from compare_checkouts(bench, f"{name}-{bench.events}", measure)
