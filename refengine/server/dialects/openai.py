"""OpenAI's routes."""

import asyncio
import codecs
import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from refengine.models.model import Model
from refengine.text.chat.reply import Reply
from refengine.text.chat.reply_parser import Delta
from refengine.text.completion import Completion
from refengine.text.sampling import Logprobs

from .. import limits
from ..bodies import ChatCompletion, Generating, TopCount, also
from ..choices import Choice, EventStream, Json, chunks_of, json_response
from ..metrics import n_sampled, timings
from ..refusals import Refusal
from ..service import Service
from .openai_embeddings import embeddings

# --- /v1/chat/completions


async def chat_completions(request: Request) -> Response:
    service, body = request.app.state.service, await ChatCompletion.of(request)
    replies = await asyncio.to_thread(service.replies, body)
    choices = [_ChatChoice(i, reply, service.model) for i, reply in enumerate(replies)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await _respond(request, body, choices, "chatcmpl", kind)


class _ChatChoice(Choice):
    def __init__(self, index: int, reply: Reply, model: Model) -> None:
        super().__init__(index, reply, model)
        self._parsed = reply.parsed

    def whole(self) -> Json:
        content, calls = self._parsed.content(), self._parsed.calls(only_whole=False)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning := self._parsed.reasoning():
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call.in_openai_form() for call in calls]
        return self._choice({"message": message}, self.job.logprobs, self._finish_reason())

    def first_chunks(self) -> Iterable[Json]:
        return [self._choice({"delta": {"role": "assistant", "content": ""}})]

    def token_chunks(self, i: int) -> Iterable[Json]:
        delta, logprobs = _merged(self._parsed.by_piece()[i]), self.job.logprobs[i : i + 1]
        return [self._choice({"delta": delta}, logprobs)] if delta or logprobs else []

    def last_chunks(self) -> Iterator[Json]:
        if delta := _merged(chain.from_iterable(self._parsed.by_piece()[len(self.job.output) :])):
            yield self._choice({"delta": delta})
        yield self._choice({"delta": {}}, finish_reason=self._finish_reason())

    def _finish_reason(self) -> str:
        if self.job.finish_reason == "length":
            return "length"
        return "tool_calls" if self._parsed.calls() else "stop"

    def _choice(
        self, fields: Json, logprobs: Sequence[Logprobs] = (), finish_reason: str | None = None
    ) -> Json:
        is_shown = logprobs or ("message" in fields and self.job.request.logprobs is not None)
        shown = {"content": [*map(self.described, logprobs)]} if is_shown else None
        return {"index": self.index, **fields, "logprobs": shown, "finish_reason": finish_reason}


def _merged(deltas: Iterable[Delta]) -> Json:
    merged: Json = {}
    calls: dict[int, Json] = {}
    for delta in deltas:
        for name, text in ("content", delta.content), ("reasoning_content", delta.reasoning):
            if text:
                merged[name] = merged.get(name, "") + text
        if delta.call is not None:
            call = calls.setdefault(
                delta.call, {"index": delta.call, "function": {"arguments": ""}}
            )
            call["function"]["arguments"] += delta.arguments
            if delta.id:
                call |= {"id": delta.id, "type": "function"}
                call["function"]["name"] = delta.name
    return merged | ({"tool_calls": list(calls.values())} if calls else {})


# --- /v1/completions


class TextCompletion(Generating):
    prompt: Any  # see `Service.each_prompt`
    echo: bool = False
    n_top: TopCount | None = also("logprobs", "n_probs")


