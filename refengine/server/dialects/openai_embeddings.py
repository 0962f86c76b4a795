"""OpenAI's route for embeddings."""

import asyncio
import base64
from typing import Any, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from refengine.embedder import normalized
from refengine.errors import ModelError
from refengine.text.request import EmbeddingRequest

from .. import limits
from ..bodies import Body
from ..choices import Json, json_response
from ..refusals import Refusal, too_long
from ..service import Service


class Embeddings(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embd_normalize: int | None = Field(None, ge=-1, lt=2**31)  # llama-server's
    prompt_name: str | None = None


async def embeddings(request: Request) -> Response:
    service, worker = request.app.state.service, request.app.state.worker
    body = await Embeddings.of(request)
    texts = service.each_prompt(body.input, "input", limits.EMBEDDING_INPUTS)
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(
            "input must be a text or a list of texts. Token ids are refused, since clients make "
            "them with OpenAI's vocabulary and not this model's. In LangChain's OpenAIEmbeddings, "
            "set check_embedding_ctx_length=False",
            param="input",
        )
    try:
        embedder = await asyncio.to_thread(lambda: service.embedder)
    except ModelError as error:  # no fault of the server's, and asking again will not help
        raise Refusal(str(error)) from None
    if embedder.pooling in ("none", "rank"):
        raise Refusal(f"the pooling {embedder.pooling} gives no vector for a text: set --pooling")
    if body.dimensions not in (None, embedder.n_embd):
        raise Refusal(f"dimensions must be the model's, {embedder.n_embd}", param="dimensions")
    tokenized, n_cut = await asyncio.to_thread(_inputs, service, texts, body.prompt_name)

    norm = body.embd_normalize
    asked = EmbeddingRequest(embedder, tokenized, normalize=None if norm is None else False)
    job = service.scheduler.submit(asked)  # here, where no cancelling can come before `finish`
    await worker.finish([job])

    data: list[Json] = []
    for i, vector in enumerate(job.vectors):
        vector = vector if norm is None else normalized(vector, norm)
        if not np.isfinite(vector).all():
            raise Refusal("the embeddings are not finite: the weights may be damaged", 500)
        value = vector.tolist()
        if body.encoding_format == "base64":
            value = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        cut = {"truncated_tokens": n_cut[i]} if n_cut[i] else {}
        data.append({"object": "embedding", "index": i, "embedding": value, **cut})
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, tokenized)))
    return json_response({"object": "list", "model": service.name, "data": data, "usage": usage})


def _inputs(
    service: Service, texts: list[str], prompt_name: str | None
) -> tuple[list[list[int]], list[int]]:
    """The tokens that the model reads of each text, and how many more it had."""
    embedder, tokenized, n_cut = service.embedder, [], []
    for i, text in enumerate(texts):
        service.check_length(text)
        whole = embedder.tokenize(text, prompt_name=prompt_name)
        tokens = embedder.cut(whole)
        if not text or not tokens:
            raise Refusal(f"input {i} is empty", param="input")
        if len(tokens) > embedder.n_ctx:
            raise too_long(f"input {i} has {len(whole)} tokens of {embedder.n_ctx}")
        tokenized.append(tokens)
        n_cut.append(len(whole) - len(tokens))
    return tokenized, n_cut
