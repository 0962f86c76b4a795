"""OpenAI's /v1/chat/completions and /v1/completions."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from refengine.system.cancellation import check_cancelled
from refengine.text.chat.reply_parser import Delta
from refengine.text.request import Request
from refengine.text.sampling import Logprobs

from .. import limits
from ..bodies import ONLY_NATIVE, ChatCompletion, Generating, Plain, TopCount, also
from ..exchange import ChatExchange, Choice, Exchange, Text
from ..metrics import n_sampled, timings
from ..responses import Json
from ..services import each_prompt

B = TypeVar("B", bound=Generating)


class _WithChoices(Exchange[B]):
    objects: tuple[str, str]  # the names of a whole reply and of a chunk

    def holding(self, choices: list[Json], is_chunk: bool = True) -> Json:
        return {"id": self.id, "object": self.objects[is_chunk], **self.origin, "choices": choices}

    def totals(self) -> Json:
        each_prompts_first = self.jobs[:: self.body.n]
        n_prompt = sum(len(job.request.prompt) for job in each_prompts_first)
        n_written = sum(map(n_sampled, self.jobs))
        usage: Json = {"prompt_tokens": n_prompt, "completion_tokens": n_written}
        usage["total_tokens"] = n_prompt + n_written
        n_cached = sum(job.usage.n_reused for job in each_prompts_first)
        usage["prompt_tokens_details"] = {"cached_tokens": n_cached}
        return {"usage": usage, "timings": timings(self.jobs[0])}

    def closing_events(self) -> Iterator[Json | str]:
        if self.body.stream_options.include_usage:
            yield self.holding([]) | self.totals()
        yield "[DONE]"

    @classmethod
    def is_ours(cls, reply: Json) -> bool:
        return reply.get("object") in cls.objects

    @classmethod
    def texts_in(cls, reply: Json, is_streamed: bool) -> Iterator[Text]:
        """In a whole reply, a client finds a choice or a call by its place."""
        for place, choice in enumerate(reply["choices"]):
            i = choice["index"] if is_streamed else place
            yield i, "index", None if is_streamed else str(choice["index"])
            yield i, "reason to end", choice.get("finish_reason")
            if not issubclass(cls, ChatExchange):
                yield i, "content", choice["text"]
                continue
            message = choice["delta" if is_streamed else "message"]
            yield i, "reasoning", message.get("reasoning_content")
            yield i, "content", message.get("content")
            for k, call in enumerate(message.get("tool_calls") or ()):
                k = call["index"] if is_streamed else k
                yield i, f"id of call {k}", call.get("id")
                for field in "name", "arguments":
                    yield i, f"{field} of call {k}", call["function"].get(field)


class ChatCompletions(_WithChoices[ChatCompletion], ChatExchange):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    _n_opened = 0  # choices
    read = ChatCompletion.of

    def whole(self) -> Json:
        reply = self.holding([*map(self._whole, self.choices)], is_chunk=False) | self.totals()
        if self.service.is_verbose if self.body.verbose is None else self.body.verbose:
            reply["__verbose"] = {"prompt": self.spelt(self.jobs[0].request.prompt)}
        return reply

    def _whole(self, choice: Choice) -> Json:
        parsed = self.parsed[choice.index]
        content, calls = parsed.content(), parsed.calls(only_whole=False)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning := parsed.reasoning():
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call.in_openai_form() for call in calls]
        logprobs = self._listed(choice.job.logprobs) if self.body.logprobs else None
        ending = {"logprobs": logprobs, "finish_reason": self._finish_reason(choice)}
        return {"index": choice.index, "message": message, **ending}

    def empty_event(self, choice: Choice) -> Json:
        return self._chunk(choice, {})

    def first_events(self, choice: Choice) -> Iterator[Json]:
        """OpenAI's client needs the choices to open in order, whichever is first to get a token."""
        for each in self.choices[self._n_opened : choice.index + 1]:
            self._n_opened += 1
            yield self._chunk(each, {"role": "assistant", "content": None})

    def token_events(self, choice: Choice, i: int) -> Iterable[Json]:
        delta = _merged(self.parsed[choice.index].by_piece()[i])
        logprobs = choice.job.logprobs[i : i + 1]
        return [self._chunk(choice, delta, logprobs)] if delta or logprobs else []

    def last_events(self, choice: Choice) -> Iterator[Json]:
        rest = self.parsed[choice.index].by_piece()[len(choice.job.output) :]
        if delta := _merged(chain.from_iterable(rest)):
            yield self._chunk(choice, delta)
        yield self._chunk(choice, {}, finish_reason=self._finish_reason(choice))

    def _finish_reason(self, choice: Choice) -> str:
        if choice.job.finish_reason == "length":
            return "length"
        return "tool_calls" if self.parsed[choice.index].calls() else "stop"

    def _chunk(
        self,
        choice: Choice,
        delta: Json,
        logprobs: Sequence[Logprobs] = (),
        finish_reason: str | None = None,
    ) -> Json:
        listed = self._listed(logprobs) if logprobs else None
        ending = {"logprobs": listed, "finish_reason": finish_reason}
        return self.holding([{"index": choice.index, "delta": delta, **ending}])

    def _listed(self, logprobs: Sequence[Logprobs]) -> Json:
        return {"content": [*map(self.described, logprobs)]}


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


