"""From a YAML file and its overrides to a checked config."""

import copy
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import yaml
from pydantic import ValidationError

from rec_spark import storage
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.model import FORECASTERS, TEXT_MODELS
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.config.root import Config
from rec_spark.config.text import TextConfig
from rec_spark.errors import RecSparkError, remember_passwords


def load_config(path: str | PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    remember_passwords(str(path))
    name = storage.without_secrets(str(path))
    try:
        content = storage.read_bytes(storage.absolute(str(path)))
    except RecSparkError:
        raise
    except Exception as error:
        # Each store's client has errors of its own, and those of HTTP repeat the URL in ways that cannot be redacted.
        cause = (error.strerror or "no such file") if isinstance(error, OSError) else type(error).__name__
        raise RecSparkError(f"Cannot read the config {name}: {cause}.") from None
    return parse_config(_parse_yaml(content, name), overrides)


def parse_config(settings: Any, overrides: Mapping[str, Any] | None = None) -> Config:
    """Check `settings`, after setting each `key.path` of `overrides`."""
    if not isinstance(settings, Mapping):
        raise RecSparkError("A config is a mapping with the keys name, data, label, features and model.")
    remember_passwords([settings, overrides])
    # A section whose every line is commented out reads as null.
    settings = {key: copy.deepcopy(value) for key, value in settings.items() if value is not None}
    for key, value in (overrides or {}).items():
        *parents, last = key.split(".")
        section = settings
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise RecSparkError(f"Cannot set {key}: {parent} is not a section. Set the whole of {parent}.")
        section[last] = value
    try:
        return _family_of(settings).model_validate(settings)
    except ValidationError as error:
        raise RecSparkError(describe(error)) from None


def _family_of(settings: dict[str, Any]) -> type[Config]:
    model, features = (own if isinstance(own := settings.get(key), dict) else {} for key in ("model", "features"))
    if "series" in settings or model.get("type") in FORECASTERS:
        return ForecastConfig
    return TextConfig if model.get("type") in TEXT_MODELS or "text" in features else RecommenderConfig


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`key.path=value` pairs from the command line. A value is YAML, and text where it is not valid YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        # The only `=` may be that of a URL's query.
        if not equals or storage.is_url(key):
            shown = storage.without_secrets(assignment)
            raise RecSparkError(f"--set takes key.path=value, such as train.epochs=3, but got {shown!r}.")
        try:
            # YAML reads a lone `|` as the start of a block, and `::` as a mapping, but here they are separators.
            overrides[key.strip()] = value if key.endswith(("separator", "where")) else yaml.safe_load(value)
        except (yaml.YAMLError, ValueError):
            overrides[key.strip()] = value
    return overrides


def _parse_yaml(content: bytes, path: str) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecSparkError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except ValueError as error:
        raise RecSparkError(f"{path} has a date that does not exist: {error}.") from None
    except yaml.YAMLError:
        raise RecSparkError(f"{path} is not text in UTF-8.") from None


def describe(error: ValidationError) -> str:
    """One line for each faulty key. A key that may be of several types fails once for each, under the type's name."""
    faults: dict[str, list[str]] = {}
    for fault in error.errors():
        steps = [str(step) for step in fault["loc"]]
        key = ".".join(step for step in steps if "[" not in step and step not in ("str", "float", "bool", "int"))
        key = key.removesuffix(".constrained-int").removesuffix(".constrained-float")
        message = fault["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
        faults.setdefault(key, []).append("this key is required" if fault["type"] == "missing" else message)
    lines = [f"{key}{': ' if key else ''}{', or: '.join(messages)}" for key, messages in faults.items()]
    return "\n".join(line if line.endswith((".", "?")) else f"{line}." for line in lines)
