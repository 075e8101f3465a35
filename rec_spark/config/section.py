"""The base of every section of a config."""

from collections.abc import Mapping
from typing import Any, Self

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

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with these values for the keys that the user did not set. They still count as unset."""
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_construct(set(self.model_fields_set), **(dict(self) | unset))

    def _resolve(self, key: str, value: object) -> None:
        """Replace a key's value from within a validator, although the section is frozen."""
        self.__dict__[key] = value
