"""`rec-spark init`: a first config for a file, from the names of its columns and a sample of its rows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from pydantic import ValidationError

from rec_spark import storage
from rec_spark.config.data import ReadOptions
from rec_spark.config.load import describe, parse_config
from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.columns import column
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.session import get_session
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.reader import SourceReader

_SAMPLE = 10_000
_LABEL = r"label|rating|click(ed)?|is_?click(ed)?|liked?|converted|target|class|sentiment|stars|relevance"
_USER, _ITEM = (
    r"(user|customer|member|visitor|session)_?(id)?|uid",
    r"(item|movie|product|article|track|book)_?(id)?|sku|iid",
)
_TIME, _TARGET = (
    r"(event_?|created_?)?(time(stamp)?|date(time)?|at)|ts|ds|day|week|month",
    r"y|sales|demand|value|quantity|units",
)
# Each section, and the comment above it.
Sections = dict[str, tuple[Any, str]]


def write_config(source: str, output: str | None, overrides: Mapping[str, Any]) -> Path:
    """`overrides` are keys of `data` that say how to read the file."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", Path(storage.without_secrets(source)).name.split(".")[0]).strip("_") or "model"
    path = Path(output or f"{name}.yaml")
    if path.exists():
        raise RecSparkError(f"{path} exists already. Choose another with --output.")
    reading = {key.removeprefix("data."): value for key, value in overrides.items()}
    reading = ({"format": "criteo"} if _is_criteo(source) and not reading else {}) | reading
    rows = _sample(source, reading)
    if len(rows) == 0:
        raise RecSparkError(f"{source} has no rows.")
    sections = {"name": (name, ""), "data": ({"source": source, **reading}, "")} | _sections(rows)
    parse_config({key: value for key, (value, _) in sections.items()})
    lines = [f"# Run it with `rec-spark run {path.name}`. docs/config.md has every key."]
    for key, (value, comment) in sections.items():
        lines += [f"# {' '.join(comment.split())}"] * bool(comment)
        lines.append(
            yaml.safe_dump(
                {key: value},
                default_flow_style=None if key != "name" else False,
                sort_keys=False,
                allow_unicode=True,
                width=110,
            ).rstrip()
        )
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def _is_criteo(source: str) -> bool:
    """Its logs have no header and no suffix, and are known by their shape."""
    if not Path(source).expanduser().is_file():
        return False
    with storage.open_file(storage.absolute(source), compression=None if source.endswith(".zip") else "infer") as file:
        return bool(re.fullmatch(rb"[01](\t-?\d*){13}(\t[0-9a-f]*){26}\r?\n", file.readline(4096)))


def _sample(source: str, reading: dict[str, Any]) -> pd.DataFrame:
    """The first rows, as text."""
    try:
        settings = ReadOptions.model_validate(reading)
    except ValidationError as error:
        raise RecSparkError(describe(error)) from None
    with short_spark_errors(f"reading {storage.without_secrets(source)}"):
        cache = storage.absolute("work/_downloads")
        frame = SourceReader(get_session(paths=[source]), settings, cache, numbers=["*"]).open(source).frame
        names = [name for name in frame.columns if name != FAULT]
        return frame.select(*(column(name).cast("string") for name in names)).limit(_SAMPLE).toArrow().to_pandas()


def _sections(rows: pd.DataFrame) -> Sections:
    def named(pattern: str) -> str | None:
        return next((name for name in rows if re.fullmatch(pattern, re.sub(r"[ .-]", "_", name.lower()))), None)

    label, user, item, time, target = map(named, (_LABEL, _USER, _ITEM, _TIME, _TARGET))
    kinds = {name: _kind(name, rows[name].dropna()) for name in rows if name not in (label, time)}
    kinds |= dict.fromkeys(filter(None, (user, item)), "categorical")
    texts = [name for name, kind in kinds.items() if kind == "text"]
    if label and texts and not (user and item):
        return {
            "label": ({"column": label}, "Each text's class."),
            "features": ({"text": texts[:1]}, ""),
            "model": (
                {"type": "text_classifier", "pretrained": "google-bert/bert-base-cased"},
                "Any Hugging Face model, or a folder.",
            ),
        }
    if time and target and not label and (ids := [name for name in kinds if name != target]):
        return _forecast(rows, next((name for name in ids if kinds[name] == "categorical"), ids[0]), time, target)
    if not label and not (user and item):
        raise RecSparkError(
            f"None of {listing(rows.columns)} reads as a label, or as a user and an item. Name the columns "
            "with such as --set 'data.columns=[userId, itemId, rating]', and if it has a header --set data.header=true."
        )

    sections: Sections = {}
    if label:
        is_binary = set(rows[label].dropna().str.lower()) <= {"0", "1", "0.0", "1.0", "true", "false"}
        comment = (
            "What is predicted." if is_binary else "1 at or above the training mean. A number sets another threshold."
        )
        sections["label"] = ({"column": label} | ({} if is_binary else {"binarize": "mean"}), comment)
    used = {
        name: kind
        for name, kind in kinds.items()
        if kind in ("categorical", "numeric", "multi_hot") and (label or name in (user, item))
    }
    features = {kind: [name for name in used if used[name] == kind] for kind in dict.fromkeys(used.values())}
    left = [name for name in kinds if name not in used]
    sections["features"] = (
        features,
        "Keep only what is known at the moment of scoring." + f" Left out: {listing(left)}." * bool(left),
    )
    if set(used) == {user, item}:
        model = {"type": "two_tower", "query": [user], "candidate": [item]} | ({} if label else {"loss": "softmax"})
        return sections | {"model": (model, "Two towers can also `recommend`.")}
    return sections | {"model": ({"type": "wide_deep"}, "Or dlrm, dcn, or two_tower with its query and candidate.")}


def _kind(name: str, values: pd.Series) -> str | None:
    if values.nunique() < 2:
        return None
    is_number = pd.to_numeric(values.str.replace(",", "."), errors="coerce").notna().mean() > 0.99
    is_code = (
        re.search(r"(?i:(^|[_ .])id$|zip|code)|[a-z]Id$|^C\d+$", name) or values.str.fullmatch(r"0\d+|\d{16,}").any()
    )
    if is_number and not is_code:
        return "numeric"
    if values.str.contains("|", regex=False).mean() > 0.05 or values.str.startswith("[").all():
        return "multi_hot"
    if values.str.count(" ").mean() >= 3:
        return "text"
    # A value that never repeats teaches nothing.
    return None if values.is_unique and len(values) > 100 and not re.fullmatch(r"C\d+", name) else "categorical"


def _forecast(rows: pd.DataFrame, key: str, time: str, target: str) -> Sections:
    times = rows[time][rows[key] == rows[key].iloc[0]].drop_duplicates()
    frequency: int | str = 1
    season = 1
    if not times.str.fullmatch(r"\d{1,7}").all():
        hours = pd.to_datetime(times, errors="coerce").sort_values().diff().min() / pd.Timedelta(hours=1)
        steps = {1: ("h", 24), 24: ("D", 7), 168: ("W", 1), 720: ("M", 12), 2184: ("Q", 4), 8760: ("Y", 1)}
        frequency, season = steps[min(steps, key=lambda own: abs(own - (hours if hours > 0 else 24)) / own)]
    series = {
        "id": key,
        "time": time,
        "target": target,
        "frequency": frequency,
        "season": season,
        "horizon": max(season, 4),
    }
    return {
        "series": (series, "Set the horizon. Covariates go in `future`, `past` and `static`."),
        "model": ({"type": "nhits"}, "Or lstm."),
    }
