"""`refengine verify`"""

import json
from dataclasses import asdict
from typing import Any, TextIO

import click

from refengine.models.model import Model

from . import generator_options, options, service_options
from .terminal import show


@click.command()
@click.argument("model")
@click.argument("request", type=options.TEXT_FILE)
@click.argument("reply", type=options.TEXT_FILE)
@service_options.answers
@options.as_json
def verify(model: str, request: TextIO, reply: TextIO, as_json: bool, **flags: Any) -> None:
    """Say whether a model wrote a reply of `serve`, or at which token it did not.

    The files hold the bodies of the request and of its reply. Give the flags that the server had.
    """
    service_options.need_the_extra("verify")
    from refengine.server import verification

    texts = options.read_text(request), options.read_text(reply)
    loaded = Model.load(model, flags["quantize"], **options.load_options(flags))
    settings = generator_options.context_settings(flags)
    service = service_options.text_service(model, loaded, settings, flags)
    verdict = verification.verify(service, *texts)

    wrong = verdict.difference
    if as_json:
        show(json.dumps({"is_verified": not wrong, **asdict(verdict)}) + "\n")
    elif not wrong:
        show(f"This model wrote the reply: all {verdict.n_tokens} tokens are the same.\n")
    else:
        show(
            f"This model did not write token {wrong.token} of choice {wrong.choice}, counting from "
            f"0. It writes {wrong.written!r} there.\nThe {wrong.part} should go on "
            f"{wrong.expected!r}, and the reply has {wrong.found!r}.\n"
        )
        if not verdict.is_same_fingerprint:
            show("The reply's system_fingerprint is that of another model, flags or version.\n")
    if wrong:
        raise click.exceptions.Exit(1)
