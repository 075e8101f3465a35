"""Prints docs/config.md, from the docstrings of the config's sections."""

from typing import Literal, get_args, get_origin

import yaml
from pydantic_core import to_jsonable_python

from rec_spark.config import data, features, forecast, model, recommender, root, text, tracking, train, tune
from rec_spark.config.section import Section

_INTRODUCTION = """# Configuration

`make docs` writes this page from the code. A key that is not here is refused, with the nearest one that is.
Relative paths start at the current directory. `--set key.path=value` overrides any key, and its value is YAML.
An empty default means that there is none, or that the meaning says what it is.
"""
# Each heading, its section, and the section whose keys have been listed already.
_SECTIONS: list[tuple[str, type[Section], type[Section] | None]] = [
    ("The top level", root.Config, None),
    ("`data`", data.Data, None),
    ("An entry of `data.joins`", data.Join, data.ReadOptions),
    ("`label`", data.Label, None),
    ("`split`", data.Split, None),
    ("`features`", features.Features, None),
    ("Any entry of `features`", features.Entry, None),
    ("An entry of `features.categorical` or `features.crosses`", features.Categorical, features.Entry),
    ("An entry of `features.multi_hot`", features.MultiHot, features.Categorical),
    ("An entry of `features.numeric`", features.Numeric, features.Entry),
    ("`features.history`", features.History, None),
    ("`model`, for a recommender", model.ModelOptions, None),
    *((f"`model`, for `{name}`", options, model.ModelOptions) for name, (options, _) in model.BUILT_IN.items()),
    ("`train`", train.Train, None),
    ("`evaluate`", recommender.Evaluate, None),
    ("`mlflow`", tracking.Mlflow, None),
    ("`mlflow.gate`", tracking.Gate, None),
    ("`tune`", tune.Tune, None),
    ("A range of `tune.space`", tune.Range, None),
    ("`series`, for a forecaster", forecast.Series, None),
    ("`model`, or an entry of `models`, for a forecaster", forecast.ForecasterOptions, None),
    ("`train`, where a forecaster's defaults differ", forecast.ForecastTrain, train.Train),
    ("`features`, for a text classifier", text.TextFeatures, None),
    ("`model`, for a text classifier", text.TextOptions, None),
    ("`train`, where a text classifier's defaults differ", text.TextTrain, train.Train),
]


def reference() -> str:
    parts = [_INTRODUCTION]
    for heading, section, listed in _SECTIONS:
        parts += [f"## {heading}\n", f"{_line(section.__doc__)}\n", _table(section, listed)]
    return "\n".join(parts)


def _table(section: type[Section], listed: type[Section] | None) -> str:
    known = listed.model_fields if listed else {}
    skipped = [key for key, own in known.items() if own.default == section.model_fields[key].default]
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        if key in skipped or isinstance(field.default, Section):
            continue
        shown = "" if field.is_required() or field.default in (None, (), {}) else _yaml(field.default)
        choices = [
            own
            for kind in (field.annotation, *get_args(field.annotation))
            if get_origin(kind) is Literal
            for own in get_args(kind)
        ]
        meaning = _line(field.description or known.get(key, field).description) + (
            f" Choices: {', '.join(f'`{own}`' for own in choices)}." if len(choices) > 2 else ""
        )
        cells = (f"`{key}`", "required" if field.is_required() else shown, meaning.strip())
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _yaml(value: object) -> str:
    return f"`{yaml.safe_dump([to_jsonable_python(value)], default_flow_style=True).strip()[1:-1]}`"


def _line(docstring: str | None) -> str:
    return " ".join((docstring or "").split())


if __name__ == "__main__":
    print(reference(), end="")
