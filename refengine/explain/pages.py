"""Stories as HTML: a page that stands alone, or a site of all topics."""

import inspect
from collections.abc import Iterator, Sequence
from importlib import import_module

from refengine.drawing.as_html import render
from refengine.drawing.panels import Story

from .terms import TERMS
from .topic import Topic
from .topics import CHAPTERS, TOPICS, topic_after


def site() -> Iterator[tuple[str, str]]:
    """Each file's path and text. The index comes last, when its links lead somewhere."""
    cited: dict[str, str] = {}
    for topic in TOPICS.values():
        stories = topic.stories({})
        frames = (frame for story in stories for frame in story.frames)
        cited |= {source.module: source.path for frame in frames for source in frame.sources}
        yield f"{topic.name}.html", page(stories, topic, in_site=True)
    for module, path in cited.items():
        lines = inspect.getsource(import_module(module)).splitlines()
        yield f"source/{module}.html", render("source.html", title=path, lines=lines)
    terms = {name: term.meaning for name, term in TERMS.items()}
    title = "How a KV cache works"
    yield "index.html", render("index.html", title=title, chapters=CHAPTERS.items(), terms=terms)


def page(stories: Sequence[Story], topic: Topic | None, in_site: bool = False) -> str:
    return render(
        "story.html",
        title=stories[0].title,
        stories=stories,
        choices=topic.choices if topic else {},
        following=topic and topic_after(topic),
        in_site=in_site,
    )
