"""Options that several commands share, spelt as llama.cpp spells them."""

from collections.abc import Callable
from typing import Any

import click

from refengine.kernels.api import MAX_THREADS
from refengine.options import CACHE_TYPES

Decorator = Callable[[Any], Any]

# q8_1, the one type left out of the cache, is for activations alone, so not for weights either.
TYPE = click.Choice(CACHE_TYPES, case_sensitive=False)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


model = together(
    click.argument("model", required=False),
    click.option("-m", "--model", "model_option", help="MODEL, given as an option."),
)
quantize = click.option(
    "-q", "--quantize", type=TYPE, help="Weight type for a Hugging Face model.  [default: f16]"
)
engine = together(
    click.option("-t", "--threads", type=click.IntRange(1, MAX_THREADS), help="[default: up to 8]"),
    click.option("-ub", "--ubatch-size", default=512, help="Most tokens in one pass."),
    click.option("-ctk", "--cache-type-k", type=TYPE, default="f16", help="How keys are stored."),
    click.option("-ctv", "--cache-type-v", type=TYPE, default="f16", help="How values are stored."),
)
kernels = click.option(
    "--kernels",
    type=click.Choice(["fast", "spec"]),
    default="fast",
    help="The SIMD kernels, or their plain definitions.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def one_model(argument: str | None, option: str | None) -> str:
    if bool(argument) == bool(option):
        raise click.UsageError("name one model: a GGUF file, or a Hugging Face id or folder")
    return str(argument or option)
