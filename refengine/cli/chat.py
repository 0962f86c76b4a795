"""`refengine chat`"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

import click

from refengine.errors import CacheFull, InvalidArgument
from refengine.text.chat import Chat
from refengine.text.completion import Completion

from . import generating, options
from .terminal import say, show


@click.command()
@options.model
@options.quantize
@options.prompt
@click.option("-sys", "--system-prompt", help="[default: the template's own]")
@click.option("-sysf", "--system-prompt-file", type=options.TEXT_FILE, help="Or a file with it.")
@click.option(
    "--messages", type=options.TEXT_FILE, help="A conversation to go on with, as a JSON list."
)
@click.option("--chat-template-file", type=options.TEXT_FILE, help="Jinja, in place of the GGUF's.")
@click.option("-st", "--single-turn", is_flag=True, help="Answer once, and exit.")
@click.option("-cnv", "--conversation", is_flag=True, hidden=True)  # which chat always is
@generating.sampling
@generating.cache
def chat(messages: TextIO | None, single_turn: bool, **flags: Any) -> None:
    """Talk to a model. -p or -f gives the first message.

    A line that ends in a backslash goes on. Ctrl-C stops an answer, and Ctrl-D or /exit ends.
    """
    first, system = (
        None if text is None and file is None else options.one_prompt(text, file, names)
        for text, file, names in (
            (flags["prompt"], flags["file"], "-p or -f"),
            (flags["system_prompt"], flags["system_prompt_file"], "-sys or -sysf"),
        )
    )
    template = flags["chat_template_file"] and options.read_text(flags["chat_template_file"])
    earlier, chosen = _read_messages(messages), generating.completion_options(flags)
    conversation = Chat(generating.generator_for(flags), system, earlier, template)

    for text in _turns(first, conversation):
        try:
            answer = conversation.reply if text is None else partial(conversation.say, text)
            _stream(answer(**chosen))
        except (CacheFull, InvalidArgument) as error:
            if single_turn or not sys.stdin.isatty():
                raise
            say(f"error: {error}")  # a person can try again
        if single_turn:
            return
        # The cache file is for the opening, and the same seed would repeat the same choices.
        chosen |= {"prompt_cache": None, "seed": chosen["seed"] + 1}


def _turns(first: str | None, conversation: Chat) -> Iterator[str | None]:
    """What the user says. None asks for a reply to the messages that were loaded."""
    if first is not None or [each["role"] for each in conversation.messages[-1:]] == ["user"]:
        yield first
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` line editing and history
    while True:
        try:
            text = input("> " * at_terminal).removeprefix("\ufeff").removesuffix("\r")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('. ' * at_terminal).removesuffix(chr(13))}"
        except EOFError:
            show("\n" * at_terminal)
            return
        except UnicodeDecodeError:
            raise click.UsageError("the input is not UTF-8 text") from None
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            show("\n")
            say("Ctrl-D or /exit ends the chat")
            continue
        if text.strip() == "/exit":
            return
        if text.strip():
            yield text


def _stream(completion: Completion) -> None:
    try:
        for piece in completion:
            show(piece)
    except KeyboardInterrupt:
        completion.close()
        if not sys.stdin.isatty():
            raise
    finally:
        show("\n")
    say(f"[{generating.summary(completion)}]")


def _read_messages(file: TextIO | None) -> list[Any]:
    if file is None:
        return []
    try:
        found = json.loads(options.read_text(file))
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{file.name} is not JSON: {error}") from None
    found = found.get("messages") if isinstance(found, dict) else found
    if not isinstance(found, list):
        raise click.UsageError(f'{file.name} must be a list of messages, or have one as "messages"')
    return found
