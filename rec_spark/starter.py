"""`rec-spark init`: a first config for a file, from the names of its columns and a sample of its rows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml
from pydantic import ValidationError

from rec_spark import storage
from rec_spark.config.data import ReadOptions
from rec_spark.config.load import describe_validation_error, parse_config
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import column
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.session import get_session
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.reader import SourceReader

_SAMPLE_SIZE = 10_000
# These patterns match the usual names of the columns in each role.
_LABEL = r"label|rating|click(ed)?|is_?click(ed)?|liked?|converted|target|class|sentiment|stars|relevance"
_USER = r"(user|customer|member|visitor|session)_?(id)?|uid"
_ITEM = r"(item|movie|product|article|track|book)_?(id)?|sku|iid"
_TIME = r"(event_?|created_?)?(time(stamp)?|date(time)?|at)|ts|ds|day|week|month"
_TARGET = r"y|sales|demand|value|quantity|units"

_BINARY_VALUES = {"0", "1", "0.0", "1.0", "true", "false"}
# The frequency and the season length of a series, by the number of hours between its rows.
_FREQUENCIES = {1: ("h", 24), 24: ("D", 7), 168: ("W", 1), 720: ("M", 12), 2184: ("Q", 4), 8760: ("Y", 1)}


class _Section(NamedTuple):
    """The value of a top-level config key, and the comment to write above it."""

    value: Any
    comment: str = ""


def write_config(source: str, output: str | None, overrides: Mapping[str, Any]) -> Path:
    """Write a config for `source` and return its path. `overrides` are keys of `data` that say how to read it."""
    stem = Path(storage.without_secrets(source)).name.split(".")[0]
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_") or "model"
    path = Path(output or f"{name}.yaml")
    if path.exists():
        raise RecSparkError(f"{path} exists already. Choose another with --output.")
    read_options = {key.removeprefix("data."): value for key, value in overrides.items()}
    if _is_criteo(source) and not read_options:
        read_options = {"format": "criteo"}
    sample = _read_sample(source, read_options)
    if len(sample) == 0:
        raise RecSparkError(f"{source} has no rows.")
    sections = {"name": _Section(name), "data": _Section({"source": source, **read_options})} | _guess_sections(sample)
    parse_config({key: section.value for key, section in sections.items()})
    header = f"# Run it with `rec-spark run {path.name}`. docs/config.md has every key.\n"
    path.write_text(header + _to_yaml(sections), encoding="utf-8")
    return path


def _to_yaml(sections: dict[str, _Section]) -> str:
    lines = []
    for key, section in sections.items():
        if section.comment:
            # A comment may quote a column name that has a line break.
            lines.append(f"# {' '.join(section.comment.split())}")
        # The innermost collections are written inline, which for `name` would be the whole mapping.
        flow_style = False if key == "name" else None
        text = yaml.safe_dump(
            {key: section.value}, default_flow_style=flow_style, sort_keys=False, allow_unicode=True, width=110
        )
        lines.append(text.rstrip())
    return "\n".join(lines) + "\n"


def _is_criteo(source: str) -> bool:
    """Recognise a Criteo click log by its first line, since it has no header and no file extension."""
    if not Path(source).expanduser().is_file():
        return False
    with storage.open_file(storage.absolute(source), compression=None if source.endswith(".zip") else "infer") as file:
        return bool(re.fullmatch(rb"[01](\t-?\d*){13}(\t[0-9a-f]*){26}\r?\n", file.readline(4096)))


def _read_sample(source: str, read_options: dict[str, Any]) -> pd.DataFrame:
    """Return the first rows of a source, with every value as a string."""
    try:
        options = ReadOptions.model_validate(read_options)
    except ValidationError as error:
        raise RecSparkError(describe_validation_error(error)) from None
    with short_spark_errors(f"reading {storage.without_secrets(source)}"):
        cache = storage.absolute("work/_downloads")
        reader = SourceReader(get_session(paths=[source]), options, cache, numbers=["*"], is_preview=True)
        frame = reader.open(source).frame
        as_strings = [column(name).cast("string") for name in frame.columns if name != FAULT]
        return frame.select(*as_strings).limit(_SAMPLE_SIZE).toArrow().to_pandas()


def _guess_sections(sample: pd.DataFrame) -> dict[str, _Section]:
    """Choose a text classifier, a forecaster or a recommender, according to the roles of the columns."""
    label = _find_column(sample, _LABEL)
    user = _find_column(sample, _USER)
    item = _find_column(sample, _ITEM)
    time = _find_column(sample, _TIME)
    target = _find_column(sample, _TARGET)
    has_user_and_item = bool(user and item)

    kinds = {name: _feature_kind(name, sample[name].dropna()) for name in sample if name not in (label, time)}
    kinds |= {name: "categorical" for name in (user, item) if name}
    text_columns = [name for name, kind in kinds.items() if kind == "text"]
    if label and text_columns and not has_user_and_item:
        return _text_classifier_sections(label, text_columns[0])

    id_columns = [name for name in kinds if name != target]
    if time and target and id_columns and not label:
        series_id = next((name for name in id_columns if kinds[name] == "categorical"), id_columns[0])
        return _forecaster_sections(sample, series_id, time, target)

    if not label and not has_user_and_item:
        raise RecSparkError(
            f"None of {listing(sample.columns)} reads as a label, or as a user and an item. Name the columns, for "
            "example with --set 'data.columns=[userId, itemId, rating]'. If the file has a header, add "
            "--set data.header=true."
        )
    return _recommender_sections(sample, kinds, label=label, user=user, item=item)


def _find_column(sample: pd.DataFrame, pattern: str) -> str | None:
    for name in sample:
        if re.fullmatch(pattern, re.sub(r"[ .-]", "_", name.lower())):
            return name
    return None


def _feature_kind(name: str, values: pd.Series) -> str | None:
    """Guess a column's kind of feature, or return None if a model could learn nothing from it."""
    if values.nunique() < 2:
        return None
    is_number = pd.to_numeric(values.str.replace(",", "."), errors="coerce").notna().mean() > 0.99
    is_named_like_id = re.search(r"(?i:(^|[_ .])id$|zip|code)|[a-z]Id$|^C\d+$", name)
    # A number with a leading zero or with 16 digits or more is a code, not a quantity.
    is_code = is_named_like_id or values.str.fullmatch(r"0\d+|\d{16,}").any()
    if is_number and not is_code:
        return "numeric"
    if values.str.contains("|", regex=False).mean() > 0.05 or values.str.startswith("[").all():
        return "multi_hot"
    if values.str.count(" ").mean() >= 3:
        return "text"
    # A model learns nothing from values that never repeat. Criteo's columns C1 to C26 are always kept.
    if values.is_unique and len(values) > 100 and not re.fullmatch(r"C\d+", name):
        return None
    return "categorical"


