"""Small JSON documents that one process stores and another reads, perhaps in a later release."""

import json
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from rec_spark import storage
from rec_spark.errors import RecSparkError


class Record(BaseModel):
    """An immutable value that can be part of a document."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", use_attribute_docstrings=True)


class Document(Record):
    """A record with a file of its own, which states the version of its format."""

    FORMAT: ClassVar[int] = 1

    def write(self, path: str) -> None:
        fields = {"format": self.FORMAT, **json.loads(self.model_dump_json())}
        with storage.replacing(path) as file:
            file.write(json.dumps(fields, indent=1).encode())

    @classmethod
    def read(cls, path: str) -> Self:
        fields = json.loads(storage.read_bytes(path))
        found = fields.pop("format", None)
        if found != cls.FORMAT:
            raise RecSparkError(
                f"{path} is in format {found}, and this release of rec_spark reads format {cls.FORMAT}. "
                "Upgrade rec_spark."
            )
        return cls.model_validate(fields)

    @classmethod
    def read_if_present(cls, path: str) -> Self | None:
        return cls.read(path) if storage.exists(path) else None
