"""Small JSON documents that one process stores and another reads, perhaps in a later release."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from rec_spark import storage
from rec_spark.errors import RecSparkError

NEWEST_FORMAT = 2


def added(default: Any, *, in_format: int) -> Any:
    """Declare a config key or a stored field that format 1 did not have.

    At its default the field is left out of every dump, so fingerprints and stored documents stay as they were. With
    any other value, the document that holds it is written in `in_format`, which older releases refuse.
    """
    return Field(default, exclude_if=lambda value: value == default, json_schema_extra={"in_format": in_format})


def format_needed_by(value: object) -> int:
    """Return the oldest format that can express a value and everything in it."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return max(map(format_needed_by, value), default=1)
    if not isinstance(value, BaseModel):
        return 1
    needed = 1
    for name, field in type(value).model_fields.items():
        field_value = getattr(value, name)
        needed = max(needed, format_needed_by(field_value))
        if isinstance(field.json_schema_extra, dict) and field_value != field.default:
            needed = max(needed, int(str(field.json_schema_extra.get("in_format", 1))))
    return needed


class Record(BaseModel):
    """An immutable value that can be nested in a document. An unknown field is an error, and is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants", use_attribute_docstrings=True)


class Document(Record):
    """A record with a file of its own, which states the version of its format."""

    FORMAT: ClassVar[int] = 1
    """The format of the class's required fields. A file in an older format passes through `upgrade`."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], stored_format: int) -> dict[str, Any]:
        """Convert the fields of a file in an older format to those of `FORMAT`."""
        return fields

    def write(self, path: str) -> None:
        fields = {"format": max(self.FORMAT, format_needed_by(self)), **json.loads(self.model_dump_json())}
        with storage.atomic_write(path) as file:
            file.write(json.dumps(fields, indent=1).encode())

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            fields = json.loads(storage.read_bytes(path))
            stored_format = int(fields.pop("format"))
            if stored_format < cls.FORMAT:
                fields = cls.upgrade(fields, stored_format)
            if stored_format <= NEWEST_FORMAT:
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            cause = " ".join(str(error).splitlines()[:3])
            raise RecSparkError(f"{path} is damaged, or was not written by rec_spark: {cause}") from error
        raise RecSparkError(
            f"{path} is in format {stored_format}, and this release of rec_spark reads formats up to {NEWEST_FORMAT}. "
            "Upgrade rec_spark."
        )

    @classmethod
    def read_if_present(cls, path: str) -> Self | None:
        return cls.read(path) if storage.exists(path) else None
