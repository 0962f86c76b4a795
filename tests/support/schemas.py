"""JSON Schemas of the kinds that people ask for, and ways to try a schema without a model."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from refengine import Tokenizer
from refengine.text.constraints.constraint import PartsConstraint
from refengine.text.constraints.json_schema import json_part
from refengine.text.constraints.matcher import compiled, tried_grammar

from .vocabularies import BYTE_OF, write_vocabulary

WORD = {"type": "string", "maxLength": 12}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [  # each bounds its answer's length
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "überrascht", "🙂"]}, sure={"type": "boolean"}),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    record(
        day={"type": "string", "format": "date"}, code={"pattern": "^[A-Z]{3}-[0-9]{2}$", **WORD}
    ),
    record(where=record(city=WORD, zip={"type": "integer", "minimum": 1000, "maximum": 9999})),
    {"anyOf": [{"type": "null"}, record(error=WORD), {"const": [1, "two"]}]},
    record(a={"$ref": "#/$defs/pair"}, b={"$ref": "#/$defs/pair"})
    | {"$defs": {"pair": record(x={"enum": [0, 1.5]}, y={"type": ["boolean", "null"]})}},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(tags={"type": "array", "items": {"enum": ['a"b', "c\\d", "e\nf"]}, "maxItems": 3}),
    record(n={"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 50}, note=WORD)
    | {"required": ["n"]},
]

END = 0
# As in a trained vocabulary, some tokens reach from one value into the next.
_ACROSS = ['", "', '",', '"]', '"],', '["', '{"', '":', '": "', '"}', '"},', "],", "},", "]]", "[]"]
_ACROSS += [', "', ' "', ", 1", "1,", "1]", "[1, 1]", 'a"', '"a", ', "ab", "true", "false", ".0"]


@cache
def tokenizer():
    symbol_of = {byte: symbol for symbol, byte in BYTE_OF.items()}
    tokens = ["".join(map(symbol_of.get, text.encode())) for text in _ACROSS]
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer.load(write_vocabulary(Path(folder, "json.gguf"), tokens, {}))


@cache
def _pieces():
    return [tokenizer().piece(id) for id in range(tokenizer().n_vocab)]


def matcher_for(part, trie):
    return compiled("it", tried_grammar("it", [part]), trie)


def held_to(schema, **options):
    return PartsConstraint("it", [json_part("it", schema, **options)], tokenizer())


def after(constraint, text):
    """A fork that has taken the text a byte at a time, or None if it bars one."""
    constraint = constraint.fork()
    for byte in text.encode():
        if not constraint.takes(token := _pieces().index(bytes([byte]))):
            return None
        constraint.accept(token)
    return constraint


def fits(constraint, text):
    return bool((constraint := after(constraint, text)) and constraint.is_whole)


def walk(constraint, rng, n_tokens=300):
    """A random text through the masks, which must never be empty. None if it is too long.

    It likes the few characters that make values equal, and in time those that end a value.
    """
    constraint, pieces, text = constraint.fork(), _pieces(), b""
    usual = np.array([100 if set(each) <= set(b'"ab]}[, 01-.') else 1 for each in pieces])
    ending = np.array([1000 if each[-1:] in b'"]}@:' else 1 for each in pieces])
    patience = rng.choice([5, 20, 60])
    for n in range(n_tokens):
        ids = np.flatnonzero(constraint.allowed())
        assert ids.size, f"nothing can follow {text}"
        weights = (usual * ending if n > patience else usual)[ids]
        (token,) = rng.choices(ids.tolist(), weights.tolist())
        if token == END:
            return text.decode()
        constraint.accept(token)
        text += pieces[token]
    return None
