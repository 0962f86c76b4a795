"""OpenAI's /v1/responses. Nothing is stored, so a client sends the whole conversation each time."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from ..blocks import Block, BlockExchange
from ..bodies import OFF, Body, ChatCompletion
from ..exchange import Choice, Text
from ..metrics import n_sampled
from ..other_chats import OtherChat, add_message, text_parts
from ..refusals import Refusal, not_implemented
from ..responses import Json

_NEED_STORAGE = "background context_management conversation previous_response_id prompt".split()
_ECHOED = {"instructions", "max_output_tokens", "metadata", "reasoning", "text"}
_TYPES = {"reasoning": "reasoning", "content": "message", "call": "function_call"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


class _Reasoning(Body):
    # The template is given the reasoning of all turns.
    refused = {"context": ["auto", "all_turns"], "experimental": OFF, "mode": ["standard"]}

    effort: str | None = None


class _Text(Body):
    format: dict[str, Any] = {"type": "text"}
    verbosity: str | None = None


class _CacheOptions(Body):
    refused = {"prewarm": OFF}


class _Body(OtherChat):
    refused = dict.fromkeys([*_NEED_STORAGE, "personality"], OFF)
    refused |= {"multi_agent": [*OFF, {"enabled": False}]}

    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, Any] = {}
    include: list[str] = []
    prompt_cache_options: _CacheOptions = _CacheOptions()
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    truncation: Literal["disabled"] = "disabled"


def _add(messages: list[Json], item: Json) -> None:
    match kind := item.get("type", "message" if "role" in item else "item_reference"):
        case "message":
            parts = text_parts(item.get("content"), "input", "input_text", "output_text")
            if item.get("role") == "assistant":
                add_message(messages, "assistant", content=parts)
            else:
                messages.append({"role": item.get("role"), "content": parts})
        case "reasoning":
            given = item.get("content") or item.get("summary")
            parts = text_parts(given, "input", "reasoning_text", "summary_text")
            if not parts and item.get("encrypted_content"):
                raise not_implemented("encrypted_content", "input")
            add_message(messages, "assistant", reasoning=[part["text"] for part in parts])
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "function": function}
            add_message(messages, "assistant", tool_calls=[call])
        case "function_call_output":
            parts = text_parts(item.get("output"), "input", "input_text")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": parts})
        case _:
            raise not_implemented(f"an item of the type {kind!r:.60}", "input")


def _function(given: Json, param: str) -> Json:
    if (kind := given.get("type")) != "function":
        raise not_implemented(f"a tool of the type {kind!r:.60}", param)
    return {"type": "function", "function": given}


class Responses(BlockExchange):
    id_prefix, _n_events = "resp_", 0

    @classmethod
    def read(cls, data: bytes) -> ChatCompletion:
        body, messages = _Body.of(data), []
        if body.instructions:
            messages.append({"role": "system", "content": body.instructions})
        items = body.input
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            _add(messages, item)
        if not messages:
            raise Refusal("there is no input", param="input")
        choice, logprobs = body.tool_choice, (body.model_extra or {}).get("top_logprobs")
        return body.as_chat(
            messages=messages,
            tools=[_function(tool, "tools") for tool in body.tools],
            tool_choice=choice if isinstance(choice, str) else _function(choice, "tool_choice"),
            max_tokens=body.max_output_tokens,
            response_format=None if body.text.format == _Text().format else body.text.format,
            verbosity=body.text.verbosity,
            reasoning_effort=body.reasoning.effort,
            logprobs=bool(logprobs) or "message.output_text.logprobs" in body.include or None,
        )

    # --- The reply

    def as_it_stands(self, status: str | None = None) -> Json:
        sent, has_ended = self.body.original, status is None
        status = status or ("incomplete" if self.job.finish_reason == "length" else "completed")
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.origin["created"],
            **self.origin,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [*map(self._item, self.blocks)],
            "usage": self._usage() if has_ended else None,
            **sent.model_dump(
                mode="json", include=_ECHOED | {"tools", "tool_choice", "truncation"}
            ),
            "parallel_tool_calls": self.body.parallel_tool_calls,
            "temperature": self.job.sampler.temp,
            "top_p": self.job.sampler.top_p,
            "store": False,
        }

    def _usage(self) -> Json:
        n_prompt, n_written = len(self.job.request.prompt), n_sampled(self.job)
        cached = {"cached_tokens": self.job.usage.n_reused, "cache_write_tokens": 0}
        return {
            "input_tokens": n_prompt,
            "input_tokens_details": cached,
            "output_tokens": n_written,
            "output_tokens_details": {"reasoning_tokens": self.reply.n_reasoning_tokens()},
            "total_tokens": n_prompt + n_written,
        }

    def _item(self, block: Block, is_new: bool = False) -> Json:
        status = "incomplete" if block.is_cut_off else "completed"
        item = {"id": self._id(block), "type": _TYPES[block.kind]}
        item["status"] = "in_progress" if is_new else status
        if block.kind == "call":
            call = {"call_id": block.first.id, "name": block.first.name, "arguments": block.text}
            return item | call
        others: Json = {"role": "assistant"} if block.kind == "content" else {"summary": []}
        return item | others | {"content": [] if is_new else [_part(block)]}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}{block.index}"

    # --- Its events

    def _event(self, type: str, block: Block | None = None, **fields: Any) -> Json:
        event: Json = {"type": type, "sequence_number": self._n_events}
        self._n_events += 1
        if block:
            event["output_index"] = block.index
        if block and "item" not in fields:
            event["item_id"] = self._id(block)
            event |= {} if block.kind == "call" else {"content_index": 0}
        return event | fields

    def opening_events(self) -> Iterable[Json]:
        response = self.as_it_stands("in_progress")
        return [self._event(f"response.{x}", response=response) for x in ("created", "in_progress")]

    def empty_event(self, choice: Choice) -> Json:
        return self._event("response.in_progress", response=self.as_it_stands("in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("response.output_item.added", block, item=self._item(block, is_new=True))
        if block.kind != "call":
            yield self._event("response.content_part.added", block, part=_part(block))

    def grown(self, block: Block, text: str, logprobs: list[Json]) -> Iterable[Json]:
        return [self._event(f"{_EVENTS[block.kind]}.delta", block, delta=text, logprobs=logprobs)]

    def closed(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._event(done, block, name=block.first.name, arguments=block.text)
        else:
            yield self._event(done, block, text=block.text, logprobs=block.logprobs)
            yield self._event("response.content_part.done", block, part=_part(block))
        yield self._event("response.output_item.done", block, item=self._item(block))

    def ended(self) -> Iterable[Json]:
        response = self.as_it_stands()
        return [self._event(f"response.{response['status']}", response=response)]

    def error_event(self, refusal: Refusal) -> Json:
        """OpenAI's client raises an error for an event that has the field "error"."""
        body = refusal.body()
        about = {name: body["error"][name] for name in ("message", "code", "param")}
        return self._event("error", **about, **body)

    # --- A saved reply

    @classmethod
    def is_ours(cls, reply: Json) -> bool:
        return reply.get("object") == "response" or reply.get("type") == "response.created"

    @classmethod
    def texts_in(cls, reply: Json, is_streamed: bool) -> Iterator[Text]:
        """A stream repeats its text as a part ends, as an item does, and as the whole does."""
        type, at = reply["type"] if is_streamed else "", reply.get("output_index")
        again = "" if type in ("", "response.output_item.added") else f" in {type}"
        response = reply.get("response") if is_streamed else reply
        items = dict(enumerate(response["output"])) if response else {}
        if type.endswith(".delta"):
            yield 0, f"text of block {at}", reply["delta"]
        elif type.startswith("response.output_item."):
            items = {reply["output_index"]: reply["item"]}
        elif type.startswith("response.content_part."):
            yield 0, f"text of block {at}{again}", reply["part"]["text"]
        elif type.endswith(".done"):
            field = "arguments" if type.startswith(_EVENTS["call"]) else "text"
            yield 0, f"text of block {at}{again}", reply[field]
        for at, item in items.items():
            kind = item["type"], item.get("name"), item.get("call_id")
            yield 0, f"kind of block {at}{again}", " ".join(filter(None, kind))
            is_call = item["type"] == _TYPES["call"]
            texts = [item["arguments"]] if is_call else [part["text"] for part in item["content"]]
            yield 0, f"text of block {at}{again}", "".join(texts)
        if response and response["status"] != "in_progress":
            yield 0, "reason to end", response["status"]


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = list(block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