async def completions(request: Request) -> Response:
    service, body = request.app.state.service, await TextCompletion.of(request)
    prompts = service.each_prompt(body.prompt, "prompt", limits.COMPLETIONS)
    scores = body.echo and body.n_top is not None
    made = await asyncio.to_thread(service.completions, body, prompts, body.n_top, scores)
    choices = [
        _TextChoice(i, completion, service.model, tokens if body.echo else [], prompts[i // body.n])
        for i, (tokens, completion) in enumerate(made)
    ]
    return await _respond(request, body, choices, "cmpl", "text_completion")


class _TextChoice(Choice):
    """echoed: the prompt's tokens, if the response is to repeat them. prompt: as it was sent."""

    def __init__(
        self, index: int, completion: Completion, model: Model, echoed: list[int], prompt: Any
    ) -> None:
        super().__init__(index, completion, model)
        self._echoed, self._prompt, self._offset = echoed, prompt, 0

    def whole(self) -> Json:
        tokens = chain.from_iterable(map(self.token_chunks, range(len(self.job.output))))
        chunks = [*self.first_chunks(), *tokens, *self.last_chunks()]
        whole = chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks)}
        if columns := whole["logprobs"]:
            whole["logprobs"] = {
                name: [value for chunk in chunks for value in chunk["logprobs"][name]]
                for name in columns
            }
        return whole

    def first_chunks(self) -> Iterable[Json]:
        if not self._echoed:
            return []
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        texts = [decode(self.bytes_of(token)) for token in self._echoed]
        if isinstance(self._prompt, str):  # which lacks what the tokenizer has put in front
            n_added = len(self.model.tokenizer.opening())
            texts[:n_added] = [""] * n_added
            if self.model.tokenizer.adds_space and texts[n_added:]:
                texts[n_added] = texts[n_added].removeprefix(" ")
        # Nothing forecasts the first token, so it has only its id.
        scores: list[Logprobs | int] = [self._echoed[0], *self.job.prompt_logprobs]
        chunk = self._chunk(texts, scores)
        if isinstance(self._prompt, str):
            chunk["text"], self._offset = self._prompt, len(self._prompt)
        return [chunk]

    def token_chunks(self, i: int) -> Iterable[Json]:
        text, scores = self.job.pieces[i], self.job.logprobs[i : i + 1]
        return [self._chunk([text], scores)] if text or scores else []

    def last_chunks(self) -> Iterable[Json]:
        # The token that ended the text is listed too. Evaluations count back from the end.
        chunk = self._chunk([self.held_back()], [self.job.ending] if self.job.ending else [])
        return [
            chunk | {"finish_reason": "length" if self.job.finish_reason == "length" else "stop"}
        ]

    def _chunk(self, texts: list[str], scores: Sequence[Logprobs | int]) -> Json:
        offsets = self._offset + np.cumsum([0, *map(len, texts)])
        self._offset, logprobs = int(offsets[-1]), None
        if self.job.request.logprobs is not None:
            logprobs = {
                "tokens": [self._text(getattr(each, "token", each)) for each in scores],
                "token_logprobs": [getattr(each, "logprob", None) for each in scores],
                "top_logprobs": [None if isinstance(s, int) else self._top(s) for s in scores],
                "text_offset": offsets[: len(scores)].tolist(),
            }
        chunk = {"index": self.index, "text": "".join(texts)}
        return chunk | {"logprobs": logprobs, "finish_reason": None}

    def _top(self, scores: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*scores.top.items(), (scores.token, scores.logprob)]:
            top.setdefault(self._text(token), logprob)  # two tokens may have one spelling
        return top

    def _text(self, token: Any) -> str:
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI spells in this way
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


async def _respond(
    request: Request, body: Generating, choices: Sequence[Choice], prefix: str, kind: str
) -> Response:
    service, worker = request.app.state.service, request.app.state.worker
    common: Json = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
    common |= {"created": int(time.time()), "model": service.name}

    def totals() -> Json:
        each_prompts_first = [choice.completion for choice in choices[:: body.n]]
        n_prompt = sum(len(each.job.request.prompt) for each in each_prompts_first)
        n_written = sum(n_sampled(choice.job) for choice in choices)
        usage: Json = {"prompt_tokens": n_prompt, "completion_tokens": n_written}
        usage["total_tokens"] = n_prompt + n_written
        n_cached = sum(each.usage.n_reused for each in each_prompts_first)
        usage["prompt_tokens_details"] = {"cached_tokens": n_cached}
        return {"usage": usage, "timings": timings(choices[0].job)}

    def closing() -> list[Json | str]:
        usage: Json = common | {"choices": []} | totals()
        return [usage, "[DONE]"] if body.stream_options.include_usage else ["[DONE]"]

    def whole() -> Response:
        return json_response(common | {"choices": [c.whole() for c in choices]} | totals())

    if body.stream:
        return EventStream(chunks_of(worker, choices, lambda c: common | {"choices": [c]}, closing))
    await worker.finish([choice.job for choice in choices])
    return await asyncio.to_thread(whole)


# --- /v1/models


async def models(request: Request) -> Response:
    service: Service = request.app.state.service
    model, file = service.model, service.model.file
    meta = {"n_vocab": model.n_vocab, "n_ctx": service.max_length, "n_ctx_train": model.n_ctx_train}
    meta["n_embd"] = file.get(f"{model.architecture}.embedding_length", int, 0)
    meta["n_params"] = sum(math.prod(file.shape(name)) for name in file.tensor_names())
    card = {"id": service.name, "object": "model", "created": request.app.state.started}
    card |= {"owned_by": "refengine", "meta": meta}
    if (name := request.path_params.get("name")) is None:
        return json_response({"object": "list", "data": [card]})
    if name != service.name:
        raise Refusal(f"the only model here is {service.name}", 404, "model", "model_not_found")
    return json_response(card)


ROUTES = [
    Route(f"{version}{path}", endpoint, methods=[method])
    for version in ("/v1", "")  # many clients are given a base URL without /v1
    for method, path, endpoint in [
        ("GET", "/models", models),
        ("GET", "/models/{name:path}", models),
        ("POST", "/chat/completions", chat_completions),
        ("POST", "/completions", completions),
        ("POST", "/embeddings", embeddings),
    ]
    if version or path not in ("/completions", "/embeddings")  # llama-server's differ there
]
