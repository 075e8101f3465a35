"""Loading a YAML file, applying overrides to it, and validating the result."""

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
        # Each store's client raises its own error types. HTTP errors repeat the URL in forms that cannot be redacted,
        # so their text is not shown.
        cause = (error.strerror or "no such file") if isinstance(error, OSError) else type(error).__name__
        raise RecSparkError(f"Cannot read the config {name}: {cause}.") from None
    return parse_config(_parse_yaml(content, name), overrides)


def parse_config(settings: Any, overrides: Mapping[str, Any] | None = None) -> Config:
    """Validate `settings` as a config, after applying `overrides`, whose keys are paths such as `train.epochs`."""
    if not isinstance(settings, Mapping):
        raise RecSparkError("A config is a mapping with the keys name, data, label, features and model.")
    remember_passwords([settings, overrides])
    # A section whose every line is commented out reads as null.
    settings = {key: copy.deepcopy(value) for key, value in settings.items() if value is not None}
    for key, value in (overrides or {}).items():
        _apply_override(settings, key, value)
    try:
        return _config_class(settings).model_validate(settings)
    except ValidationError as error:
        raise RecSparkError(describe_validation_error(error)) from None


def _apply_override(settings: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    section = settings
    for parent in parents:
        section = section.setdefault(parent, {})
        if not isinstance(section, dict):
            raise RecSparkError(f"Cannot set {key}: {parent} is not a section. Set the whole of {parent}.")
    section[last] = value


def _config_class(settings: dict[str, Any]) -> type[Config]:
    """Infer the family of models from settings that have not been validated yet."""
    model = settings.get("model")
    model_type = model.get("type") if isinstance(model, dict) else None
    if "series" in settings or model_type in FORECASTERS:
        return ForecastConfig
    features = settings.get("features")
    if model_type in TEXT_MODELS or (model_type is None and isinstance(features, dict) and "text" in features):
        return TextConfig
    return RecommenderConfig


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the command line's `key.path=value` pairs. A value that is not valid YAML is kept as text."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        # If the key is a URL, the `=` belongs to its query string and nothing is being assigned.
        if not equals or storage.is_url(key):
            shown = storage.without_secrets(assignment)
            raise RecSparkError(f"--set takes key.path=value, such as train.epochs=3, but got {shown!r}.")
        try:
            # YAML reads a lone `|` as the start of a block, and `::` as a mapping, but here they are delimiters.
            is_text = key.endswith(("separator", "where")) or (key.endswith("quote") and len(value) < 2)
            overrides[key.strip()] = value if is_text else yaml.safe_load(value)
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


def describe_validation_error(error: ValidationError) -> str:
    """Return a message with one line for each invalid key."""
    messages_by_key: dict[str, list[str]] = {}
    for fault in error.errors():
        if fault["type"] == "missing":
            message = "this key is required"
        else:
            message = fault["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
        messages_by_key.setdefault(_key_at(fault["loc"]), []).append(message)

    lines = []
    for key, messages in messages_by_key.items():
        line = ", or: ".join(messages)
        if key:
            line = f"{key}: {line}"
        lines.append(line if line.endswith((".", "?")) else f"{line}.")
    return "\n".join(lines)


def _key_at(location: tuple[int | str, ...]) -> str:
    """Return the dotted config key at the location of a pydantic error."""
    # A key with a union type fails once for each member of the union, and the location includes that member's name.
    steps = [str(step) for step in location]
    key = ".".join(step for step in steps if "[" not in step and step not in ("str", "float", "bool", "int"))
    return key.removesuffix(".constrained-int").removesuffix(".constrained-float")
