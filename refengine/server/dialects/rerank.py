"""/v1/rerank, as llama-server has it: Jina's form with `documents`, or TEI's with `texts`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from .. import limits
from ..bodies import OFF, Body, also
from ..embedding_service import Embeddings, EmbeddingService
from ..refusals import Refusal
from ..services import pick
from .embeddings import answer

_Text = Annotated[str, BeforeValidator(lambda x: x.get("text") if isinstance(x, dict) else x)]
_Texts = Annotated[list[_Text], Field(min_length=1, max_length=limits.EMBEDDING_INPUTS)]


class _Body(Body):
    refused = dict.fromkeys(
        "max_chunks_per_doc max_tokens_per_doc rank_fields raw_scores".split(), OFF
    )

    model: str | None = None
    query: str
    documents: _Texts | None = None
    texts: _Texts | None = None
    top_n: int | None = Field(None, ge=0)
    returns_text: bool = also("return_text", "return_documents", default=False)


class _Ranking(Embeddings):
    def __init__(self, request: Request, data: bytes) -> None:
        self.body = body = _Body.of(data)
        service = pick(request.app.state.services, EmbeddingService, "rank", body.model)
        if bool(body.documents) == bool(body.texts):
            raise Refusal("give one of documents and texts", param="documents")
        # A decoder's labels are yes and no, and the probability of the first is the score.
        if service.model.is_encoder and (n := service.embedder.n_embd) > 1:
            raise Refusal(f"{service.name} scores {n} labels, and none is known to be relevance")
        self._texts = body.documents or body.texts or []
        super().__init__(service, (service.pair(body.query, text) for text in self._texts))

    def reply(self) -> Any:
        is_teis, results = bool(self.body.texts), []
        for about, scores in sorted(self.results(), key=lambda each: -each[1][0]):
            about["score" if is_teis else "relevance_score"] = float(scores[0])
            if self.body.returns_text:
                text = {"text": self._texts[about["index"]]}
                about |= text if is_teis else {"document": text}
            results.append(about)
        results = results[: self.body.top_n]
        return results if is_teis else self.listing(results=results)


async def rerank(request: Request) -> Response:
    data = await request.body()
    return await answer(request, lambda: _Ranking(request, data), _Ranking.reply)
