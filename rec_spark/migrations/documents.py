"""Converts the fields of a stored JSON document to the newest format, as the document is read."""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

# In format 2, a sequence model took the events of one instant in the order of their file.
_IN_SOURCE_ORDER = {"ties_in_source_order": True}


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def with_row_key_from_2(fields: Fields) -> Fields:
    return fields | {"row_key": fields["row_key"] | _IN_SOURCE_ORDER} if fields.get("row_key") else fields


def _ingest_from_2(fields: Fields) -> Fields:
    production = fields.get("production")
    return with_row_key_from_2(fields) | {"production": production and _ingest_from_2(production)}


def _prepare_from_1(fields: Fields) -> Fields:
    return _without(fields, "example", "cutoffs") | {"split": {"cutoffs": fields["cutoffs"]}}


def _prepare_from_2(fields: Fields) -> Fields:
    renamed = {"trend": fields.get("recency"), "series_tally": fields.get("counts", {})}
    return _without(fields, "defaults_edition", "recency", "counts") | renamed


def _job_from_2(fields: Fields) -> Fields:
    return _without(fields, "starts_at_prior")


def _outcome_from_2(fields: Fields) -> Fields:
    """The first release did not record the length of a run's schedule."""
    return fields | {"schedule_length": fields.get("schedule_length") or fields["steps"]}


def _train_from_2(fields: Fields) -> Fields:
    fits = {name: fit | {"outcome": _outcome_from_2(fit["outcome"])} for name, fit in fields["fits"].items()}
    return fields | {"fits": fits, "lineage": with_row_key_from_2(fields["lineage"])}


def _train_from_1(fields: Fields) -> Fields:
    return _without(fields, "example")


def _evaluate_from_2(fields: Fields) -> Fields:
    """The examples had users' ids."""
    return _without(fields, "examples")


def _weights_from_2(fields: Fields) -> Fields:
    return _without(fields, "options_format")


def _features_from_2(fields: Fields) -> Fields:
    numeric = [_without(feature, "reach") | {"bound": feature["reach"]} for feature in fields["numeric"]]
    ids = [each | {"rule": each["rule"] | _IN_SOURCE_ORDER} if each.get("rule") else each for each in fields["ids"]]
    return fields | {"numeric": numeric, "ids": ids}


def _series_from_2(fields: Fields) -> Fields:
    """A form with no zone stood for UTC, but a request's own zone overruled it. The first release stored no form."""
    is_anchored = fields.get("edition", 1) > 1
    form = fields.get("time_form", {})
    converted = {"is_anchored": is_anchored, "checks_ending": False}
    if (is_anchored or form) and not form.get("zone"):
        fields = fields | {"time_form": form | {"zone": "UTC"}, "follows_request_zone": True}
    return _without(fields, "edition") | converted


# By the name of a document's class, the conversion from each format to the next, where the two differ.
_CONVERSIONS: dict[str, dict[int, Callable[[Fields], Fields]]] = {
    "IngestManifest": {2: _ingest_from_2},
    "PrepareManifest": {1: _prepare_from_1, 2: _prepare_from_2},
    "RefitManifest": {2: _prepare_from_2},
    "Job": {2: _job_from_2},
    "Outcome": {2: _outcome_from_2},
    "TrainManifest": {1: _train_from_1, 2: _train_from_2},
    "EvaluateManifest": {2: _evaluate_from_2},
    "SeriesSpec": {2: _series_from_2},
    "Weights": {2: _weights_from_2},
    "FittedFeatures": {2: _features_from_2},
}


def upgraded(document: str, fields: Fields, stored_format: int) -> Fields:
    for source_format, convert in sorted(_CONVERSIONS.get(document, {}).items()):
        if stored_format <= source_format:
            fields = convert(fields)
    return fields
