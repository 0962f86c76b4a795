"""Finding how a model writes tool calls, by having its template write some.

The calls are made of words that no template has, so all that lies between those is the format.
"""

import json
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from .patterns import SPACE, literal
from .reply_format import CDATA_START, CallFormat, Notation, ReplyFormat
from .reply_parser import ReplyParser
from .tags import CONSTRAINT, Tags

Calls = list[dict[str, Any]]  # each has a "name" and a dict of "arguments"
Writer = Callable[[Calls], str]

NAME, ID = "zqname", "zqid45678"  # Mistral's templates want an id of nine characters
_SIMPLE = {"zqkey1": "zqvalue1", "zqkey2": "zqvalue2"}
_NESTED = {"zqkey1": "a b", "zqkey2": [1.5, {"c": "d"}, True]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "zqkey1": {"type": "string", "description": "Any."},
        "zqkey2": {"type": ["string", "array"], "description": "Any."},
    },
    "required": ["zqkey1"],
}
_MAX_LENGTH = 4096  # of what a template writes for these calls

_TAG = r'<\|"\|>|<[^<>\n"=]+>|\[[A-Z_/]+\]'
_ANY_ID = "[a-zA-Z0-9_-]{1,40}"
# Where a template writes the first, its models may write the second.
_STRAYS = {
    r"<tool_call>\s*<function=": f"(<tool_call>{SPACE})?<function=",  # Qwen3-Coder
    r'^\{"name": "$': r'(<\|python_tag\|>)?\{("type": "function", )?"name": "',  # Llama 3
    rf"(?:\[CALL_ID\]{ID})?\[ARGS\]": rf"(\[CALL_ID\]{_ANY_ID})?\[ARGS\]",  # Mistral
    f', "id": "{ID}"': f'(, "id": "{_ANY_ID}")?',
    # Harmony names the function before or after the channel.
    r"to=functions\.": r"(<\|channel\|> ?(commentary|analysis) )?to=functions\.",
    r"<\|channel\|>commentary.*json": rf"(<\|channel\|> ?(commentary|analysis))?{CONSTRAINT}",
    r"<\|tool_calls_section_begin\|>": r"(<\|tool_calls_section_begin\|>)?",  # Kimi K2
    r"<ifm\|arg_value>": rf"(<ifm\|arg_type>[^<]*</ifm\|arg_type>{SPACE})?<ifm\|arg_value>",
    # These differ from one call or argument to the next.
    ID: _ANY_ID,
    NAME: r"[^ \n<]{0,256}",
    r'(?<=[:"])[0-9]\b': "[0-9]{1,9}",
    r'(?<==")(?:true|string)(?=")': "[a-z]{1,9}",
}
_PIECE = re.compile("|".join([*(f"({each})" for each in _STRAYS), _TAG, r"\s+|\w+|."]))


def call_format(write: Writer, answer: str, tags: Tags, source: str) -> CallFormat | None:
    """None if the calls are in no notation that we read.

    write: gives the text for an assistant's message with these calls.
    answer: the same for a message with content in their place.
    """

    def written(*arguments: dict[str, Any]) -> str:
        text = write([{"name": NAME, "arguments": each} for each in arguments])
        return calls_alone(text, answer, tags) if len(text + answer) < _MAX_LENGTH else ""

    one = re.split("zq(?:key|value)[12]", written(_SIMPLE))
    two = re.split("zq(?:key|value)[12]", written(_SIMPLE, _SIMPLE))
    if len(one) != 5:
        return None
    start, after_key, between_arguments, _, end = one
    if len(two) == 9:  # What closes every call may close any message too, and so have been cut.
        whole = write([{"name": NAME, "arguments": _SIMPLE}]).rpartition("zqvalue2")[2]
        end = max(end, "".join(_shared(_atoms(whole), _atoms(two[4]))), key=len)
    opening, _, after_name = start.rpartition(NAME)  # some families write the name twice
    notation, after_name, closing = _notation(after_name, after_key, between_arguments, end, source)
    between = two[4].rpartition(NAME)[0] if len(two) == 9 else ""
    if not (opening := opening.lstrip()) or not end.startswith(closing):
        return None

    first = _atoms(opening)[0]
    follows_content = not re.match(rf"\{{|to=|{NAME}", opening)  # which ordinary text may have
    format = CallFormat(
        opening=_pattern(opening.rstrip()),
        before_name=SPACE * opening[-1].isspace(),
        after_name=_pattern(after_name) + SPACE * (notation.kind == "json"),
        between=between and SPACE + _pattern(between.removeprefix(closing).lstrip()),
        end=_end(end.removeprefix(closing)),
        notation=notation,
        trigger=literal(first) if re.fullmatch(_TAG, first) and first not in answer else "",
        follows_content=follows_content,
        ends_reasoning=follows_content,
    )
    parser = ReplyParser(ReplyFormat(calls=format, functions={NAME: PARAMETERS}), b"")
    deltas = parser.feed(written(_NESTED), is_last=True)
    return format if "".join(each.arguments for each in deltas) == json.dumps(_NESTED) else None


