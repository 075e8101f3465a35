"""Small JSON documents that one process stores and another reads, perhaps in a later release."""

import json

from pydantic import BaseModel, ConfigDict
from typing_extensions import Self

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.migrations.documents import upgraded

FORMAT = 3


class Record(BaseModel):
    """An immutable value that can be nested in a document. An unknown field is an error, and is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants", use_attribute_docstrings=True)


class Document(Record):
    """A record with a file of its own, which states the version of its format."""

    def write(self, path: str) -> None:
        fields = {"format": FORMAT, **json.loads(self.model_dump_json())}
        with storage.atomic_write(path) as file:
            file.write(json.dumps(fields, indent=1).encode())

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            fields = json.loads(storage.read_bytes(path))
            stored_format = int(fields.pop("format"))
            if stored_format <= FORMAT:
                return cls.model_validate(upgraded(cls.__name__, fields, stored_format))
        except (ValueError, KeyError, TypeError) as error:
            cause = " ".join(str(error).splitlines()[:3])
            raise RecSparkError(f"{path} is damaged, or was not written by rec_spark: {cause}") from error
        raise RecSparkError(
            f"{path} is in format {stored_format}, and this release of rec_spark reads formats up to {FORMAT}. "
            "Upgrade rec_spark."
        )

    @classmethod
    def read_if_present(cls, path: str) -> Self | None:
        return cls.read(path) if storage.exists(path) else None
