"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from ..blocks import Block, BlockExchange
from ..bodies import OFF, Body, ChatCompletion
from ..exchange import Choice, Text
from ..metrics import n_sampled
from ..other_chats import OtherChat, add_message, text_parts
from ..refusals import Refusal, not_implemented
from ..responses import Json

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Message(Body):
    refused = {"output_config": OFF}

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]
    clear_at: Literal["never", "next_user_message"] = "never"


class _Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _Format(Body):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Body):
    refused = {"task_budget": OFF}

    effort: str | None = None
    format: _Format | None = None


class _Tool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] = {}
    input_examples: list[Any] = []
    strict: bool = False

    def as_function(self) -> Json:
        if self.type != "custom":
            raise not_implemented(f"a tool of the type {self.type!r:.60}", "tools")
        examples = {"examples": self.input_examples} if self.input_examples else {}
        function = self.model_dump(include={"name", "description", "strict"})
        return {"function": function | {"parameters": self.input_schema | examples}}


class _ToolChoice(Body):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ContextManagement(Body):
    edits: list[dict[str, Any]] = []


class _Body(OtherChat):
    refused = dict.fromkeys(["compaction", "container", "mcp_servers", "resumption"], OFF)

    messages: list[_Message] = Field(min_length=1)
    system: Any = ""
    thread: Any = None
    stop_sequences: list[str] | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # where the beta has it
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    context_management: _ContextManagement = _ContextManagement()


def _named(part: Any) -> Any:
    """A search for tools gives references to them. All tools are in the prompt already."""
    match part:
        case {"type": "tool_reference", "tool_name": name}:
            return {"type": "text", "text": name}
    return part


def _add(messages: list[Json], role: str, block: Json) -> None:
    match role, block.get("type"):
        case "assistant", "thinking":
            add_message(messages, role, reasoning=[block.get("thinking")])
        case "assistant", "tool_use":
            arguments = json.dumps(block.get("input"), ensure_ascii=False)
            function = {"name": block.get("name"), "arguments": arguments}
            add_message(messages, role, tool_calls=[{"id": block.get("id"), "function": function}])
        case "user", "tool_result":
            content = block.get("content")
            parts = text_parts(
                [*map(_named, content)] if isinstance(content, list) else content, "messages"
            )
            if (status := block.get("status")) not in (None, "completed", "failed"):
                raise not_implemented(f"a result with the status {status!r:.60}", "messages")
            if block.get("is_error") or status == "failed":  # no template has a place for that
                parts[:1] = text_parts("Error: " + (parts[0]["text"] if parts else ""), "messages")
            id = block.get("tool_use_id")
            messages.append({"role": "tool", "tool_call_id": id, "content": parts})
        case _:
            add_message(messages, role, content=text_parts([block], "messages"))


class Messages(BlockExchange):
    id_prefix, ping = "msg_", 'event: ping\ndata: {"type": "ping"}\n\n'

    @classmethod
    def read(cls, data: bytes) -> ChatCompletion:
        body, messages = _Body.of(data), []
        if body.thread:  # at this code, Anthropic's client goes on to send the whole conversation
            raise Refusal("no thread is stored here", 400, "thread", "thread_unsupported_request")
        if any(edit.get("keep") != "all" for edit in body.context_management.edits):
            raise not_implemented("context_management", "context_management")
        if body.system:
            messages.append({"role": "system", "content": text_parts(body.system, "system")})
        last_users = max(i * (each.role == "user") for i, each in enumerate(body.messages))
        for i, message in enumerate(body.messages):
            if message.clear_at == "next_user_message" and i < last_users:
                continue
            content = message.content
            blocks = text_parts(content, "messages") if isinstance(content, str) else content
            # Templates want the results of calls straight after them.
            for block in sorted(blocks, key=lambda block: block.get("type") != "tool_result"):
                _add(messages, message.role, block)

        thinking, choice = body.thinking, body.tool_choice
        format = body.output_config.format or body.output_format
        chat = body.as_chat(
            messages=messages,
            tools=[tool.as_function() for tool in body.tools],
            tool_choice=_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            stop=body.stop_sequences,
            json_schema=format and format.content,
            reasoning_effort=body.output_config.effort,
            reasoning_budget_tokens=thinking and thinking.budget_tokens,
        )
        if thinking:
            chat.chat_template_kwargs["enable_thinking"] = thinking.type != "disabled"
        return chat

    # --- The reply

    def as_it_stands(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            **self.origin,
            "content": [*map(self._block, self.blocks)],
            **self._ending(),
            "usage": self._usage(),
        }

    def _block(self, block: Block) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": self._signature}
        arguments = from_json(block.text or "{}", allow_partial=True)  # it may have been cut off
        call = {"id": block.first.id, "name": block.first.name, "input": arguments}
        return {"type": "tool_use", **call}

    @property
    def _signature(self) -> str:
        """We check none. But clients do not send thinking back if it has none."""
        return str(self.origin["system_fingerprint"])

    def _ending(self) -> Json:
        job, reason = self.job, None
        if job.finish_reason == "length":
            is_full = len(job.tokens) >= self.service.max_length
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif job.finish_reason == "stop":
            reason = "stop_sequence"
        elif job.finish_reason:
            reason = "tool_use" if self.reply.calls() else "end_turn"
        return {"stop_reason": reason, "stop_sequence": job.stream.stopped or None}

    def _usage(self) -> Json:
        n_reused = self.job.usage.n_reused
        return {
            "input_tokens": len(self.job.request.prompt) - n_reused,
            "cache_read_input_tokens": n_reused,
            "cache_creation_input_tokens": 0,
            "output_tokens": n_sampled(self.job),
        }

    # --- Its events

    def opening_events(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self.as_it_stands()}]

    def empty_event(self, choice: Choice) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> Iterable[Json]:
        start = self._block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": start}]

    def grown(self, block: Block, text: str, logprobs: list[Json]) -> Iterable[Json]:
        return [_delta(block, *_DELTAS[block.kind], text)]

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", self._signature)
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.anthropic_body()

    # --- A saved reply

    @classmethod
    def is_ours(cls, reply: Json) -> bool:
        return reply.get("type") in ("message", "message_start")

    @classmethod
    def texts_in(cls, reply: Json, is_streamed: bool) -> Iterator[Text]:
        type, at = reply["type"], reply.get("index")
        delta = reply.get("delta", {}) if is_streamed else {}
        blocks = {at: reply["content_block"]} if type == "content_block_start" else {}
        if type == "message_start" or not is_streamed:
            blocks = dict(enumerate((reply["message"] if is_streamed else reply)["content"]))
        for i, block in blocks.items():
            kind = block["type"], block.get("name"), block.get("id")
            yield 0, f"kind of block {i}", " ".join(filter(None, kind))
            if block["type"] != "tool_use":
                yield 0, f"text of block {i}", block.get(block["type"])
            elif block["input"] or not is_streamed:
                yield 0, f"text of block {i}", json.dumps(block["input"], ensure_ascii=False)
        if field := dict(_DELTAS.values()).get(delta.get("type", "")):
            yield 0, f"text of block {at}", delta[field]
        for field in "stop_reason", "stop_sequence":
            yield 0, "reason to end", (delta if is_streamed else reply).get(field)


def _delta(block: Block, type: str, field: str, text: str) -> Json:
    delta = {"type": type, field: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
