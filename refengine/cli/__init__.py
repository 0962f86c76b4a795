"""The `refengine` command. Results go to stdout, and everything else to stderr.

It exits with 0 for success, 1 for a divergence found, and 2 for bad input or usage.
"""

import warnings

import click

from refengine.errors import Error

from .bench import bench
from .check import check, record
from .convert import convert
from .hunt import diff, fuzz
from .run import run
from .state import state
from .terminal import announcing_compilation, say


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="refengine")
def refengine() -> None:
    """llama.cpp's kernels and KV cache in Python, checked against upstream."""


for _command in run, convert, bench, check, record, diff, fuzz, state:
    refengine.add_command(_command)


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