def _text_classifier_sections(label: str, text_column: str) -> dict[str, _Section]:
    model = {"type": "text_classifier", "pretrained": "google-bert/bert-base-cased"}
    return {
        "label": _Section({"column": label}, "This column holds each text's class."),
        "features": _Section({"text": [text_column]}),
        "model": _Section(model, "`pretrained` can be any Hugging Face model, or a local folder."),
    }


def _recommender_sections(
    sample: pd.DataFrame, kinds: dict[str, str | None], *, label: str | None, user: str | None, item: str | None
) -> dict[str, _Section]:
    sections = {}
    if label:
        sections["label"] = _label_section(label, sample[label])

    features: dict[str, list[str]] = {}
    left_out = []
    for name, kind in kinds.items():
        # With no label, the only possible task is retrieval from the user and item ids.
        if kind in ("categorical", "numeric", "multi_hot") and (label or name in (user, item)):
            features.setdefault(kind, []).append(name)
        else:
            left_out.append(name)
    comment = "Keep only the features that are known at the moment of scoring."
    if left_out:
        comment += f" Left out: {listing(left_out)}."
    sections["features"] = _Section(features, comment)

    if kinds.keys() - left_out == {user, item}:
        model = {"type": "two_tower", "query": [user], "candidate": [item]}
        if not label:
            model["loss"] = "softmax"
        sections["model"] = _Section(model, "A two-tower model also works with `rec-spark recommend`.")
    else:
        alternatives = "Other types include dlrm, dcn, and two_tower, which needs `query` and `candidate`."
        sections["model"] = _Section({"type": "wide_deep"}, alternatives)
    return sections


def _label_section(label: str, values: pd.Series) -> _Section:
    if set(values.dropna().str.lower()) <= _BINARY_VALUES:
        return _Section({"column": label}, "The model predicts this column.")
    return _Section(
        {"column": label, "binarize": "mean"},
        "The label is 1 at or above the training mean. Set `binarize` to a number for another threshold.",
    )


def _forecaster_sections(sample: pd.DataFrame, series_id: str, time: str, target: str) -> dict[str, _Section]:
    in_first_series = sample[series_id] == sample[series_id].iloc[0]
    frequency, season = _guess_frequency_and_season(sample[time][in_first_series].drop_duplicates())
    series = {
        "id": series_id,
        "time": time,
        "target": target,
        "frequency": frequency,
        "season": season,
        "horizon": max(season, 4),
    }
    return {
        "series": _Section(series, "Set the horizon. Covariates go in `future`, `past` and `static`."),
        "model": _Section({"type": "nhits"}, "The type can also be lstm."),
    }


def _guess_frequency_and_season(times: pd.Series) -> tuple[int | str, int]:
    # Small integers are step numbers, not timestamps.
    if times.str.fullmatch(r"\d{1,7}").all():
        return 1, 1
    smallest_gap = pd.to_datetime(times, errors="coerce").sort_values().diff().min() / pd.Timedelta(hours=1)
    # The gap is NaN if fewer than two times can be parsed. The series is then taken to be daily.
    hours = smallest_gap if smallest_gap > 0 else 24
    nearest = min(_FREQUENCIES, key=lambda interval: abs(interval - hours) / interval)
    return _FREQUENCIES[nearest]
