"""Reading the values of flags in llama.cpp's syntax. Most of these are click's callbacks."""

import csv
import re
from collections.abc import Iterator
from typing import Any

import click

from refengine.models.overrides import Value

SWITCH = {
    **dict.fromkeys(["on", "enabled", "true", "1"], True),
    **dict.fromkeys(["off", "disabled", "false", "0"], False),
    **dict.fromkeys(["auto", "-1"], None),
}

# llama.cpp reads the two characters after \x with strtol, which also takes a sign or a space.
_ESCAPE = re.compile(rb"""\\(?:([nrt'"\\])|x([0-9a-fA-F\s+-][0-9a-fA-F]))""")
_CONTROLS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_KINDS: dict[str, Any] = {
    "int": int,
    "float": float,
    "str": str,
    "bool": {"true": True, "false": False}.__getitem__,
}


def unescaped(text: str) -> str:
    """With \\n, \\t, \\x41 and the like read. Any other backslash stays."""

    def meaning(escape: re.Match[bytes]) -> bytes:
        letter, digits = escape.groups()
        return _CONTROLS.get(letter, letter) if letter else bytes([int(digits, 16) % 256])

    try:
        return _ESCAPE.sub(meaning, text.encode(errors="surrogateescape")).decode()
    except UnicodeError:
        raise click.UsageError(
            "with its \\x escapes read, the text is not UTF-8; --no-escape leaves them"
        ) from None


def biases(_: Any, __: Any, texts: tuple[str, ...]) -> dict[int, float] | None:
    found: dict[int, float] = {}
    for text in texts:
        try:
            id, bias = re.split(r"(?=[+-])", text.strip(), maxsplit=1)
            found[int(id)] = found.get(int(id), 0) + float(bias)
        except ValueError:
            raise click.BadParameter(f"{text!r} is not like 15043+1 or 15043-inf") from None
    return found or None


def breakers(_: Any, __: Any, texts: tuple[str, ...]) -> list[str] | None:
    found: list[str] = []
    for text in texts:
        found = [] if text == "none" else [*found, text]
    return found if texts else None


def files(_: Any, __: Any, texts: tuple[str, ...]) -> list[str]:
    return list(_items(texts))


def scaled_files(_: Any, __: Any, texts: tuple[str, ...]) -> list[tuple[str, float]]:
    found = []
    for item in _items(texts):
        try:
            path, scale = item.rsplit(":", 1)
            found.append((path, float(scale)))
        except ValueError:
            raise click.BadParameter(f"{item!r} is not like adapter.gguf:0.5") from None
    return found


def metadata(_: Any, __: Any, texts: tuple[str, ...]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for item in _items(texts):
        try:
            key, typed = item.split("=", 1)
            kind, value = typed.split(":", 1)
            found.setdefault(key, _KINDS[kind](value))  # in llama.cpp too, the first one counts
        except (ValueError, KeyError):
            raise click.BadParameter(
                f"{item!r} is not like KEY=int:2, KEY=float:0.5, KEY=bool:true or KEY=str:text"
            ) from None
    return found


def _items(texts: tuple[str, ...]) -> Iterator[str]:
    """Of a flag that can be repeated, and can list several items as a row of CSV."""
    for text in texts:
        try:
            items = next(csv.reader([text]))
        except csv.Error:
            items = []
        if not items or "" in items:
            raise click.BadParameter(f"{text!r} is not a list with commas between its items")
        yield from items
