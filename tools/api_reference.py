"""Print docs/api.md, from the docstrings of `Pipeline`, `Result` and `assign_arms`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

from rec_spark import Pipeline, Result, assign_arms
from tools.markdown import markdown_table, one_line

_INTRODUCTION = """# Python API

`make docs` generates this page from the code. [Commands](commands.md#python) has an example and the other public names.
"""


def reference() -> str:
    blocks = [_INTRODUCTION, "## `Pipeline`\n", f"{inspect.getdoc(Pipeline)}\n"]
    for name in vars(Pipeline):
        if name == "__init__":
            blocks += _method("Pipeline", Pipeline.__init__)
        elif not name.startswith("_"):
            blocks += _method(f"Pipeline.{name}", getattr(Pipeline, name))
    fields = [(f"`{name}`", one_line(field.description)) for name, field in Result.model_fields.items()]
    if undescribed := [name for name, description in fields if not description]:
        raise ValueError(f"Result has no docstring for {', '.join(undescribed)}.")
    blocks += ["## `Result`\n", f"{inspect.getdoc(Result)}\n", markdown_table(("Field", "Holds"), fields)]
    return "\n".join([*blocks, "## Functions\n", *_method("assign_arms", assign_arms)])


def _method(title: str, method: Callable[..., Any]) -> list[str]:
    """The docstring is in Google's style, and its `Args:` must describe every parameter, in order."""
    text, _, returned = (inspect.getdoc(method) or "").partition("\n\nReturns:\n")
    summary, _, arguments = text.partition("\n\nArgs:\n")
    described = re.findall(r"^(\w+): (.*(?:\n +.*)*)", textwrap.dedent(arguments), re.MULTILINE)
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for name, parameter in inspect.signature(method).parameters.items()
        if name != "self"
    ]
    if not summary or [name for name, _ in described] != [parameter.name for parameter in parameters]:
        raise ValueError(f"The docstring of {title} must describe {', '.join(map(str, parameters)) or 'the method'}.")

    signature = textwrap.fill(f"{title}{inspect.Signature(parameters)}", width=100, subsequent_indent="    ")
    blocks = [f"### `{title}`\n", f"```text\n{signature}\n```\n", f"{summary}\n"]
    if described:
        blocks.append(markdown_table(("Argument", "Is"), [(f"`{name}`", one_line(each)) for name, each in described]))
    if returned:
        blocks.append(f"**Returns:** {one_line(returned)}\n")
    return blocks


if __name__ == "__main__":
    print(reference(), end="")
