"""HTML from the templates in `templates/`. Every value is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from rec_spark.terminal import cell

_TEMPLATES = Environment(
    loader=PackageLoader("rec_spark"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters["cell"] = cell


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
