"""llama-server's own routes, with its field names."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import reduce
from importlib.metadata import version
from operator import getitem
from typing import Any

import numpy as np
from pydantic import Field, StrictInt
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from refengine.kernels.spec.doubles import exp
from refengine.text.chat import clock
from refengine.text.request import Request
from refengine.text.sampling import Logprobs, Sampler, recommended_sampling

from .. import limits
from ..bodies import Body, ChatCompletion, Plain, TopCount, also
from ..exchange import Choice, Exchange, Text
from ..metrics import n_sampled, timings
from ..responses import Json, json_response
from ..services import Service, each_prompt, pick
from ..text_service import TextService

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit"}


class _Completion(Plain):
    n_probs: TopCount = also("n_probs", "logprobs", default=0)
    post_sampling_probs: bool = False
    return_tokens: bool = False
    response_fields: list[str] = Field([], max_length=limits.STOPS)  # such as timings/cache_n


class Completion(Exchange[_Completion]):
    read = _Completion.of

    def requests(self) -> list[Request]:
        prompts = each_prompt(self.body.prompt, "prompt", limits.COMPLETIONS)
        requests = self.service.completions(self.body, prompts, self.body.n_probs or None)
        return [replace(each, post_sampling=self.body.post_sampling_probs) for each in requests]

    def whole(self) -> Any:
        results = []
        for choice in self.choices:
            job = choice.job
            tokens = job.output + _end_token(choice) if self.body.return_tokens else []
            logprobs = job.logprobs + ([job.ending] if job.ending else [])
            results.append(self._last(choice, job.text, tokens, logprobs))
        return results if len(results) > 1 else results[0]

    def empty_event(self, choice: Choice) -> Json:
        return self._chunk(choice, "", [], [], 0)

    def token_events(self, choice: Choice, i: int) -> Iterable[Json]:
        job = choice.job
        return [self._chunk(choice, job.pieces[i], [job.output[i]], job.logprobs[i : i + 1], i + 1)]

    def last_events(self, choice: Choice) -> Iterator[Json]:
        job, text, tokens = choice.job, choice.held_back(), _end_token(choice)
        if text or tokens:
            yield self._chunk(
                choice, text, tokens, [job.ending] if job.ending else [], n_sampled(job)
            )
        yield self._last(choice, "", [], [])

    def _chunk(
        self, choice: Choice, text: str, tokens: list[int], logprobs: list[Logprobs], n: int
    ) -> Json:
        chunk = {"index": choice.index, "content": text, "tokens": tokens, "stop": False}
        chunk |= {"id_slot": -1, "tokens_predicted": n}
        chunk["tokens_evaluated"] = len(choice.job.request.prompt)
        probabilities = [*map(self.described, logprobs)]
        for each in probabilities if self.body.post_sampling_probs else ():
            each["top_probs"] = each.pop("top_logprobs")
            for token in each, *each["top_probs"]:
                token["prob"] = float(exp(np.array([token.pop("logprob")]))[0])
        return chunk | ({"completion_probabilities": probabilities} if logprobs else {})

    def _last(self, choice: Choice, text: str, tokens: list[int], logprobs: list[Logprobs]) -> Json:
        job, prompt = choice.job, choice.job.request.prompt
        settings = _settings(job.sampler, job.request.n_predict) | {"stop": job.request.stop}
        last = self._chunk(choice, text, tokens, logprobs, n_sampled(job)) | self.origin
        last |= {
            "stop": True,
            "generation_settings": settings,
            "prompt": self.spelt(prompt),
            "has_new_line": "\n" in job.text,
            "truncated": False,  # a prompt that is too long is refused
            "stop_type": _STOP_TYPES[str(job.finish_reason)],
            "stopping_word": job.stream.stopped,
            "tokens_cached": len(prompt) + max(n_sampled(job) - 1, 0),
            "timings": timings(job),
        }
        chosen: Json = {}
        for path in self.body.response_fields:
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), last)
        return chosen if self.body.response_fields else last

    @classmethod
    def is_ours(cls, reply: Json) -> bool:
        return "tokens_predicted" in reply

    @classmethod
    def texts_in(cls, reply: Json, is_streamed: bool) -> Iterator[Text]:
        yield reply["index"], "content", reply["content"]
        yield reply["index"], "reason to end", reply.get("stop_type")


def _end_token(choice: Choice) -> list[int]:
    return [] if choice.job.end_token is None else [choice.job.end_token]


def _settings(sampler: Sampler, n_predict: int) -> Json:
    settings: Json = asdict(sampler) | {"n_predict": n_predict, "max_tokens": n_predict}
    settings["temperature"] = settings.pop("temp")
    biases = settings["logit_bias"].items()  # JSON has no -inf, and false means the same
    settings["logit_bias"] = [{"token": id, "bias": b > -1e30 and b} for id, b in biases]
    return settings


# --- Routes that need no step


class _Tokens(Body):
    model: str | None = None
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    tokens: list[StrictInt] = []


def _aside(
    answer: Callable[[bytes, list[Service]], Json],
) -> Callable[[HttpRequest], Awaitable[Any]]:
    async def route(request: HttpRequest) -> Any:
        data, state = await request.body(), request.app.state
        return await state.worker.aside(lambda: json_response(answer(data, state.services)))

    return route


@_aside
def tokenize(data: bytes, services: list[Service]) -> Json:
    body = _Tokens.of(data)
    service = pick(services, Service, None, body.model)
    tokens = service.tokens_of(body.content, "content", body.add_special, body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}

    def described(token: int) -> Json:
        data = service.model.tokenizer.piece(token, special=True)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    distinct = {token: described(token) for token in set(tokens)}
    return {"tokens": [distinct[token] for token in tokens]}


@_aside
def detokenize(data: bytes, services: list[Service]) -> Json:
    body = _Tokens.of(data)
    tokenizer = pick(services, Service, None, body.model).model.tokenizer
    pieces = {token: tokenizer.piece(token, special=True) for token in set(body.tokens)}
    return {"content": b"".join(pieces[token] for token in body.tokens).decode(errors="replace")}


@_aside
def apply_template(data: bytes, services: list[Service]) -> Json:
    body = ChatCompletion.of(data)
    service = pick(services, TextService, "generate", body.model)
    chat, tokenizer = service.chat(body, clock.now()), service.model.tokenizer
    text = chat.prompt_text(body.tool_choice, body.constraints()["json_schema"])
    for id in tokenizer.opening():  # /completion will add it again
        text = text.removeprefix(tokenizer.spellings[id])
    return {"prompt": text}


async def props(request: HttpRequest) -> Response:
    service = pick(request.app.state.services, Service, None, request.query_params.get("model"))
    model, writer = service.model, service if isinstance(service, TextService) else None
    defaults = recommended_sampling(model.metadata) | (writer.defaults if writer else {})
    n_predict, seed = defaults.pop("n_predict", -1), defaults.get("seed", -1)
    params = _settings(Sampler(**defaults), n_predict) | {"seed": seed}
    facts: dict[str, Any] = {
        "default_generation_settings": {"params": params, "n_ctx": service.max_length},
        "total_slots": writer.generator.ctx.n_seq_max if writer else 1,
        "model_alias": service.name,
        "model_path": str(model.path),
        "modalities": {"vision": False, "audio": False},
        "chat_template": (writer and writer.chat_settings["template"])
        or model.metadata.get("tokenizer.chat_template", ""),
        "build_info": f"refengine {version('refengine')}",
    }
    for role in ("bos", "eos") if model.has_vocabulary else ():
        id = getattr(model.tokenizer, role)
        facts[f"{role}_token"] = "" if id is None else model.tokenizer.spellings[id]
    return json_response(facts)


async def health(_: HttpRequest) -> Response:
    return json_response({"status": "ok"})  # it listens only once the models are ready


async def metrics(request: HttpRequest) -> Response:
    text = request.app.state.worker.metrics.text()
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")
