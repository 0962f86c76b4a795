"""From checked messages to the text of a prompt, with the variables that llama.cpp sets."""

import re
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import Any

from refengine.errors import InvalidArgument
from refengine.models.model import Model
from refengine.system.cancellation import check_cancelled
from refengine.vocab.tokenizer import Tokenizer

from . import clock
from .abilities import Abilities
from .call_formats import GENERIC
from .escapes import Escaper, with_marks_restored
from .messages import SYSTEM_ROLES, Message, checked_arguments, checked_tools
from .reply_format import ReplyFormat
from .stand_ins import AnswerKind, adapted, with_calls_in_content, with_tools_described
from .template import Template

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LANGUAGE_KEYS = "source_lang_code", "target_lang_code"
_HERE = "\ufdd2"  # stands for the text that is to be continued


class PromptFormat:
    """A template, with all that it is given besides the messages. The arguments are `Chat`'s."""

    def __init__(
        self, model: Model, template: str | None, tools: Any, reasoning: bool | None, arguments: Any
    ) -> None:
        if not isinstance(reasoning, bool | None):
            raise InvalidArgument(f"reasoning must be True, False or None, not {reasoning!r:.60}")
        self.tools, self.strict = checked_tools(tools)
        arguments = checked_arguments(arguments)
        self.source = _source(model, template, bool(self.tools))
        prepared = _prepared(model.tokenizer, self.source)
        self._template, self.can, self.escape, self._escape_all = prepared
        if reasoning is None and self.can.tags.start:
            arguments = {"enable_thinking": True} | arguments
        self._variables = _variables(self.source, reasoning, self._escape_all(arguments))
        self._reasoning, self._tags = reasoning, self.can.tags
        self._answer: AnswerKind = "text"
        if self.tools and self.can.call_format is GENERIC:  # then history must be in it too
            self.can = copy(self.can)
            self.can.tool_calls = self.can.tool_results = False

    def for_reply(self, has_tools: bool, answer: AnswerKind) -> "PromptFormat":
        other = copy(self)
        other.tools, other._answer = self.tools if has_tools else [], answer
        return other

    def of_reply(self, prompt: str, last: Message) -> ReplyFormat:
        """What may follow a prompt from `text`, whose last message is given."""
        tags, calls = self._tags, self.can.call_format if self.tools else None
        is_assistants = last["role"] == "assistant"
        if not tags.start or (is_assistants and last["content"]):
            return ReplyFormat(replace(tags, start=""), calls)
        is_continued = is_assistants and "reasoning_content" in last
        is_reasoning = is_continued or self._reasoning_start(prompt) is not None
        # Where a reply has headers, the end of reasoning may also be how any reply opens.
        ending = tags.start + tags.end if tags.before_content else tags.end
        is_over = "".join(prompt[-200:].split()).endswith("".join(ending.split()))
        may_reason = is_reasoning or not (is_over or self._reasoning is False)
        return ReplyFormat(tags, calls, is_reasoning, may_reason, is_continued)

    def text(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """The prompt, with escaping's marks. If the last message is the assistant's, it is open.

        tools: in place of this format's own.
        """
        tools = self.tools if tools is None else tools
        if messages[-1]["role"] != "assistant":
            return self._opening_an_answer(messages, tools)
        if "tool_calls" in messages[-1]:
            raise InvalidArgument("the last message calls tools: add their results to the messages")
        return self._continuing(messages[:-1], messages[-1], tools)

    def _opening_an_answer(self, messages: list[Message], tools: Any) -> str:
        text = self._render(messages, tools, True)
        if self._reasoning is False and (tags := self._tags).start:  # for templates with no switch
            if self._reasoning_start(text) is not None:
                return text + tags.end
            # gpt-oss and its kin always reason, so they get reasoning that is empty.
            if tags.end.endswith("assistant") and not text.endswith(tags.start + tags.end):
                return text + tags.start + tags.end
        return text

    def _reasoning_start(self, text: str) -> int | None:
        """Where the tag that opens reasoning is, if the text ends with it."""
        text = text.rstrip()
        found = re.compile(self._tags.any_start + "$").search(text, max(len(text) - 200, 0))
        return found.start() if found else None

    def _continuing(self, earlier: list[Message], last: Message, tools: Any) -> str:
        thought, content = last.get("reasoning_content", ""), last["content"]
        thought, content = self.escape([thought, content])
        opening, tags = self._opening_an_answer(earlier, tools), self._tags
        tag_at = self._reasoning_start(opening)
        if not thought and not content:
            return opening
        if not thought and tags.start and content.startswith(tags.start):  # it brings its own tags
            return opening[:tag_at] + content

        # What comes before an answer's words is best seen in a whole one.
        field, begun = ("content", content) if content else ("reasoning_content", thought)
        before, found, _ = self._render([*earlier, last | {field: _HERE}], tools, False).rpartition(
            _HERE
        )
        if found and (before.startswith(opening) or (thought and thought.strip() in before)):
            return before + begun
        if tag_at is not None:
            return opening + thought + (tags.end + content if content else "")
        if content:
            return opening + content
        if not tags.start:
            raise InvalidArgument("this chat template has no place for reasoning_content to go on")
        return opening + tags.start + thought

    def _render(self, messages: list[Message], tools: Any, add_generation_prompt: bool) -> str:
        if "<|channel|>" not in self.source:  # only gpt-oss and its kin tell the two apart
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if tools and self.can.example_call:
            messages, tools = with_tools_described(messages, tools, self.can, self._answer), []
        messages = [self._escaped(message) for message in adapted(messages, self.can)]
        tools = self._escape_all(tools)
        text = self._template.render(messages, tools, add_generation_prompt, self._variables)
        return with_marks_restored(text)

    def _escaped(self, message: Message) -> Message:
        check_cancelled()
        # An answer may hold tags such as <think>, and a system prompt may teach them.
        is_trusted = message["role"] in ("assistant", *SYSTEM_ROLES)
        message = (self.escape if is_trusted else self._escape_all)(message)
        if "tool_calls" in message and not self.can.tool_calls:
            message = with_calls_in_content(message, self.can.write_calls)
        if reasoning := message.get("reasoning_content"):  # templates have other names for it too
            if "reasoning_content" not in self.source:
                message["reasoning"] = reasoning
            if not (message["content"] and "tool_calls" in message):  # or gpt-oss's would refuse
                message["thinking"] = reasoning
        message = self.can.in_its_form(message)
        if self.can.needs_parts and "source_lang_code" in self.source and message["role"] == "user":
            # TranslateGemma looks for its two languages in the message. The default is llama.cpp's.
            codes = {key: self._variables.get(key, "en-GB") for key in _LANGUAGE_KEYS}
            message = message | {"content": [part | codes for part in message["content"]]}
        return message


def _source(model: Model, given: str | None, has_tools: bool) -> str:
    if not isinstance(given, str | None):
        raise InvalidArgument(f"a template is Jinja source, not {given!r:.60}")
    if given:
        return CHATML if given == "chatml" else given
    with model.file.blamed():
        usual = model.file.get("tokenizer.chat_template", str, "")
        for_tools = model.file.get("tokenizer.chat_template.tool_use", str, "")
    if not (source := (for_tools if has_tools else "") or usual or for_tools):
        raise InvalidArgument(
            "the model has no chat template. Give its own with template= or --chat-template-file, "
            'or "chatml" (--chat-template chatml) if it knows that format'
        )
    return CHATML if source == "chatml" else str(source)


@lru_cache(maxsize=8)
def _prepared(tokenizer: Tokenizer, source: str) -> tuple[Template, Abilities, Escaper, Escaper]:
    """The work that all chats with one template share. Nothing in it changes afterwards."""
    bos, eos = ("" if i is None else tokenizer.spellings[i] for i in (tokenizer.bos, tokenizer.eos))
    template = Template(source, bos_token=bos, eos_token=eos)
    control, markup = [], []
    for id in tokenizer.special_ids:
        spelling = tokenizer.spellings[id]
        if tokenizer.is_control(id):
            control.append(spelling)
        # Other added tokens are often plain text, such as runs of spaces. Not so a template's tags.
        elif spelling[0] in "<[" and spelling in source:
            markup.append(spelling)
    return template, Abilities(template, source), Escaper(control), Escaper(control + markup)


def _variables(source: str, reasoning: bool | None, arguments: dict[str, Any]) -> dict[str, Any]:
    # The clock is read once, or a chat would lose its cache when the date in its prompt changed.
    variables = clock.variables_at(clock.now())

    # Templates have several names for each of these.
    preserves = arguments.get("preserve_reasoning", True)
    variables |= dict.fromkeys(["preserve_reasoning", "preserve_thinking"], preserves)
    drops = "clear_thinking", "drop_thinking", "truncate_history_thinking"
    variables |= dict.fromkeys(drops, not preserves)
    if "reasoning_effort" in arguments:
        variables["reasoning_strength"] = arguments["reasoning_effort"]
    if reasoning is None:
        return variables | arguments
    switch = "enable_thinking" if "enable_thinking" in source else "thinking"
    return variables | arguments | {switch: reasoning}
