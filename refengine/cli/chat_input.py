"""Reading what a person types or pastes into `chat`, or what a pipe feeds it."""

import select
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from .terminal import say, show

_PASTE_SECONDS = 0.02  # a line that follows another within this was not typed


def typed_messages(is_multiline: bool) -> Iterator[str]:
    """is_multiline: a backslash at the end of a line sends the message. Otherwise it goes on."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # which gives `input` line editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")
    has_ended = False
    while not has_ended:
        lines: list[str] = []
        try:
            _read_message(lines, at_terminal, is_multiline)
        except EOFError:
            show("\n" * at_terminal)
            has_ended = True
        except UnicodeDecodeError:
            raise click.UsageError("the input is not UTF-8 text") from None
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            show("\n")
            say("Ctrl-D or /exit ends the chat")
            continue
        if (text := "\n".join(lines)).strip():
            yield text


def _read_message(lines: list[str], at_terminal: bool, is_multiline: bool) -> None:
    """Add its lines to the list, where they stay if the input ends early."""
    while True:
        line = input((". " if lines else "> ") * at_terminal)
        line = line.removeprefix("\ufeff").removesuffix("\r")
        is_command = not lines and line.startswith("/") and line[1:].strip().isalpha()
        lines.append(line.removesuffix("\\"))
        if at_terminal and not is_command and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
            continue  # it was pasted, into a terminal that does not mark a paste as such
        if is_command or line.endswith("\\") == is_multiline:
            return
