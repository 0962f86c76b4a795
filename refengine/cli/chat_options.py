"""What `chat` and `serve` share: the options of the chat template."""

import json
from typing import Any

import click

from . import options, values

template = options.together(
    click.option("--chat-template", help="Jinja in place of the GGUF's, or chatml."),
    click.option("--chat-template-file", type=options.TEXT_FILE, help="Or a file with it."),
    click.option("--chat-template-kwargs", help="Variables for the template, as a JSON object."),
    click.option(
        "-rea",
        "--reasoning",
        type=click.Choice(list(values.SWITCH)),
        metavar="[on|off|auto]",
        default="auto",
        help="Whether the model thinks before it answers.",
    ),
    click.option("--reasoning-effort", help="For templates that take it, such as low or high."),
)


def chat_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """`Chat`'s arguments, from `template`."""
    source, file = flags["chat_template"], flags["chat_template_file"]
    if source and file:
        raise click.UsageError("give only one of --chat-template and --chat-template-file")
    if source and source != "chatml" and "{" not in source:
        raise click.UsageError(
            f"--chat-template takes Jinja or chatml, not a name such as {source!r:.40}"
        )
    try:
        arguments = json.loads(flags["chat_template_kwargs"] or "{}")
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"--chat-template-kwargs is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise click.UsageError("--chat-template-kwargs must be a JSON object")
    if flags["reasoning_effort"] not in (None, "default"):
        arguments["reasoning_effort"] = flags["reasoning_effort"]
    return {
        "template": options.read_text(file) if file else source,
        "reasoning": values.SWITCH[flags["reasoning"]],
        "template_arguments": arguments,
    }
