"""Write the config that `init` has drafted, once it is known to fit the source."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rec_spark import storage
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.load import parse_config
from rec_spark.datasets.opening import open_sources
from rec_spark.errors import RecSparkError
from rec_spark.lake.faults import short_spark_errors
from rec_spark.sources.footprints import footprint_of_file
from rec_spark.stages.outputs import refuse_protected
from rec_spark.starter.choices import Roles, Task
from rec_spark.starter.draft import Draft
from rec_spark.starter.forecaster import draft_forecaster, leave_out_faulty_series
from rec_spark.starter.joins import draft_joins
from rec_spark.starter.labelled import draft_recommender, draft_sequence_model, draft_text_classifier
from rec_spark.starter.roles import settle_roles, with_lists_exploded
from rec_spark.starter.sample import read_sample
from rec_spark.workspace.context import Context


def write_config(
    source: str,
    output: str | None,
    overrides: Mapping[str, Any],
    given: Roles,
    task: Task | None,
    *,
    overwrite: bool = False,
) -> Path:
    """Write a config for `source` and return its path. `overrides` are `data`'s reading keys and its joins."""
    stem = Path(storage.without_secrets(source)).name.split(".")[0]
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_") or "model"
    path = Path(output or f"{name}.yaml")
    if path.is_dir():
        raise RecSparkError(f"{path} is a folder. Name a file with --output.")
    if path.exists() and not overwrite:
        raise RecSparkError(f"{path} exists already. Choose another with --output, or replace it with --overwrite.")
    read_options = {key.removeprefix("data."): value for key, value in overrides.items()}
    joins = read_options.pop("joins", None)
    other_keys = {key: read_options.pop(key) for key in ("max_rejected", "list_separator") if key in read_options}
    with short_spark_errors(f"reading {storage.without_secrets(source)}"):
        sample = read_sample(source, read_options, wanted=[column for column in asdict(given).values() if column])
        is_sequence = False
        if task not in (Task.FORECAST, Task.TEXT) and not (given.text or given.series or given.target):
            sample, given, is_sequence = with_lists_exploded(sample, given, other_keys.get("list_separator"))
        roles, task = settle_roles(sample, given, task)
        draft = Draft({"name": name, "data": {"source": source, **sample.read_options, **other_keys}})
        if task == Task.FORECAST:
            draft_forecaster(draft, sample, roles)
        elif task == Task.TEXT:
            draft_text_classifier(draft, sample, roles, given)
        elif is_sequence:
            draft_sequence_model(draft, sample, str(roles.user), str(roles.item), roles.time)
        else:
            draft_recommender(draft, sample, roles, task)
        if joins:
            series = draft.sections.get("series", {})
            time = series["time"] if isinstance(series.get("frequency"), str) else draft.sections["data"].get("time")
            draft_joins(draft, joins, time=time)

        config = parse_config(draft.sections)
        if path.exists():
            refuse_protected(Context(config), str(path), footprint_of_file(storage.absolute(str(path))), {})
        if isinstance(config, ForecastConfig):
            leave_out_faulty_series(draft, config)
        elif sample.is_whole:
            open_sources(Context(config))["train"].audit.require_at_most(config.data.max_rejected)
    header = f"# The task is {task}; --task chooses another. Run it with `rec-spark run {path.name}`.\n"
    path.write_text(header + draft.to_yaml(), encoding="utf-8")
    return path
