"""Print docs/config.md, from the docstrings of the config's sections and the defaults that configs resolve to."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rec_spark.config import (
    candidates,
    data,
    features,
    forecast,
    model,
    recommender,
    root,
    series,
    serving,
    text,
    tracking,
    train,
    tune,
)
from rec_spark.config.load import parse_config
from rec_spark.config.section import AdjustedToData, DefaultRule, Section
from tools.markdown import markdown_table, one_line

_INTRODUCTION = """# Configuration

`make docs` generates this page from the code. A key that is not listed here is refused, and the error suggests the
nearest one that is. Relative paths start at the current directory. `--set key.path=value` overrides any key, and its
value is parsed as YAML. An empty default means that the key has none, or that its meaning describes the default.
"""

_HEADER = ("Key", "Default", "Meaning")
_HORIZON = 10
_DATA_LINK = "[adjusted to the data](training.md#defaults-that-follow-from-the-data)"
_DEFAULTS_HEADING = "Each model's defaults"
_DEFAULTS_LINK = "[by model](#each-models-defaults)"
_DEFAULTS_INTRODUCTION = f"""These keys have different defaults in different models.
A dash means that the model does not take the key. `min_count` is a key of an entry of `features`.

`two_tower` uses the `softmax` loss when the config has no `label.column`. `sasrec` and `hstu` always do. The other
recommenders' columns are for a config with a label and no `label.group`.
Some of a recommender's values are then {_DATA_LINK}.
[Forecasting](forecasting.md#defaults) has a forecaster's rules.
"""

# The smallest valid config of each kind. These must set no key whose default is to be shown.
_RECOMMENDER = {"features": {"categorical": ["user", "item"]}}
_HISTORY = {"features": {"categorical": ["item"], "history": {"column": "item", "by": "user"}}}
_LABEL = {"label": {"column": "label"}}
_TWO_TOWER = {"model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]}}
_SERIES = {"series": {"frequency": 1, "horizon": _HORIZON}}
_MINIMAL_CONFIGS: dict[str, dict[str, Any]] = {
    "two_tower": {**_RECOMMENDER, **_LABEL, **_TWO_TOWER},
    "two_tower with softmax": {**_RECOMMENDER, **_TWO_TOWER},
    "wide_deep": {**_RECOMMENDER, **_LABEL, "model": {"type": "wide_deep"}},
    "dlrm": {**_RECOMMENDER, **_LABEL, "model": {"type": "dlrm"}},
    "dcn": {**_RECOMMENDER, **_LABEL, "model": {"type": "dcn"}},
    "din": {**_HISTORY, **_LABEL, "model": {"type": "din"}},
    "mmoe": {**_RECOMMENDER, **_LABEL, "model": {"type": "mmoe"}},
    "sasrec": {**_HISTORY, "model": {"type": "sasrec"}},
    "hstu": {**_HISTORY, "model": {"type": "hstu"}},
    "nhits": {**_SERIES, "model": {"type": "nhits"}},
    "lstm": {**_SERIES, "model": {"type": "lstm"}},
    "text_classifier": {
        **_LABEL,
        "features": {"text": "text"},
        "model": {"type": "text_classifier", "pretrained": "name"},
    },
}


class Topic(NamedTuple):
    """A heading of the page, and the config section whose keys are listed under it."""

    heading: str
    section: type[Section]
    extends: type[Section] | None = None
    """A base class whose keys are listed under another heading, and so are not repeated."""


class ResolvedDefaults(NamedTuple):
    """The defaults that one kind of model gets when its minimal config is parsed."""

    sections: tuple[type[Section], ...]
    """The classes of the sections that the values belong to."""
    values: dict[str, str]
    """The default of each key as the page shows it, by its path, such as `train.epochs`."""


# By the path of their section, the keys that most configs set.
_EVERYDAY_KEYS: dict[str, tuple[type[Section], tuple[str, ...]]] = {
    "": (root.Config, ("name", "workspace")),
    "data.": (data.Data, ("source", "time", "joins", "where", "window", "repeats", "max_rejected")),
    "label.": (data.Label, ("column", "binarize", "group")),
    "split.": (data.Split, ("method", "fractions", "validation", "test")),
    "features.": (features.Features, ("categorical", "numeric", "multi_hot", "text", "history", "counts")),
    "model.": (model.RetrieverOptions, ("type", "dim", "query", "candidate")),
    "train.": (train.Train, ("epochs", "processes", "refit", "init_from")),
    "serving.": (serving.Serving, ("carry",)),
    "mlflow.": (tracking.Mlflow, ("tracking_uri", "model_name")),
}
_TOPICS = [
    Topic("The top level", root.Config),
    Topic("`data`", data.Data),
    Topic("An entry of `data.joins`", data.Join, data.ReadOptions),
    Topic("`data.events`", data.EventOptions),
    Topic("`label`", data.Label),
    Topic("An entry of `labels`", data.LabelEntry),
    Topic("`candidates`", candidates.Candidates),
    Topic("An entry of `candidates.from`", candidates.CandidateSource),
    Topic("`split`", data.Split),
    Topic("`features`", features.Features),
    Topic("Any entry of `features`", features.Entry),
    Topic("An entry of `features.categorical` or `features.crosses`", features.Categorical, features.Entry),
    Topic("An entry of `features.multi_hot`", features.MultiHot, features.Categorical),
    Topic("An entry of `features.text`", features.Text, features.Categorical),
    Topic("An entry of `features.vector`", features.Vector, features.Entry),
    Topic("An entry of `features.numeric`", features.Numeric, features.Entry),
    Topic("`features.history`", features.History),
    Topic("An entry of `features.counts`", features.Count),
    Topic("`model`, for a recommender", model.ModelOptions),
    Topic("`model`, for `auto` and the simple models", model.PortfolioOptions),
    Topic("`model`, for a retriever", model.RetrieverOptions, model.ModelOptions),
    *(
        Topic(
            f"`model`, for `{name}`",
            options,
            model.RetrieverOptions if issubclass(options, model.RetrieverOptions) else model.ModelOptions,
        )
        for name, (options, _) in model.BUILT_IN.items()
    ),
    Topic("`train`", train.Train),
    Topic("An entry of `train.callbacks`", train.CallbackOptions),
    Topic("`evaluate`", recommender.Evaluate),
    Topic("`serving`", serving.Serving),
    Topic("`mlflow`", tracking.Mlflow),
    Topic("`mlflow.gate`", tracking.Gate),
    Topic("`tune`", tune.Tune),
    Topic("A range of `tune.space`", tune.Range),
    Topic("`series`, for a forecaster", series.Series),
    Topic("`model`, or an entry of `models`, for a forecaster", forecast.ForecasterOptions),
    Topic("`label`, for a text classifier", text.TextLabel, data.Label),
    Topic("`features`, for a text classifier", text.TextFeatures),
    Topic("`model`, for a text classifier", text.TextOptions),
]


def reference() -> str:
    defaults = {kind: _resolve_defaults(settings) for kind, settings in _MINIMAL_CONFIGS.items()}
    blocks = [_INTRODUCTION, "## Everyday keys\n", "Most configs need only these.\n", _everyday_table(defaults)]
    for topic in _TOPICS:
        blocks += [f"## {topic.heading}\n", f"{one_line(topic.section.__doc__)}\n", _keys_table(topic, defaults)]
    blocks += [f"## {_DEFAULTS_HEADING}\n", _DEFAULTS_INTRODUCTION, _defaults_table(defaults)]
    blocks.append(_custom_model_defaults(defaults))
    return "\n".join(blocks)


def _resolve_defaults(settings: dict[str, Any]) -> ResolvedDefaults:
    config: Any = parse_config({"name": "example", **settings})
    (variant,) = config.variants().values()
    sections: list[type[Section]] = [type(config.model), type(variant.train)]

    values = {}
    for key, field in type(config.model).model_fields.items():
        if key in variant.model and not field.is_required():
            values[f"model.{key}"] = _rule_of(field) or _as_yaml(variant.model[key])
    for key, value in variant.train.with_default_epochs():
        values[f"train.{key}"] = _rule_of(type(variant.train).model_fields[key]) or _as_yaml(value)
    values["train.monitor"] = _as_yaml(config.monitor.name)
    if isinstance(variant.train, train.DenseTrain):
        for key in variant.train.TABLE_KEYS:
            del values[f"train.{key}"]
    if isinstance(config, recommender.RecommenderConfig):
        sections.append(features.Categorical)
        values["min_count"] = _as_yaml(config.model.MIN_COUNT)
    return ResolvedDefaults(tuple(sections), values)


def _differs(path: str, defaults: Iterable[ResolvedDefaults]) -> bool:
    """Return whether the models that take a key have different defaults for it."""
    return len({resolved.values[path] for resolved in defaults if path in resolved.values}) > 1


def _defaults_table(defaults: dict[str, ResolvedDefaults]) -> str:
    paths = dict.fromkeys(path for resolved in defaults.values() for path in resolved.values)
    rows = []
    # The sort is stable, so a section's keys keep their order.
    for path in sorted(paths, key=lambda path: path.split(".")[0]):
        if _differs(path, defaults.values()):
            cells = [each.values.get(path, "-") for each in defaults.values()]
            rows.append([f"`{path}`", *cells])
    return markdown_table(["Key", *defaults], rows)


def _custom_model_defaults(defaults: dict[str, ResolvedDefaults]) -> str:
    """List the base classes' defaults for the keys that the built-in recommenders override."""
    recommenders = [resolved for resolved in defaults.values() if features.Categorical in resolved.sections]
    lines = ["Unless its options class sets others, a recommender of your own has these defaults:\n"]
    for section in (model.ModelOptions, train.Train):
        for key, field in section.model_fields.items():
            path = _path_of(section, key)
            if field.default is not None and _differs(path, recommenders):
                lines.append(f"- `{path}`: {_as_yaml(field.default)}")
    lines.append(
        f"- `min_count`: `{model.ModelOptions.MIN_COUNT}`, or `{model.RetrieverOptions.MIN_COUNT}` for a retriever"
    )
    return "\n".join(lines) + "\n"


def _everyday_table(defaults: dict[str, ResolvedDefaults]) -> str:
    rows = []
    for prefix, (section, keys) in _EVERYDAY_KEYS.items():
        for key in keys:
            _, default, meaning = _row(section, key, defaults)
            if section is model.RetrieverOptions and key not in model.ModelOptions.model_fields:
                default += " for a retriever"
            rows.append([f"`{prefix}{key}`", default, meaning])
    return markdown_table(_HEADER, rows)


def _keys_table(topic: Topic, defaults: dict[str, ResolvedDefaults]) -> str:
    inherited = topic.extends.model_fields if topic.extends else {}
    rows = []
    for key, field in topic.section.model_fields.items():
        is_listed_elsewhere = key in inherited and _declared_default(inherited[key]) == _declared_default(field)
        if not (is_listed_elsewhere or isinstance(field.default, Section)):
            rows.append(_row(topic.section, key, defaults))
    return markdown_table(_HEADER, rows)


def _row(section: type[Section], key: str, defaults: dict[str, ResolvedDefaults]) -> list[str]:
    field = section.model_fields[key]
    # A row speaks only for the models that use its section, or a subclass of it.
    users = [resolved for resolved in defaults.values() if any(issubclass(each, section) for each in resolved.sections)]
    default = _declared_default(field)
    if _differs(_path_of(section, key), users):
        default = f"{default}, or {_DEFAULTS_LINK}" if _rule_of(field) else _DEFAULTS_LINK
    if AdjustedToData() in field.metadata:
        default += f", {_DATA_LINK}"
    meaning = _meaning(field)
    if section is train.Train and key in train.DenseTrain.TABLE_KEYS:
        meaning += " Only recommenders take this key."
    return [f"`{field.alias or key}`", default, meaning]


def _path_of(section: type[Section], key: str) -> str:
    """Return the key as `ResolvedDefaults.values` names it."""
    if issubclass(section, train.Train):
        return f"train.{key}"
    if issubclass(section, model.ModelOptions | forecast.ForecasterOptions | text.TextOptions):
        return f"model.{key}"
    return key


def _declared_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return _rule_of(field) or ("" if field.default in (None, (), {}) else _as_yaml(field.default))


def _rule_of(field: FieldInfo) -> str | None:
    return next((each.text for each in field.metadata if isinstance(each, DefaultRule)), None)


def _meaning(field: FieldInfo) -> str:
    choices = []
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            choices += [f"`{choice}`" for choice in get_args(annotation)]
    meaning = one_line(field.description)
    # A description names the choices itself if there are only one or two.
    return f"{meaning} Choices: {', '.join(choices)}." if len(choices) > 2 else meaning


def _as_yaml(value: object) -> str:
    # PyYAML ends a bare scalar with a document marker, so the value is dumped in a list whose brackets are removed.
    in_list = yaml.safe_dump([to_jsonable_python(value)], default_flow_style=True).strip()
    return f"`{in_list[1:-1]}`"


if __name__ == "__main__":
    print(reference(), end="")
