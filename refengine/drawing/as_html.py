"""Panels for a browser or a notebook. Jinja escapes every value, and no script reads one."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from .spelling import visible


def render(template: str, **values: Any) -> str:
    """Each template says what it needs. A page is one file, which fetches nothing."""
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> jinja2.Environment:
    def shown(value: Any) -> Any:
        return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("refengine.drawing"),
        autoescape=True,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["kind"] = lambda panel: type(panel).__name__
    return environment
