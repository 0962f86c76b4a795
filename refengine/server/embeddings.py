"""OpenAI's route for embeddings."""

import asyncio
import base64
from functools import partial
from typing import Any, Literal

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from . import limits
from .bodies import Body
from .choices import Json, json_response
from .refusals import Refusal, too_long
from .service import Service

_EMBEDDED_AT_ONCE = 16  # inputs; other requests get a turn in between


class Embeddings(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def embeddings(request: Request) -> Response:
    service, worker = request.app.state.service, request.app.state.worker
    body = await Embeddings.of(request)
    inputs = service.each_prompt(body.input, "input", limits.EMBEDDING_INPUTS)
    embedder = await worker.call(lambda: service.embedder)
    if embedder.pooling in ("none", "rank"):
        raise Refusal(f"the pooling {embedder.pooling} gives no vector for a text: set --pooling")
    if body.dimensions not in (None, embedder.n_embd):
        raise Refusal(f"dimensions must be the model's, {embedder.n_embd}", param="dimensions")
    tokenized = await asyncio.to_thread(_embedding_inputs, service, inputs)

    data: list[Json] = []
    for start in range(0, len(tokenized), _EMBEDDED_AT_ONCE):
        group = tokenized[start : start + _EMBEDDED_AT_ONCE]
        for vector in await worker.call(partial(embedder.embed, group)):
            if not np.isfinite(vector).all():
                raise Refusal("the embeddings are not finite: the weights may be damaged", 500)
            is_packed = body.encoding_format == "base64"
            value = (
                base64.b64encode(vector.astype("<f4")).decode() if is_packed else vector.tolist()
            )
            data.append({"object": "embedding", "index": len(data), "embedding": value})
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, tokenized)))
    return json_response({"object": "list", "model": service.name, "data": data, "usage": usage})


def _embedding_inputs(service: Service, inputs: list[Any]) -> list[list[int]]:
    tokenized, n_ctx = [], service.embedder.n_ctx
    for i, each in enumerate(inputs):
        service.check_length(each)
        tokens = service.tokens_of(each, "input") if each != "" else []
        if len(tokens) > n_ctx:
            raise too_long(f"input {i} has {len(tokens)} tokens of {n_ctx}")
        tokenized.append(service.embedder._ids_of(tokens, f"input {i}"))
    return tokenized
