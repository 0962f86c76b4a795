"""`refengine explain`"""

import shutil
import sys
from pathlib import Path
from typing import Any, TextIO

import click

from refengine.drawing.as_html import page_html
from refengine.drawing.as_text import frame_text, paragraph
from refengine.drawing.panels import Story
from refengine.explain import TOPICS, your_own
from refengine.models.model import Model
from refengine.oracle.engines.targets import Target
from refengine.oracle.formats import goldens
from refengine.oracle.search.diff import first_divergence
from refengine.system.files import atomic_write

from . import options
from .terminal import say, show

_BACK, _QUIT = ("b", "p", "\x7f", "\x1b[D", "\x1bOD"), ("q", "\x1b")


@click.command(epilog=f"\b\nTopics:\n{chr(10).join(f'  {topic}' for topic in TOPICS)}")
@click.argument("subject", metavar="TOPIC|SCENARIO|MODEL", required=False)
@click.option("-m", "--model", help="MODEL, given as an option.")
@options.quantize
@options.prompt
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write one page to this file."
)
@click.option("--all", "at_once", is_flag=True, help="Print every step, without waiting for a key.")
@options.target
def explain(
    subject: str | None,
    model: str | None,
    quantize: str | None,
    prompt: str | None,
    file: TextIO | None,
    html: Path | None,
    at_once: bool,
    **target_options: Any,
) -> None:
    """Step through a real run, and see the cache after each operation.

    SCENARIO is a file or a built-in golden's name; with --lib, --engine or --upstream, the step at
    which that engine diverges is marked. With -p or -f, give a MODEL instead.
    """
    target, has_prompt = Target(**target_options), prompt is not None or file is not None
    if not target.is_ours and (has_prompt or subject in TOPICS):
        raise click.UsageError("an engine is compared on a scenario; for a prompt, use `diff`")
    if has_prompt or model:
        text = options.one_prompt(prompt, file)
        story = your_own.of_prompt(Model.load(options.one_model(subject, model), quantize), text)
    elif subject in TOPICS:
        story = TOPICS[subject]()
    else:
        story = _of_scenario(subject or "", target)

    if html:
        try:
            with atomic_write(html) as partial:
                partial.write_text(page_html(story), encoding="utf-8")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.UsageError(f"cannot write {html}: {error.strerror}") from None
        say(f"wrote {html}")
    else:
        _tell(story, waits=not at_once and sys.stdin.isatty() and sys.stdout.isatty())


def _of_scenario(name: str, target: Target) -> Story:
    if not Path(name).is_file() and "/" not in name and "." not in name:
        raise click.UsageError(f"name a scenario, or one of the topics: {', '.join(TOPICS)}")
    scenario, model = options.scenario_or_prompt(name, None, None, None)
    if target.is_ours:
        return your_own.of_scenario(str(goldens.name_of(Path(name))), scenario)
    with target.running() as engine:
        divergence = first_divergence(scenario, engine, model)
    return your_own.of_scenario(str(goldens.name_of(Path(name))), scenario, divergence)


def _tell(story: Story, waits: bool) -> None:
    width, n = min(max(shutil.get_terminal_size((100, 24)).columns, 30), 120), len(story.frames)
    show(f"{paragraph(story.title, width)}\n{paragraph(story.about, width)}\n")
    index = 0
    while index < n:
        show(f"\n{'-' * width}\n{frame_text(story.frames[index], f'[{index + 1}/{n}]', width)}\n")
        key = ""
        if waits:
            show(f"\nEnter: {'next' if index + 1 < n else 'finish'}   b: back   q: quit\n")
            key = click.getchar()
        index = n if key in _QUIT else max(index - 1, 0) if key in _BACK else index + 1
