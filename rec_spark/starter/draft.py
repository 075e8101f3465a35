"""A config in the making, with a comment that gives the reason for each choice."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from rec_spark.errors import listing

_WIDTH = 110


@dataclass
class Draft:
    sections: dict[str, Any]
    comments: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def set(self, section: str, reason: str, /, **keys: Any) -> None:
        self.sections.setdefault(section, {}).update(keys)
        self.comments[section].append(reason)

    def keep_rows(self, condition: str, reason: str) -> None:
        conditions = [self.sections["data"].get("where"), condition]
        self.set("data", reason, where=" AND ".join(filter(None, conditions)))

    def leave_out(self, section: str, reasons: Mapping[str, str]) -> None:
        for reason in dict.fromkeys(reasons.values()):
            names = [name for name in reasons if reasons[name] == reason]
            self.comments[section].append(f"Left out, as {reason}: {listing(names)}.")

    def to_yaml(self) -> str:
        lines = []
        for key, value in self.sections.items():
            for comment in self.comments[key]:
                # A comment may quote a column's name, which can hold any character.
                printable = "".join(character if character.isprintable() else " " for character in comment)
                lines += textwrap.wrap(printable, _WIDTH, initial_indent="# ", subsequent_indent="# ")
            # The innermost collections are written inline, which for `name` would be the whole mapping.
            flow_style = False if key == "name" else None
            text = yaml.safe_dump(
                {key: value}, default_flow_style=flow_style, sort_keys=False, allow_unicode=True, width=_WIDTH
            )
            lines.append(text.rstrip())
        return "\n".join(lines) + "\n"
