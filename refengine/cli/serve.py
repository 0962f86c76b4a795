"""`refengine serve`"""

import gc
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from refengine.context import Context
from refengine.embedder import Embedder
from refengine.models.model import Model
from refengine.models.pooling import POOLING_TYPES
from refengine.options import Params
from refengine.text.chat.conversation import Chat
from refengine.text.generator import Generator
from refengine.text.sampling import Sampler

from . import chat_options, generator_options, options
from .terminal import say

if TYPE_CHECKING:
    from refengine.server.service import Service

_STRETCHING = "rope_scaling_type", "rope_scale", "rope_freq_scale", "rope_freq_base"


@click.command()
@options.model
@options.quantize
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes a free one.")
@click.option(
    "--api-key",
    multiple=True,
    help="Keys that clients must send, with commas between.  [env var: LLAMA_API_KEY]",
)
@click.option(
    "--api-key-file",
    type=options.TEXT_FILE,
    default=lambda: os.environ.get("LLAMA_ARG_API_KEY_FILE"),  # click would drop an empty one
    show_default=False,
    help="Or a file with one on each line.  [env var: LLAMA_ARG_API_KEY_FILE]",
)
@click.option("--cors-origins", default="", help="Web pages that may call, with commas between.")
@click.option(
    "--allowed-hosts",
    default="",
    help="Names that clients may call this server by, besides its addresses and localhost.",
)
@click.option("-a", "--alias", help="The model's name in responses.  [default: as it was given]")
@click.option(
    "-c",
    "--ctx-size",
    type=int,
    help=f"Cells that all sequences share; 0 for the model's.  [default: {Params.n_ctx} each]",
)
@click.option("-np", "--parallel", default=4, help="Sequences: completions that run at once.")
@click.option(
    "--max-queue", type=click.IntRange(0), default=256, help="Requests that may wait beyond those."
)
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep conversations that leave memory in this folder.",
)
@click.option("--cache-dir-size", type=click.IntRange(0), default=8192, help="Its limit, in MiB.")
@click.option("--pooling", type=click.Choice(POOLING_TYPES), help="[default: the model's]")
@click.option(
    "-n",
    "--n-predict",
    "--predict",
    type=click.IntRange(-1),
    default=-1,
    help="Most tokens to write, for a request that does not say.",
)
@options.ignored(  # llama-server's switches for what always holds here
    *"""--metrics --embedding --embeddings -kvu --kv-unified -cb --cont-batching --cache-prompt
    --no-context-shift --no-webui --no-ui --no-slots""".split(),
    is_flag=True,
)
@chat_options.template
@generator_options.samplers
@options.adapters
@generator_options.drafts
@generator_options.engine
def serve(host: str, port: int, max_queue: int, **flags: Any) -> None:
    """Serve OpenAI's and llama-server's HTTP interfaces. Sampling flags set the defaults."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise click.UsageError("serve needs the extra `server`: pip install 'refengine[server]'")
    from refengine.server import app
    from refengine.server.access import Access

    access = Access(
        api_keys=_api_keys(flags["api_key"], flags["api_key_file"]),
        origins=[each.rstrip("/") for each in _listed(flags["cors_origins"].lower())],
        hosts=_listed(f"{host},{flags['allowed_hosts']}".lower()),
    )
    flags["parallel"] = 4 if flags["parallel"] == -1 else flags["parallel"]  # llama.cpp's "auto"
    with app.bound_socket(host, port) as listener:
        service = _service(flags)
        gc.freeze()  # the vocabulary is large, and every full collection would walk it
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        ready = partial(say, f"listening on {url}")
        app.serve(service, listener, access, flags["parallel"] + max_queue, ready)


def _api_keys(given: tuple[str, ...], file: TextIO | None) -> list[str]:
    if not given and "LLAMA_API_KEY" in os.environ:
        given = (os.environ["LLAMA_API_KEY"],)
    keys = _listed(",".join(given))
    if file:
        lines = map(str.strip, options.read_text(file).splitlines())
        keys += [line for line in lines if line and not line.startswith("#")]
    if (given or file) and not keys:  # an unset shell variable must not leave the server open
        raise click.UsageError("the API key is empty")
    return keys


def _listed(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]


def _service(flags: dict[str, Any]) -> "Service":
    from refengine.server.service import Service

    defaults = generator_options.sampler_options(flags)
    Sampler(**defaults)  # so that a bad flag is refused now, and not in each request
    defaults["n_predict"] = flags["n_predict"]
    chat_settings = chat_options.chat_settings(flags)
    model, settings = generator_options.model_for(flags), generator_options.context_settings(flags)
    name = flags["alias"] or flags["model"] or flags["model_option"]
    embedder = partial(
        Embedder, model, flags["pooling"], n_threads=settings["n_threads"], kernels=flags["kernels"]
    )
    if model.is_encoder:
        ready = embedder(n_ctx=flags["ctx_size"] or 0)
        ready.embed([[0]])  # which compiles the kernels before the first request
        return Service(model, name, None, ready.n_ctx, lambda: ready)

    generator, max_length = _generator(model, settings, flags)
    if chat_settings["template"] or model.metadata.get("tokenizer.chat_template"):
        Chat(generator, **chat_settings)  # so that a bad template is refused now
    make_embedder = partial(embedder, n_ctx=max_length)
    return Service(model, name, generator, max_length, make_embedder, defaults, chat_settings)


def _generator(
    model: Model, settings: dict[str, Any], flags: dict[str, Any]
) -> tuple[Generator, int]:
    n_seq_max = flags["parallel"]
    if settings["n_ctx"] is None:
        settings["n_ctx"] = min(Params.n_ctx, model.n_ctx_train) * max(n_seq_max, 1)
    draft = generator_options.draft_for(flags, settings)
    needs = generator_options.draft_needs(flags, draft)
    needs["n_seq_max"] = max(n_seq_max, needs.get("n_seq_max", n_seq_max))
    needs["kv_unified"] = True  # so that requests can share cells
    ctx = Context(model, **settings | needs)

    max_length = min(ctx.n_ctx, model.network.n_positions)
    if all(flags[name] is None for name in _STRETCHING):
        max_length = min(max_length, model.n_ctx_train)
    # Compile the kernels and pack the weights before the first request.
    for n_tokens in min(64, ctx.n_batch, max_length // 2), 1:
        ctx.decode([0] * n_tokens)
    generator = Generator(
        ctx,
        n_checkpoints=flags["ctx_checkpoints"],
        draft=draft,
        max_length=max_length,
        cache_dir=flags["cache_dir"],
        cache_dir_bytes=flags["cache_dir_size"] * 2**20,
    )
    return generator, max_length