def calls_alone(calls: str, answer: str, tags: Tags) -> str:
    """The calls without what is around any message, and without empty reasoning or content."""
    ours, theirs = _atoms(calls), _atoms(answer)
    n_before, n_after = len(_shared(ours, theirs)), len(_shared(ours[::-1], theirs[::-1]))
    text = "".join(ours[n_before : len(ours) - n_after])
    return re.sub(rf"^(\s*({tags.any_start}|{tags.any_end}|{tags.markup}))*", "", text)


def _notation(
    start: str, after_key: str, between: str, end: str, source: str
) -> tuple[Notation, str, str]:
    """Also what comes between the name and the arguments, and the text that closes those.

    The texts are those before the first key, after a key, between a string and a key, and after
    the last string.
    """
    closing = "".join(re.findall(r"^[^})]*[})]", end))
    if re.fullmatch(r'":\s*"', after_key):
        return Notation("json"), start.rpartition("{")[0].rstrip(), closing
    if re.fullmatch("=['\"]", after_key):
        return Notation("python"), start.rpartition("(")[0], closing
    if re.fullmatch(f":({_TAG})", after_key):
        return Notation("gemma", after_key[1:]), start.rpartition("{")[0], closing
    quote = "".join(_shared(_atoms(between), _atoms(end))).rstrip()
    before_key = between.removeprefix(quote).lstrip()
    closing = "".join(re.findall(rf"^\s*(?:{_TAG})", end.removeprefix(quote)))
    notation = Notation(
        "tags",
        quote,
        before_key=SPACE + _pattern(before_key),
        # White space at its end is no part of the value, so it must be just so.
        after_key=_pattern(after_key.rstrip()) + literal(after_key[len(after_key.rstrip()) :]),
        end=SPACE + literal(closing.lstrip()),
        has_cdata=CDATA_START in source,
    )
    return notation, start.removesuffix(before_key).rstrip(), quote + closing


def _pattern(text: str) -> str:
    """Models are free with white space between tags, and within JSON."""
    pattern, before = "", ""
    for found in _PIECE.finditer(text):
        piece = found[0]
        if piece.isspace() or re.fullmatch(r'[>\]][<\[{]|[\[{,:]["{]', before + piece[0]):
            pattern += SPACE
        if found.lastindex:
            pattern += list(_STRAYS.values())[found.lastindex - 1]
        elif not piece.isspace():
            pattern += literal(piece)
        before = piece[-1]
    return pattern


def _end(text: str) -> str:
    """A model may stop before any tag here: it may be the very token with which it ends a turn."""
    first, *tags = re.split(f"(?={_TAG})", text)
    pattern = ""
    for tag in reversed(tags[:8]):
        pattern = f"({SPACE}{_pattern(tag.rstrip())}{pattern})?"
    return (SPACE + _pattern(first.strip()) if first.strip() else "") + pattern


def _atoms(text: str) -> list[str]:
    return re.findall(rf"{_TAG}|\s+|[\w=]+|.", text)


def _shared(ours: list[str], theirs: list[str]) -> list[str]:
    return [
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    ]


# --- For templates that write no calls. We write them into the content.


def writer_for(source: str) -> Writer | None:
    """These families list the tools in a prompt, and are trained to call them."""
    if "List of tools: " in source:
        return _as_lfm2
    return _as_granite if "<|tool_call|> followed by a JSON list" in source else None


def _as_lfm2(calls: Calls) -> str:
    def call(name: str, arguments: dict[str, Any]) -> str:
        pairs = (f"{k}={as_json(v) if type(v) is str else repr(v)}" for k, v in arguments.items())
        return f"{name}({', '.join(pairs)})"

    return f"<|tool_call_start|>[{', '.join(call(**each) for each in calls)}]<|tool_call_end|>"


def _as_granite(calls: Calls) -> str:
    return "<|tool_call|>" + as_json(calls)


def as_generic(calls: Calls) -> str:
    return "\n".join(f"<tool_call>\n{as_json(each)}\n</tool_call>" for each in calls)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


# For every other template: Hermes' format, which the prompt teaches (see stand_ins.py). It must not
# open as JSON does. A model whose answer is held to a schema would slip from that into a call.
GENERIC = CallFormat(
    opening="<tool_call>",
    before_name=r'\n\{"name": "',
    after_name='", "arguments": ',
    between=r'\}\n</tool_call>\n<tool_call>\n\{"name": "',
    end=r"\}\n</tool_call>",
    ends_reasoning=False,  # a model that has only just learnt it may well rehearse it there
)
