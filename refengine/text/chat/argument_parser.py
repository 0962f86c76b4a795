"""Turning a call's arguments into JSON as they come, whatever their notation.

The grammar has checked them, so nothing is checked here.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from .parameters import Choice, Parameters, is_of_type
from .patterns import either, literal
from .reader import Reader, Reading
from .reply_format import CDATA_END, CDATA_START, Notation

_WORD = r"""[^][(){},:="'<\n]+"""  # a number, a constant, or a key without quotes
_IN_JSON = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": "}
_IN_JSON |= {"None": "null", "True": "true", "False": "false"}
_JSON_ESCAPE = r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})'
_PYTHON_ESCAPE = r"\\(['\nav]|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})"
_SAID_TO_BE_TEXT = '="true"', '="string"'  # as DeepSeek and Kimi K3 say after a key


class ArgumentParser:
    """Each reading gives its JSON to `write`, and returns whether that is whole."""

    def __init__(self, reader: Reader, notation: Notation, write: Callable[[str], None]) -> None:
        self._reader, self._notation, self._write = reader, notation, write

    def arguments(self, function: dict[str, object], is_strict: bool) -> Reading:
        notation = self._notation
        if notation.kind != "tags":
            return (yield from self.value())
        parameters = Parameters(function, notation, is_strict)
        schema, comma = parameters.as_one_object()[0], ""
        self._write("{")
        # The group is atomic, or the reader would wait to see whether the key goes on.
        key = f"{notation.before_key}(?>(?P<key>(?s:.*?))(?P<after>{notation.after_key}))"
        while found := (yield from self._reader.skip(key)):
            self._write(f"{comma}{json.dumps(found['key'], ensure_ascii=False)}: ")
            own = parameters.schema_of(found["key"], schema)
            choices = parameters.choices(own, is_argument=True)
            is_text = any(each in found["after"] for each in _SAID_TO_BE_TEXT)
            if not (yield from self._in_tags(choices, is_text)):
                return False
            comma = ", "
        if found := (yield from self._reader.skip(notation.end)):
            self._write("}")
        return bool(found)

    def value(self) -> Reading:
        """One in JSON, or in Python's or Gemma's notation. They differ only word by word."""
        own_quote = literal(self._notation.quote) if self._notation.kind == "gemma" else ""
        quote, depth = either(own_quote, "[\"']"), 0
        piece = rf"\s*(?:(?P<quote>{quote})|(?P<key>{_WORD})[:=]|(?P<word>{_WORD}|[][(){{}},:=]))"
        while found := (yield from self._reader.skip(piece)):
            if found["quote"]:
                if not (yield from self._string(found["quote"], len(found["quote"]) == 1)):
                    return False
            elif found["key"]:
                self._write(json.dumps(found["key"].strip(), ensure_ascii=False) + ": ")
            else:
                word = found["word"].strip()
                self._write(_IN_JSON.get(word, word))
                depth += (word in ("[", "(", "{")) - (word in ("]", ")", "}"))
            if depth == 0:
                return True
        return False

    def _string(self, end: str, has_escapes: bool) -> Reading:
        def write(text: str) -> None:
            self._write(json.dumps(text, ensure_ascii=False)[1:-1])

        self._write('"')
        escape = either(_JSON_ESCAPE, _PYTHON_ESCAPE) * has_escapes
        while found := (yield from self._reader.until(either(literal(end), escape), write)):
            if found[0] == end:
                self._write('"')
                return True
            if re.fullmatch(_JSON_ESCAPE, found[0]):
                self._write(found[0])
            else:
                self._write(json.dumps(found[0].encode().decode("unicode_escape"))[1:-1])
        return False

    def _in_tags(self, choices: list[Choice], is_said_to_be_text: bool) -> Reading:
        """A string has no quotes here, so only the schema tells 1 from "1"."""
        end, skip = self._notation.quote, self._reader.skip
        bare = [each.schema.get("const") for each in choices if each.is_bare]  # None for any text
        others = [each.type for each in choices if not each.is_bare]
        if bare and self._notation.has_cdata and (yield from skip(literal(CDATA_START))):
            return (yield from self._string(CDATA_END + end, has_escapes=False))
        listed = either(*(literal(each + end) for each in bare if each is not None))
        if found := (yield from skip(listed)):
            self._write(json.dumps(found[0].removesuffix(end), ensure_ascii=False))
            return True
        if None not in bare:
            return (yield from self.value()) and (yield from skip(r"\s*" + literal(end.lstrip())))
        if not others or is_said_to_be_text:
            return (yield from self._string(end, has_escapes=False))

        pieces: list[str] = []
        if not (yield from self._reader.until(literal(end), pieces.append)):
            return False
        text = "".join(pieces)
        self._write(self._as_one_of(others, text) or json.dumps(text, ensure_ascii=False))
        return True

    def _as_one_of(self, types: list[str], text: str) -> str | None:
        """The JSON of the text, if it spells a value of such a type."""
        reader, pieces = Reader(text, has_ended=True), list[str]()
        next(ArgumentParser(reader, self._notation, pieces.append).value(), None)
        with suppress(ValueError, RecursionError):
            value = json.loads(spelt := "".join(pieces))
            json.dumps(value, allow_nan=False)
            return spelt if is_of_type(value, types) and not reader.unread.strip() else None
        return None
