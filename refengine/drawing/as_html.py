"""Panels for a browser or a notebook. Jinja escapes every value, and no script reads one."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from .panels import Panel, Story, visible


def panels_html(panels: Iterable[Panel]) -> str:
    return _templates().get_template("fragment.html").render(panels=panels)


def page_html(story: Story) -> str:
    """One file, which fetches nothing."""
    return _templates().get_template("page.html").render(story=story)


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
