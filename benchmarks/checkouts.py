"""The same commands in this checkout and in the one that `--against` names."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.comparing import SECONDS, Comparison
from benchmarks.watching import CHECKOUT, MEMORY_HEADINGS, Watched
from rec_spark.terminal import table_text


def compare_checkouts(bench: Bench, name: str, measure: Callable[..., dict[str, Watched]]) -> Iterator[Comparison]:
    """`measure` takes an empty folder and a `checkout`. With no other checkout, this one's figures are only printed."""
    checkouts = [CHECKOUT, bench.against] if bench.against else [CHECKOUT]
    results = [bench.steps(name, partial(measure, checkout=checkout), checkout=checkout) for checkout in checkouts]
    table = [
        (step, checkout.name, round(watched.seconds), *watched.megabytes)
        for checkout, steps in zip(checkouts, results, strict=True)
        for step, watched in steps.items()
    ]
    print(table_text(("work", "checkout", "seconds", *MEMORY_HEADINGS), table), flush=True)
    if bench.against:
        ours, theirs = results
        for step in ours:
            yield Comparison(
                step, f"the checkout {bench.against.name}", ours[step].seconds, theirs[step].seconds, SECONDS
            )
