"""`refengine run`"""

import json
from dataclasses import asdict
from typing import Any

import click

from refengine.errors import Error

from . import generator_options, options
from .terminal import say, show


@click.command()
@options.model
@options.quantize
@options.prompt
@click.option(
    "--parse-special/--no-parse-special",
    default=True,
    help="Read <|im_end|> and the like in the prompt as special tokens.",
)
@click.option("--display-prompt/--no-display-prompt", default=True, help="Print the prompt too.")
@click.option(
    "--n-probs",
    type=click.IntRange(0),
    help="With --json: each token's log-probability, and this many of the likeliest.",
)
@click.option("-no-cnv", "--no-conversation", is_flag=True, hidden=True)  # which run always is
@options.as_json
@generator_options.sampling
@generator_options.cache
def run(n_probs: int | None, as_json: bool, **flags: Any) -> None:
    """Continue a prompt. MODEL is a GGUF file, or a Hugging Face id or folder."""
    text = options.one_prompt(flags["prompt"], flags["file"], escape=flags["escape"])
    if n_probs is not None and not as_json:
        raise click.UsageError("--n-probs needs --json")
    chosen = generator_options.completion_options(flags) | {"parse_special": flags["parse_special"]}
    completion = generator_options.generator_for(flags, text).complete(
        text, logprobs=n_probs, **chosen
    )

    if as_json:
        facts: dict[str, Any] = {"text": completion.read(), "tokens": completion.tokens}
        facts |= {"finish_reason": completion.finish_reason, "seed": completion.seed}
        facts |= {"logprobs": [asdict(each) for each in completion.logprobs]}
        show(json.dumps(facts | {"usage": asdict(completion.usage)}, indent=2) + "\n")
    else:
        pieces = iter(completion)
        first = next(pieces, "")  # before anything is shown, since this is what can fail or compile
        try:
            show(text * flags["display_prompt"] + first)
            for piece in pieces:
                show(piece)
        except KeyboardInterrupt:
            show("\n")
            say(generator_options.summary(completion))
            raise
        except Error:
            show("\n")
            raise
        show("\n")
    say(generator_options.summary(completion))
