"""A llama-server's /tokenize and /apply-template, against our tokenizer and chat template."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from pydantic import BaseModel

from refengine.errors import Error
from refengine.models.model import Model
from refengine.oracle.engines.server import ServerEngine
from refengine.oracle.engines.server_http import Refused, Shape
from refengine.oracle.formats.mismatch import Mismatch, Wrong
from refengine.oracle.formats.protocol import Unsupported
from refengine.quirks.subclasses import tokenizer_with_quirks
from refengine.text.chat.template import Template
from refengine.vocab.tokenizer import Tokenizer

from .verdicts import parting

_TEXTS = (
    "The ferry leaves at dawn.",
    " a space in front, and two behind  ",
    "tabs\tand\n\nblank lines\r\n\n   indented",
    "I'll say it's THEY'RE, and we'd've",
    "1234567 + 89.05 = 1,234,656.05",
    "def f(x):\n    return x**2  # ...!?\n",
    "naïve café, Straße, e\u0301",
    "Привет, мир. 你好世界。こんにちは 안녕 مرحبا नमस्ते",
    "🙂👩\u200d🚀 \u00a0\u3000end",
    "",
)
_QUESTION = {"role": "user", "content": "Which way is north?"}
_CONVERSATIONS = (
    [_QUESTION],
    [{"role": "system", "content": "Answer briefly."}, _QUESTION],
    [
        _QUESTION,
        {"role": "assistant", "content": "Toward the hills."},
        {"role": "user", "content": 'And "süd" <b>&</b>?\n\nThanks.'},
    ],
)
# Left to itself, the server sets these from its flags and its clock.
_VARIABLES: dict[str, Any] = {"enable_thinking": True, "date_string": "01 Jan 2025"}
_VARIABLES |= {"preserve_reasoning": False, "preserve_thinking": False}
_VARIABLES |= dict.fromkeys(["clear_thinking", "truncate_history_thinking", "drop_thinking"], True)


class _Tokens(BaseModel):
    tokens: list[int]


class _Prompt(BaseModel):
    prompt: str


def tokenizer_difference(server: ServerEngine, model: Model) -> Mismatch | None:
    """A server may give upstream's ids, or those of the makers where upstream has a quirk."""
    tokenizer, upstreams = _tokenizer(model), tokenizer_with_quirks(model.path)
    bos, eos = _bos_and_eos(tokenizer)
    for text, add_special in product((*_TEXTS, f"{bos}one {eos} two{eos}"), (False, True)):
        try:
            expected, makers = (
                each.encode(text, add_special, parse_special=True)
                for each in (upstreams, tokenizer)
            )
        except Error:  # the vocabulary lacks one of these bytes, and upstream would fail too
            continue
        body = {"content": text, "add_special": add_special, "parse_special": True}
        if (found := _ask(server, "/tokenize", body, _Tokens).tokens) not in (expected, makers):
            return _mismatch(repr(text) + " with add_special" * add_special, found, expected)
    return None


def template_difference(server: ServerEngine, model: Model) -> Mismatch | None:
    source, tokenizer = model.metadata.get("tokenizer.chat_template"), _tokenizer(model)
    if not server.props:
        raise Unsupported("the route /apply-template")
    if not isinstance(source, str):
        raise Unsupported("a model without a chat template")
    if (server.props.chat_template or "").strip() != source.strip():
        raise Unsupported("a server that uses another chat template than the file's")
    if "strftime_now" in source and "date_string" not in source:
        raise Unsupported("a chat template that reads the clock")
    bos, eos = _bos_and_eos(tokenizer)
    n_compared = 0
    for messages in _CONVERSATIONS:
        try:
            expected = Template(source, bos_token=bos, eos_token=eos, **_VARIABLES).render(messages)
        except Error:  # it may refuse a system message, which a server then works around
            continue
        body = {"messages": messages, "chat_template_kwargs": _VARIABLES}
        found = _ask(server, "/apply-template", body, _Prompt).prompt
        n_compared += 1
        if tokenizer.opening():  # the BOS is then the tokenizer's to add
            found, expected = found.removeprefix(bos), expected.removeprefix(bos)
        if found != expected:
            roles = ", ".join(message["role"] for message in messages)
            return _mismatch(f"messages from {roles}", found, expected)
    if not n_compared:
        raise Unsupported("a chat template that we cannot render")
    return None


def _tokenizer(model: Model) -> Tokenizer:
    try:
        return model.tokenizer
    except Error:
        raise Unsupported("a vocabulary that we cannot read") from None


def _bos_and_eos(tokenizer: Tokenizer) -> list[str]:
    return ["" if id is None else tokenizer.spellings[id] for id in (tokenizer.bos, tokenizer.eos)]


def _ask(server: ServerEngine, path: str, body: dict[str, Any], shape: type[Shape]) -> Shape:
    if server.props:
        try:
            return server.connection.read(path, shape, body | {"model": server.prompter.name})
        except Refused as error:
            if error.status not in (404, 405, 501):
                raise
    raise Unsupported(f"the route {path}")


def _mismatch(name: str, found: Sequence[Any], expected: Sequence[Any]) -> Mismatch:
    unit, n_shown = ("character", 40) if isinstance(found, str) else ("token", 6)
    shown = slice(i := parting(found, expected), i + n_shown)
    return Mismatch(Wrong.ROUTE, found[shown], expected[shown], name, index=i, context=unit)
