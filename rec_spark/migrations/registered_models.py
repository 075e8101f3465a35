"""Converts the metadata of a registered model to the newest format."""

import re
from collections.abc import Mapping

from rec_spark.migrations.documents import Fields, with_row_key_from_2

# The first release recorded only the import path of a model's predictor.
_FAMILY_BY_PACKAGE = {"serving": "recommender", "forecasting": "forecaster", "text": "text_classifier"}


def upgraded_metadata(metadata: Fields) -> Fields:
    """Formats 1 and 2 state no `format` in the metadata."""
    if "format" in metadata:
        return metadata
    family = metadata.get("family") or _FAMILY_BY_PACKAGE[metadata["predictor"].split(".")[1]]
    config, lineage = _with_defaults_of_format_2(metadata["config"]), with_row_key_from_2(metadata["lineage"])
    metadata = metadata | {"family": family, "config": config, "lineage": lineage}
    return (
        metadata if family == "forecaster" or metadata["lineage"].get("row_key") else _with_split_of_format_1(metadata)
    )


def _with_split_of_format_1(metadata: Fields) -> Fields:
    """Format 1 kept every list whole, let a stray row end a split, and took the first id for the user."""
    config, lineage = metadata["config"], metadata["lineage"]
    split = config["split"]
    if split["method"] == "last_n" and not split.get("by") and (ids := config["features"].get("categorical")):
        first = ids[0].get("column") or ids[0]["columns"][0]
        if not set(first) & set("*?"):
            config = config | {"split": split | {"by": first}}
    parameters = lineage.get("split", {}) | {"keeps_lists_whole": True, "ignores_strays": False}
    return metadata | {"config": config, "lineage": lineage | {"split": parameters}}


def _with_defaults_of_format_2(config: Fields) -> Fields:
    """A model's config holds only the keys that were set, so the defaults that have since changed are written out."""
    data = config.get("data", {})
    if joins := data.get("joins"):
        config = config | {"data": data | {"joins": [join | {"static": True} for join in joins]}}
    if "series" not in config:
        config = config | {"split": {"method": "random"} | config.get("split", {})}
    if candidates := config.get("candidates"):
        sources = [source | {"static": True} if source.get("source") else source for source in candidates["from"]]
        config = config | {"candidates": candidates | {"from": sources}}
    return config


def upgraded_folder_names(folders: Mapping[str, str]) -> dict[str, str]:
    """Formats 1 and 2 call the weights of the other models `rival0`, `rival1` and so on."""
    return {re.sub("^rival", "other_model", name): folder for name, folder in folders.items()}
