"""llama-server's own routes, with its field names."""

import asyncio
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from pydantic import StrictInt
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from refengine.text.completion import Completion
from refengine.text.sampling import Logprobs, Sampler, recommended_sampling

from .. import limits
from ..bodies import Body, ChatCompletion, Generating, TopCount, also
from ..choices import Choice, EventStream, Json, chunks_of, json_response
from ..metrics import n_sampled, timings
from ..service import Service

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit"}


class NativeCompletion(Generating):
    prompt: Any
    n_probs: TopCount = also("n_probs", "logprobs", default=0)
    return_tokens: bool = False


class Tokenize(Body):
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: list[StrictInt] = []


async def completion(request: Request) -> Response:
    service, worker = request.app.state.service, request.app.state.worker
    body = await NativeCompletion.of(request)
    prompts = service.each_prompt(body.prompt, "prompt", limits.COMPLETIONS)
    made = await asyncio.to_thread(service.completions, body, prompts, body.n_probs or None)
    choices = [_NativeChoice(i, each, service, body, ids) for i, (ids, each) in enumerate(made)]
    if body.stream:
        return EventStream(chunks_of(worker, choices, dict, list))
    await worker.finish([choice.job for choice in choices])
    results = await asyncio.to_thread(lambda: [choice.whole() for choice in choices])
    return json_response(results if len(results) > 1 else results[0])


class _NativeChoice(Choice):
    def __init__(
        self,
        index: int,
        completion: Completion,
        service: Service,
        body: NativeCompletion,
        prompt: list[int],
    ) -> None:
        super().__init__(index, completion, service.model)
        self._name, self._body, self._prompt = service.name, body, prompt

    def whole(self) -> Json:
        job = self.job
        tokens = job.output + self._end_token() if self._body.return_tokens else []
        logprobs = job.logprobs + ([job.ending] if job.ending else [])
        return self._chunk(job.text, tokens, logprobs, n_sampled(self.job)) | self._summary()

    def token_chunks(self, i: int) -> Iterable[Json]:
        job = self.job
        return [self._chunk(job.pieces[i], [job.output[i]], job.logprobs[i : i + 1], i + 1)]

    def last_chunks(self) -> Iterable[Json]:
        n, ending = n_sampled(self.job), [self.job.ending] if self.job.ending else []
        if self.held_back() or self._end_token():
            yield self._chunk(self.held_back(), self._end_token(), ending, n)
        yield self._chunk("", [], [], n) | self._summary()

    def _end_token(self) -> list[int]:
        return [] if self.job.end_token is None else [self.job.end_token]

    def _chunk(self, text: str, tokens: list[int], logprobs: list[Logprobs], n: int) -> Json:
        chunk = {"index": self.index, "content": text, "tokens": tokens, "stop": False}
        chunk |= {"id_slot": -1, "tokens_predicted": n, "tokens_evaluated": len(self._prompt)}
        probabilities = [*map(self.described, logprobs)]
        return chunk | ({"completion_probabilities": probabilities} if logprobs else {})

    def _summary(self) -> Json:
        job, settings = self.job, _settings(self.job.sampler, self.job.request.n_predict)
        return {
            "stop": True,
            "model": self._name,
            "generation_settings": settings | {"stop": job.stream.stops},
            "prompt": b"".join(map(self.bytes_of, self._prompt)).decode(errors="replace"),
            "has_new_line": "\n" in job.text,
            "truncated": False,  # a prompt that is too long is refused
            "stop_type": _STOP_TYPES[str(job.finish_reason)],
            "stopping_word": job.stream.stopped,
            "tokens_cached": len(self._prompt) + max(n_sampled(self.job) - 1, 0),
            "timings": timings(self.job),
        }


def _settings(sampler: Sampler, n_predict: int) -> Json:
    settings: Json = asdict(sampler) | {"n_predict": n_predict, "max_tokens": n_predict}
    settings["temperature"] = settings.pop("temp")
    biases = settings["logit_bias"].items()  # JSON has no -inf, and false means the same
    settings["logit_bias"] = [{"token": id, "bias": b > -1e30 and b} for id, b in biases]
    return settings


async def tokenize(request: Request) -> Response:
    service, body = request.app.state.service, await Tokenize.of(request)
    tokens = await asyncio.to_thread(
        service.tokens_of, body.content, "content", body.add_special, body.parse_special
    )
    if not body.with_pieces:
        return json_response({"tokens": tokens})

    def piece(token: int) -> str | list[int]:
        data = service.model.tokenizer.piece(token, special=True)
        try:
            return str(data.decode())
        except UnicodeDecodeError:
            return list(data)

    return json_response({"tokens": [{"id": token, "piece": piece(token)} for token in tokens]})


async def detokenize(request: Request) -> Response:
    tokenizer, body = request.app.state.service.model.tokenizer, await Detokenize.of(request)
    pieces = (tokenizer.piece(token, special=True) for token in body.tokens)
    data = await asyncio.to_thread(b"".join, pieces)
    return json_response({"content": data.decode(errors="replace")})


async def apply_template(request: Request) -> Response:
    service, body = request.app.state.service, await ChatCompletion.of(request)
    text = await asyncio.to_thread(lambda: service.chat(body).prompt_text())
    tokenizer = service.model.tokenizer
    for id in tokenizer.opening():  # /completion will add it again
        text = text.removeprefix(tokenizer.spellings[id])
    return json_response({"prompt": text})


async def props(request: Request) -> Response:
    service: Service = request.app.state.service
    model, generator = service.model, service.generator_or_none
    defaults = recommended_sampling(model.metadata) | service.defaults
    n_predict, seed = defaults.pop("n_predict", -1), defaults.get("seed", -1)
    params = _settings(Sampler(**defaults), n_predict) | {"seed": seed}
    facts: dict[str, Any] = {
        "default_generation_settings": {"params": params, "n_ctx": service.max_length},
        "total_slots": generator.ctx.n_seq_max if generator else 1,
        "model_alias": service.name,
        "model_path": str(model.path),
        "modalities": {"vision": False, "audio": False},
        "chat_template": service.chat_settings.get("template")
        or model.metadata.get("tokenizer.chat_template", ""),
        "build_info": f"refengine {version('refengine')}",
    }
    for role in ("bos", "eos") if model.has_vocabulary else ():
        id = getattr(model.tokenizer, role)
        facts[f"{role}_token"] = "" if id is None else model.tokenizer.spellings[id]
    return json_response(facts)


async def health(_: Request) -> Response:
    return json_response({"status": "ok"})  # it listens only once the model is ready


async def metrics(request: Request) -> Response:
    text = request.app.state.worker.metrics.text()
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


ROUTES = [
    Route("/health", health),
    Route("/v1/health", health),
    Route("/props", props),
    Route("/metrics", metrics),
    Route("/completion", completion, methods=["POST"]),
    Route("/completions", completion, methods=["POST"]),
    Route("/tokenize", tokenize, methods=["POST"]),
    Route("/detokenize", detokenize, methods=["POST"]),
    Route("/apply-template", apply_template, methods=["POST"]),
]
