"""The results as a Markdown table."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from benchmarks.quality.measures import Measure
from benchmarks.quality.task import Method, Task

HEADINGS = ("Task", "Data", "Measure", "Model", "Result", "Seconds", "Baselines, strongest first")
SECONDS = "seconds"
"""Stands beside the measures, for the time from the training file to the scored output."""

Figures = Mapping[tuple[str, str], Sequence[Mapping[str, float]]]
"""For a task's name and a method's name, each finished seed's value of each measure."""


def mean_and_range(values: Sequence[float], *, decimals: int, seeds: int) -> str:
    """`seeds` is the number of values that are due. A mean of fewer says so."""
    if not values:
        return "not run"
    remarks = []
    if len(values) > 1:
        remarks.append(f"{min(values):.{decimals}f} to {max(values):.{decimals}f}")
    if len(values) < seeds:
        remarks.append(f"{len(values)} of {seeds} seeds")
    mean = f"{fmean(values):.{decimals}f}"
    return f"{mean} ({', '.join(remarks)})" if remarks else mean


def quality_table(tasks: Iterable[Task], figures: Figures, *, seeds: int) -> str:
    """A row for each measure of each of our models. A cell that would repeat the one above it is left empty."""
    lines = [_line(HEADINGS), "|" + "---|" * len(HEADINGS)]
    for task in tasks:
        task_cells = (task.title, task.data)
        for measure in task.measures:
            measure_name = measure.name
            baselines = _baselines_cell(task, measure, figures, seeds)
            for model in task.models:
                result = _result_cell(task, model, measure, figures, seeds)
                times = [each[SECONDS] for each in figures.get((task.name, model.name), []) if SECONDS in each]
                seconds = f"{fmean(times):.0f}" if times and measure == task.measures[0] else ""
                lines.append(_line((*task_cells, measure_name, model.title, result, seconds, baselines)))
                task_cells = ("", "")
                measure_name = ""
                baselines = ""
    return "\n".join(lines)


def _baselines_cell(task: Task, measure: Measure, figures: Figures, seeds: int) -> str:
    measured = []
    not_run = []
    for baseline in task.baselines:
        text = f"{baseline.title} {_result_cell(task, baseline, measure, figures, seeds)}"
        if values := _values(task, baseline, measure, figures):
            measured.append((fmean(values), text))
        else:
            not_run.append(text)
    for title, published in task.published.items():
        value = published[measure.name]
        measured.append((value, f"{title} {value:.{measure.decimals}f} (published)"))
    if measure.ideal is not None:
        measured = [(-abs(value - measure.ideal), text) for value, text in measured]
    strongest_first = [text for _, text in sorted(measured, reverse=measure.higher_is_better)]
    return "; ".join(strongest_first + not_run)


def _result_cell(task: Task, method: Method, measure: Measure, figures: Figures, seeds: int) -> str:
    values = _values(task, method, measure, figures)
    return mean_and_range(values, decimals=measure.decimals, seeds=len(task.seeds(method, seeds)))


def _values(task: Task, method: Method, measure: Measure, figures: Figures) -> list[float]:
    return [seed_figures[measure.name] for seed_figures in figures.get((task.name, method.name), [])]


def _line(cells: Iterable[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
