"""OpenAI's /v1/embeddings, and llama-server's /embedding."""

import base64
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from refengine.embedder import normalized
from refengine.kernels.jit import Floats

from .. import limits
from ..bodies import Body, also
from ..embedding_service import Embeddings, EmbeddingService
from ..log import entry_of
from ..refusals import Refusal
from ..responses import json_response
from ..services import each_prompt, pick


class _Body(Body):
    model: str | None = None
    input: Any = also("input", "content", default=...)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    embd_normalize: int | None = Field(None, ge=-1, lt=2**31)  # llama-server's
    prompt_name: str | None = None


class _Vectors(Embeddings):
    def __init__(self, request: Request, data: bytes, is_openais: bool) -> None:
        self.body = body = _Body.of(data)
        service = pick(request.app.state.services, EmbeddingService, "embed", body.model)
        embedder, inputs = (
            service.embedder,
            each_prompt(body.input, "input", limits.EMBEDDING_INPUTS),
        )
        # OpenAI's clients always name a model, and those that are written for llama-server do not.
        if is_openais and body.model and not all(isinstance(each, str) for each in inputs):
            raise Refusal(
                "input must be a text or a list of texts. Token ids are refused, since clients "
                "make them with OpenAI's vocabulary and not this model's. In LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False",
                param="input",
            )
        if is_openais and embedder.pooling == "none":
            raise Refusal("the pooling none gives a vector for each token: use /embedding")
        if (body.dimensions or 0) > embedder.n_embd:
            raise Refusal(f"dimensions must be at most {embedder.n_embd}", param="dimensions")

        self._norm = body.embd_normalize  # None leaves it to the model
        if self._norm is None and embedder.pooling == "none":
            self._norm = -1
        elif self._norm is None and body.dimensions not in (None, embedder.n_embd):
            self._norm = 2
        tokenized = (service.tokenized(each, body.prompt_name) for each in inputs)
        super().__init__(service, tokenized, normalize=None if self._norm is None else False)

    def as_openai(self) -> Any:
        data = [
            {"object": "embedding", **about, "embedding": self._encoded(vector)}
            for about, vector in self.results()
        ]
        return self.listing(data=data)

    def as_llama_server(self) -> Any:
        """An input has a row for each token or, if they are pooled, just one."""
        return [
            about | {"embedding": [*map(self._encoded, rows.reshape(-1, rows.shape[-1]))]}
            for about, rows in self.results()
        ]

    def _encoded(self, vector: Floats) -> Any:
        if self._norm is not None:
            vector = normalized(vector[: self.body.dimensions], self._norm)
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


async def as_openai(request: Request) -> Response:
    data = await request.body()
    return await answer(request, lambda: _Vectors(request, data, True), _Vectors.as_openai)


async def as_llama_server(request: Request) -> Response:
    data = await request.body()
    return await answer(request, lambda: _Vectors(request, data, False), _Vectors.as_llama_server)


async def answer(
    request: Request, prepare: Callable[[], Embeddings], reply: Callable[[Any], Any]
) -> Response:
    worker, entry = request.app.state.worker, entry_of(request.scope)
    asked = await worker.aside(prepare)
    entry.model, entry.n_embedded = asked.service.name, asked.n_tokens
    await worker.finish(asked.service.scheduler, [asked.job])
    response: Response = await worker.aside(lambda: json_response(reply(asked)))
    return response
