"""The base of every section of a config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from typing_extensions import Self

from rec_spark.errors import listing, suggestion


@dataclass(frozen=True)
class DefaultRule:
    """Annotates a key whose default is settled from other keys or from the data. The reference shows this text.

    The field's own value then applies only until the default is settled, or where the rule gives it.
    """

    text: str


@dataclass(frozen=True)
class AdjustedToData:
    """Annotates a key whose default is a starting value, which training may adjust to the data."""


FROM_THE_DATA = DefaultRule("from the data")


def as_list(value: Any) -> Any:
    """Accept a single name where a list of names is expected."""
    return [value] if isinstance(value, str) else value


class Section(BaseModel):
    """A section is frozen, refuses unknown keys, and is documented by its attributes' docstrings."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, settings: Any) -> Any:
        if isinstance(settings, dict):
            for key in settings:
                if key not in cls.known_keys():
                    raise ValueError(cls.explain_unknown(str(key)))
        return settings

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        hint = suggestion(key, cls.known_keys()) or f" The keys are {listing(cls.known_keys(), most=40)}."
        return f"there is no key {key!r}.{hint}"

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with these values for the keys that the user did not set. They still count as unset."""
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_construct(set(self.model_fields_set), **(dict(self) | unset))

    def _resolve(self, key: str, value: object) -> None:
        """Replace a key's value from within a validator, although the section is frozen."""
        self.__dict__[key] = value
