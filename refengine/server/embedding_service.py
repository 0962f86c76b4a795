"""From a body to the library's requests for embeddings, or for a reranker's scores."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from refengine.embedder import Embedder
from refengine.kernels.jit import Floats
from refengine.system.cancellation import check_cancelled
from refengine.text.request import EmbeddingRequest
from refengine.text.scheduler import Scheduler

from . import limits
from .refusals import Refusal, too_long
from .responses import Json
from .services import Service, Task


class EmbeddingService(Service):
    def __init__(self, name: str, embedder: Embedder) -> None:
        task: Task = "rank" if embedder.pooling == "rank" else "embed"
        super().__init__(name, task, embedder.model, Scheduler(), embedder.n_ctx)
        self.embedder = embedder

    def tokenized(self, given: Any, prompt_name: str | None) -> list[int]:
        self.check_length(given)
        if isinstance(given, str):
            return self.embedder.tokenize(given, prompt_name=prompt_name) if given else []
        if prompt_name:
            raise Refusal("token ids take no prompt_name", param="prompt_name")
        return self.tokens_of(given, "input")

    def pair(self, query: str, document: str) -> list[int]:
        self.check_length([query, document])
        return self.embedder.tokenize(query, document)


class Embeddings:
    """The job for one request's inputs, each of which is cut to what the model reads."""

    def __init__(
        self, service: EmbeddingService, inputs: Iterable[list[int]], normalize: bool | None = None
    ) -> None:
        embedder, kept = service.embedder, []
        self.service, self._n_cut = service, []
        for i, whole in enumerate(inputs):
            check_cancelled()
            if not (tokens := embedder.cut(whole)):
                raise Refusal(f"input {i} is empty", param="input")
            if len(tokens) > embedder.n_ctx:
                raise too_long(f"input {i} is too large: {len(whole)} tokens of {embedder.n_ctx}")
            kept.append(tokens)
            self._n_cut.append(len(whole) - len(tokens))
        self.n_tokens = sum(map(len, kept))
        if embedder.pooling == "none" and self.n_tokens * embedder.n_embd > limits.UNPOOLED:
            raise Refusal(f"the tokens' vectors are over the limit of {limits.UNPOOLED} numbers")
        self.job = service.scheduler.job_for(EmbeddingRequest(embedder, kept, normalize))

    def results(self) -> Iterable[tuple[Json, Floats]]:
        """Each vector, with the fields that say which input it is for."""
        for i, (vector, n_cut) in enumerate(zip(self.job.vectors, self._n_cut, strict=True)):
            if not np.isfinite(vector).all():
                raise Refusal("the embeddings are not finite: the weights may be damaged", 500)
            yield {"index": i} | ({"truncated_tokens": n_cut} if n_cut else {}), vector

    def listing(self, **results: list[Json]) -> Json:
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], self.n_tokens)
        return {"object": "list", "model": self.service.name, **results, "usage": usage}
