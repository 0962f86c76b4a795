"""`refengine chat`"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

import click

from refengine.errors import CacheFull, InvalidArgument
from refengine.text.chat.conversation import Chat
from refengine.text.chat.reply import Reply
from refengine.text.chat.stand_ins import n_system_messages

from . import chat_options, generator_options, options
from .chat_input import typed_messages
from .terminal import say, show

_HELP = """\
/regen   answer the last message again
/clear   forget all but the system prompt
/help    show this
/exit    end the chat, as Ctrl-D does
A line that ends in a backslash goes on. Ctrl-C stops an answer."""


@click.command()
@options.model
@options.quantize
@options.prompt
@click.option("-sys", "--system-prompt", help="[default: the template's own]")
@click.option("-sysf", "--system-prompt-file", type=options.TEXT_FILE, help="Or a file with it.")
@click.option(
    "--messages", type=options.TEXT_FILE, help="A conversation to go on with, as a JSON list."
)
@chat_options.template
@click.option(
    "--reasoning-format",
    type=click.Choice(["none", "deepseek", "auto"]),
    default="none",
    help="none prints reasoning as the model wrote it, and the others send it to stderr.",
)
@click.option(
    "--reasoning-budget",
    type=click.IntRange(min=-1),
    default=-1,
    help="The most tokens of reasoning; -1 for no limit.",
)
@click.option("-st", "--single-turn", is_flag=True, help="Answer once, and exit.")
@click.option("-mli", "--multiline-input", is_flag=True, help="Lines go on, until a backslash.")
@click.option("-cnv", "--conversation", is_flag=True, hidden=True)  # which chat always is
@generator_options.sampling
@generator_options.cache
def chat(messages: TextIO | None, single_turn: bool, **flags: Any) -> None:
    """Talk to a model. -p or -f gives the first message, and /help lists the commands."""
    first = _given(flags["prompt"], flags["file"], "-p or -f", flags["escape"])
    system = _given(flags["system_prompt"], flags["system_prompt_file"], "-sys or -sysf", False)
    earlier, settings = _read_messages(messages), chat_options.chat_settings(flags)
    chosen = generator_options.completion_options(flags)
    if flags["reasoning_budget"] >= 0:
        chosen["reasoning_budget"] = flags["reasoning_budget"]
    all_text = json.dumps([system, earlier, first], ensure_ascii=False)  # only to be measured
    generator = generator_options.generator_for(flags, all_text.encode(errors="replace").decode())
    conversation = Chat(generator, system, earlier, **settings)

    seed, n_tries = chosen.pop("seed", None), 0

    def answer(ask: Callable[..., Reply], is_again: bool = False) -> None:
        nonlocal n_tries
        n_tries = n_tries + 1 if is_again else 0  # the same seed would give the same answer again
        try:
            reply = ask(**chosen, seed=None if seed is None else seed + n_tries)
            _stream(reply, flags["reasoning_format"] != "none")
        except (CacheFull, InvalidArgument) as error:
            if single_turn or not sys.stdin.isatty():
                raise
            say(f"error: {error}")  # a person can try again
        chosen["prompt_cache"] = None  # it is for the opening

    last_role = conversation.messages[-1]["role"] if conversation.messages else None
    is_untouched = first is None and last_role not in ("user", "tool")
    if not is_untouched:
        answer(conversation.reply if first is None else partial(conversation.say, first))
        if single_turn:
            return
    for text in typed_messages(flags["multiline_input"]):
        is_untouched = False
        if text.strip() == "/exit":
            return
        if ask := _obey(text, conversation):
            answer(ask, is_again=text.strip() == "/regen")
            if single_turn:
                return
    if is_untouched and last_role == "assistant" and not sys.stdin.isatty():
        answer(conversation.reply)  # nobody has anything to add, so that message is to go on


def _obey(text: str, conversation: Chat) -> Callable[..., Reply] | None:
    """Carry out a command, and return how to get the reply that is due, if one is."""
    match text.strip():
        case "/help":
            for line in _HELP.splitlines():
                say(line)
        case "/clear":
            conversation.take_back(n_system_messages(conversation.messages))
            say("the conversation is cleared")
        case "/regen":
            roles = [message["role"] for message in conversation.messages]
            if "user" in roles:
                conversation.take_back(len(roles) - (roles[-1] == "assistant"))
                return conversation.reply
            say("there is no message to answer again")
        case _:
            return partial(conversation.say, text)
    return None


def _stream(reply: Reply, hides_reasoning: bool) -> None:
    try:
        if hides_reasoning:
            reasoning = ""
            for delta in reply.deltas():
                reasoning = _say_lines(reasoning + delta.reasoning, is_last=not delta.reasoning)
                show(delta.content)
            _say_lines(reasoning, is_last=True)
        else:
            for piece in reply:
                show(piece)
    except KeyboardInterrupt:
        reply.close()
        if not sys.stdin.isatty():
            raise
    finally:
        show("\n")
    say(f"[{generator_options.summary(reply)}]")


def _say_lines(text: str, is_last: bool) -> str:
    """Write the lines that are whole to stderr, and return the rest."""
    *lines, rest = (text + "\n" * (is_last and bool(text))).split("\n")
    for line in lines:
        say(line)
    return rest


def _given(text: str | None, file: TextIO | None, flags: str, escape: bool) -> str | None:
    return None if text is None and file is None else options.one_prompt(text, file, flags, escape)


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
