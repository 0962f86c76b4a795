"""How a model lays out its reply: perhaps reasoning, then content, then perhaps tool calls.

The same patterns make the grammar that a reply is held to, and the parser that reads it.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from refengine.vocab.tokenizer import Tokenizer

MAX_SPACE = 32  # so that a model cannot go on writing it for ever
SPACE = rf"[ \n]{{0,{MAX_SPACE}}}"
XML_PARAMETER_END = "\n</parameter>\n"


@dataclass(frozen=True)
class Tags:
    """The text around a model's reasoning."""

    start: str
    end: str
    before_content: str = ""  # a regular expression


_HARMONY_TAGS = Tags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    r"<\|channel\|>(final|commentary)( <\|constrain\|> ?json)?<\|message\|>",
)
_OTHER_TAGS = (
    _HARMONY_TAGS,  # gpt-oss
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)


def reasoning_tags(text: str) -> Tags | None:
    """text: a template's source, and some of what it writes."""
    if known := next((tags for tags in _OTHER_TAGS if tags.start in text), None):
        return known
    name = re.search(r"</?((\w+[:|])?think(:\w+)?)>", text)  # such as think or seed:think
    return Tags(f"<{name[1]}>", f"</{name[1]}>") if name else None


@dataclass(frozen=True)
class CallFormat:
    """Each text is a regular expression. Two calls are written as:

    trigger before_name NAME before_arguments ARGUMENTS between NAME before_arguments ARGUMENTS end
    """

    trigger: str  # once a model has written this, it is held to the rest
    before_name: str
    before_arguments: str
    between: str | None  # None if a reply has one call at most
    end: str
    after_content: str | None = SPACE  # None if a reply has either content or calls
    has_xml_arguments: bool = False  # otherwise they are a JSON object


_MISTRAL_ID = "[0-9A-Za-z]{9}"
CALL_FORMATS = {
    "hermes": CallFormat(  # also Qwen 2.5 and 3, and Granite 4
        trigger="<tool_call>",
        before_name=r'\n\{"name": "',
        before_arguments='", "arguments": ',
        between=r'\}\n</tool_call>\n<tool_call>\n\{"name": "',
        end=r"\}\n</tool_call>",
    ),
    "qwen-xml": CallFormat(  # Qwen3-Coder and Qwen 3.5
        trigger="<tool_call>",
        before_name=r"\n<function=",
        before_arguments=r">\n",
        between=r"\n</tool_call>\n<tool_call>\n<function=",
        end=r"\n</tool_call>",
        has_xml_arguments=True,
    ),
    "llama-3": CallFormat(
        trigger=r'(<\|python_tag\|>)?\{("type": "function", )?"name":',
        before_name=' "',
        before_arguments='", "parameters": ',
        between=None,
        end=r"\}",
        after_content=None,
    ),
    "mistral-nemo": CallFormat(
        trigger=r"\[TOOL_CALLS\]",
        before_name=r' ?\[\{"name": "',
        before_arguments='", "arguments": ',
        between=rf'(, "id": "{_MISTRAL_ID}")?\}}, \{{"name": "',
        end=rf'(, "id": "{_MISTRAL_ID}")?\}}\]',
    ),
    "mistral": CallFormat(
        trigger=r"\[TOOL_CALLS\]",
        before_name="",
        before_arguments=rf"(\[CALL_ID\]{_MISTRAL_ID})?\[ARGS\]",
        between=r"\[TOOL_CALLS\]",
        end="",
    ),
    "harmony": CallFormat(  # gpt-oss, which may name the function before or after the channel
        trigger=r"(<\|channel\|>commentary)? to=",
        before_name=r"functions\.",
        before_arguments=r"(<\|channel\|>commentary)?( ?(<\|constrain\|> ?)?json)?<\|message\|>",
        between=None,
        end="",
        after_content=re.escape(_HARMONY_TAGS.end),
    ),
}
# For every other template. The system prompt teaches it: see `adapting.with_tools_described`.
GENERIC = CallFormat(
    trigger=r'\{"tool_calls":',
    before_name=r' \[\{"name": "',
    before_arguments='", "arguments": ',
    between=r'\}, \{"name": "',
    end=r"\}\]\}",
)


def call_format(example: str, name: str) -> CallFormat:
    """example: how a template writes a call to the function of this name."""
    for each in CALL_FORMATS.values():
        if re.search(each.trigger + each.before_name + name + each.before_arguments, example):
            return each
    return GENERIC


@dataclass(frozen=True)
class ReplyFormat:
    """What may follow one prompt."""

    tags: Tags | None = None  # None if no reasoning can follow
    is_reasoning: bool = False  # whether the prompt has begun it
    before_content: str = ""  # a regular expression
    calls: CallFormat | None = None
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)  # their schemas, by name
    strict: frozenset[str] = frozenset()  # the functions whose schemas must be enforced in full
    must_call: bool = False
    gap: str | None = None  # the characters between reasoning and content. None is all white space
    is_continued: bool = False  # whether the prompt ends within the reasoning or the content

    def control_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Those that the format is made of. They are shown in the text, as others are not."""
        patterns = [self.before_content, *(vars(self.calls).values() if self.calls else ())]
        texts = [each.replace("\\", "") for each in patterns if isinstance(each, str)]
        text = "\n".join(texts + ([self.tags.start, self.tags.end] if self.tags else []))
        control = filter(tokenizer.is_control, tokenizer.special_ids)
        return frozenset(id for id in control if tokenizer.spellings[id] in text)


def as_text(schema: Any, function: dict[str, Any]) -> dict[str, Any] | None:
    """If a parameter is a string, its schema. In XML a string is written bare, not as JSON."""
    if not isinstance(schema, dict):
        return None
    if isinstance(choices := schema.get("anyOf"), list):  # as pydantic writes `str | None`
        others = [each for each in choices if each != {"type": "null"}]
        return as_text(others[0], function) if len(others) == 1 else None
    if target := re.fullmatch(r"#/(\$defs|definitions)/(.+)", str(schema.get("$ref"))):
        definitions = function.get(target[1])
        return as_text(definitions.get(target[2]), {}) if isinstance(definitions, dict) else None
    if isinstance(values := schema.get("enum"), list):
        return schema if values and all(isinstance(each, str) for each in values) else None
    return schema if schema.get("type") in ("string", ["string", "null"]) else None
