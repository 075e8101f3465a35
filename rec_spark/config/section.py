"""The base of every section of a config."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from rec_spark.errors import listing, suggestion


def as_list(given: Any) -> Any:
    """One name, where a list of them belongs."""
    return [given] if isinstance(given, str) else given


class Section(BaseModel):
    """Frozen, documented by its attributes' docstrings, and closed to unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(cls.explain_unknown(str(key)))
        return given

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        hint = suggestion(key, cls.model_fields) or f" The keys are {listing(cls.model_fields, most=40)}."
        return f"there is no key {key!r}.{hint}"