class TextCompletion(Plain):
    refused = Plain.refused | ONLY_NATIVE

    echo: bool = False
    n_top: TopCount | None = also("logprobs", "n_probs")


class Completions(_WithChoices[TextCompletion]):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")
    read = TextCompletion.of

    def requests(self) -> list[Request]:
        body = self.body
        self._prompts = each_prompt(body.prompt, "prompt", limits.COMPLETIONS)
        self._n_characters: dict[Choice, int] = {}  # that its chunks have had
        scores = body.echo and body.n_top is not None
        return self.service.completions(body, self._prompts, body.n_top, scores)

    def whole(self) -> Json:
        return self.holding([*map(self._whole, self.choices)]) | self.totals()

    def _whole(self, choice: Choice) -> Json:
        tokens = (self.token_events(choice, i) for i in range(len(choice.job.output)))
        events = [*self.first_events(choice), *chain(*tokens), *self.last_events(choice)]
        chunks = [event["choices"][0] for event in events]
        whole: Json = chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks)}
        if columns := whole["logprobs"]:
            whole["logprobs"] = {
                name: [value for chunk in chunks for value in chunk["logprobs"][name]]
                for name in columns
            }
        return whole

    def empty_event(self, choice: Choice) -> Json:
        chunk = {"index": choice.index, "text": "", "logprobs": None, "finish_reason": None}
        return self.holding([chunk])

    def first_events(self, choice: Choice) -> Iterable[Json]:
        self._n_characters[choice] = 0
        if not self.body.echo:
            return []
        model, tokens = self.service.model, choice.job.request.prompt
        prompt = self._prompts[choice.index // self.body.n]  # as it was sent
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        texts = [decode(model.piece(token)) for token in tokens]
        if isinstance(prompt, str):  # which lacks what the tokenizer has put in front
            n_added = len(model.tokenizer.opening())
            texts[:n_added] = [""] * n_added
            if model.tokenizer.adds_space and texts[n_added:]:
                texts[n_added] = texts[n_added].removeprefix(" ")
        # Nothing forecasts the first token, so it has only its id.
        event = self._chunk(choice, texts, [tokens[0], *choice.job.prompt_logprobs])
        if isinstance(prompt, str):
            event["choices"][0]["text"], self._n_characters[choice] = prompt, len(prompt)
        return [event]

    def token_events(self, choice: Choice, i: int) -> Iterable[Json]:
        text, scores = choice.job.pieces[i], choice.job.logprobs[i : i + 1]
        return [self._chunk(choice, [text], scores)] if text or scores else []

    def last_events(self, choice: Choice) -> Iterable[Json]:
        # The token that ended the text is listed too. Evaluations count back from the end.
        ending = [choice.job.ending] if choice.job.ending else []
        reason = "length" if choice.job.finish_reason == "length" else "stop"
        return [self._chunk(choice, [choice.held_back()], ending, reason)]

    def _chunk(
        self,
        choice: Choice,
        texts: list[str],
        scores: Sequence[Logprobs | int],
        finish_reason: str | None = None,
    ) -> Json:
        offsets = self._n_characters[choice] + np.cumsum([0, *map(len, texts)])
        self._n_characters[choice], logprobs = int(offsets[-1]), None
        if self.body.n_top is not None:
            logprobs = {
                "tokens": [self._text(getattr(each, "token", each)) for each in scores],
                "token_logprobs": [getattr(each, "logprob", None) for each in scores],
                "top_logprobs": [None if isinstance(s, int) else self._top(s) for s in scores],
                "text_offset": offsets[: len(scores)].tolist(),
            }
        chunk = {"index": choice.index, "text": "".join(texts)}
        return self.holding([chunk | {"logprobs": logprobs, "finish_reason": finish_reason}])

    def _top(self, scores: Logprobs) -> dict[str, float]:
        check_cancelled()
        top: dict[str, float] = {}
        for token, logprob in [*scores.top.items(), (scores.token, scores.logprob)]:
            top.setdefault(self._text(token), logprob)  # two tokens may have one spelling
        return top

    def _text(self, token: Any) -> str:
        data = self.service.model.piece(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI spells in this way
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
