"""The `refengine` command. Results go to stdout, and everything else to stderr.

It exits with 0 for success, 1 for a divergence found, and 2 for bad input or usage.
"""

import warnings
from importlib import import_module

import click

from refengine.errors import Error

from .terminal import announcing_compilation, say

# Each command's module. Only the one that runs is imported, so that it starts sooner.
_MODULES = {
    "run": "run",
    "chat": "chat",
    "convert": "convert",
    "info": "info",
    "perplexity": "perplexity",
    "bench": "bench",
    "check": "check",
    "record": "record",
    "fuzz": "fuzz",
    "diff": "diff",
    "state": "state",
    "explain": "explain",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f".{_MODULES[name]}", __name__), name)
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="refengine")
def refengine() -> None:
    """llama.cpp's kernels and KV cache in Python, checked against upstream."""


def main(arguments: list[str] | None = None) -> int:
    try:
        with warnings.catch_warnings(), announcing_compilation():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return int(refengine.main(arguments, "refengine", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        say(f"error: {error.format_message()}")
    except (Error, OSError) as error:
        say(f"error: {error}")
    except MemoryError:
        say("error: out of memory")
    except click.Abort:  # Ctrl-C
        return 130
    return 2
