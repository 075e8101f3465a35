"""Progress messages and tables. They go to standard error with secrets removed, and are never parsed as markup."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from rec_spark.errors import redacted

# rich would take Databricks's IPython for Jupyter, and turn each message into an HTML display that no log keeps.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, force_jupyter=False)


def say(message: str, *, style: str | None = None) -> None:
    console.print(redacted(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    say(table_text(headings, rows).removesuffix("\n"))


def table_text(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table = Table(box=box.SIMPLE_HEAD)
    for position, heading in enumerate(headings):
        table.add_column(heading, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    text = io.StringIO()
    Console(file=text, width=160, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()[1:]) + "\n"


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else redacted(str(value))


def readable_duration(duration: int) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if duration >= 2 * length:
            return f"{duration / length:,.1f} {unit}"
    return f"{duration} seconds"
