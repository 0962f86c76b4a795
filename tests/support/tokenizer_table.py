"""The questions of the goldens for pre-tokenizers: one file for each way of cutting text.

A trained vocabulary hides most wrong cuts, since it has no tokens that span its own. These are
made to show them. Every word of the texts merges into one token, so a cut too many gives more
tokens. Every two neighbouring words merge too, so a cut too few cannot give those two.

After adding a pre-tokenizer, this writes the files that are missing, for `refengine record`:

    python tests/support/tokenizer_table.py
"""

from itertools import pairwise
from typing import Any

from refengine.oracle import documents
from refengine.oracle.formats import goldens
from refengine.oracle.formats.text_cases import TextCases
from refengine.vocab.byte_bpe import BYTE_OF
from refengine.vocab.merges import merge
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS, SPACE, PreTokenizer

# The marks have no composed form, so an engine that normalizes text, as some models' own
# tokenizers do, gets the same ids.
TEXTS = {
    "spaces": ["", " ", " to  be   or", "so" + " " * 7, "a\tb \t c", "no\xa0gap"],
    "newlines": ["a\nb\n\n\nc", "if:\n  go \n", "end.\r\n\r\nso", ";\n/x"],
    "digits": ["1234567", "in 2024, 3.14", "x86 a1b", "at  50", "½ ٣٤٥٦"],
    "contractions": ["it's we'll", "I'M HE'D", "'tis o'clock 'so'"],
    "case": ["getHTTPCode aB", "McCoy's"],
    "punctuation": ["f(x)+=_y;", "a--b ...ok?!", "`$5` <p>", "a://b.c", "[\u200cx"],
    "scripts": ["日本語かな、ok中。", "한글 да ไทย", "naïve", "ㄅa"],
    "marks": ["q\u0301x \u0301", "नमस्ते"],
    "emoji": ["hi🦙 👍🏽!", "👩\u200d🚀x"],
}
# The commonest have a case for each of those topics. The others have one for all.
COMMON = "gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "gpt-4o", "tekken", "deepseek-v3"
# Here upstream cuts otherwise than the model's own tokenizer, and a port may follow either.
LEFT_OUT = {
    "tiny_aya": ["case", "digits"],
    "afmoe": ["digits"],
    "youtu": ["case"],
    "flint": ["case"],
    "kimi-k2": ["case", "marks"],
}
UNMERGED = "years"  # a token that no merge makes

_SYMBOL_OF = {byte: symbol for symbol, byte in BYTE_OF.items()}


def families() -> list[str]:
    """The first name of each pre-tokenizer that behaves like no other."""
    first: dict[PreTokenizer, str] = {}
    for name, how in PRE_TOKENIZERS.items():
        first.setdefault(how, name)
    return list(first.values())


def questions(pre: str) -> TextCases:
    topics = {name: texts for name, texts in TEXTS.items() if name not in LEFT_OUT.get(pre, ())}
    if "digits" not in topics:
        topics["digits"] = TEXTS["digits"][:2]  # on which the two agree
    every_text = [text for texts in topics.values() for text in texts]
    topics = topics if pre in COMMON else {"words": every_text}
    topics["unmerged-word"] = [UNMERGED]
    if not PRE_TOKENIZERS[pre].byte_level and pre != "whitespace":
        topics["unknown-characters"] = ["aßb 猫"]

    cases: list[dict[str, Any]] = [
        {"name": name, "op": "tokenize", "texts": texts} for name, texts in topics.items()
    ]
    cases.append({"name": "default-bos", "op": "tokenize", "texts": ["a"], "add_special": True})
    names = [name for name, how in PRE_TOKENIZERS.items() if how == PRE_TOKENIZERS[pre]]
    return TextCases.model_validate(
        {
            "format": "refengine-text",
            "version": 1,
            "about": f"How text is cut for the pre-tokenizers named {', '.join(names)}.",
            "vocabulary": _vocabulary(pre, every_text),
            "cases": cases,
        }
    )


def _vocabulary(pre: str, texts: list[str]) -> dict[str, Any]:
    how = PRE_TOKENIZERS[pre]
    words = [[_spelt(word, how) for word in _words(text, how)] for text in texts]
    special = {"<|bos|>": "control", "<|eos|>": "control"}
    keys: dict[str, Any] = {"pre": pre, "bos_token_id": 0, "eos_token_id": 1}
    fields: dict[str, Any] = {"bytes": "symbols", "tokens": [UNMERGED]}
    if not how.byte_level:
        special |= {"<unk>": "unknown", "<mask>": "control"}
        keys["unknown_token_id"] = 2
        characters = {c for each in words for word in each for c in word} | set(UNMERGED)
        fields = {"tokens": [*sorted(characters), UNMERGED, "\n\n\n"]}
        fields = ({"bytes": "fallback"} if how.escapes_spaces else {}) | fields
    return {
        "model": pre if pre in ("gemma4", "whitespace") else "gpt2",
        "metadata": {f"tokenizer.ggml.{key}": value for key, value in keys.items()},
        "special": special,
        **fields,
        "merges": _merges(words),
    }


def _words(text: str, how: PreTokenizer) -> list[str]:
    return list(how.words(text.replace(" ", SPACE) if how.escapes_spaces else text))


def _spelt(word: str, how: PreTokenizer) -> str:
    return "".join(_SYMBOL_OF[byte] for byte in word.encode()) if how.byte_level else word


def _merges(texts: list[list[str]]) -> list[str]:
    """A merge ranks below all earlier ones, so it cannot spoil a word that is already whole."""
    ranks: dict[tuple[str, str], int] = {}
    for word in filter(_can_merge, (word for words in texts for word in words)):
        while len(pieces := merge(word, lambda *pair: ranks.get(pair))) > 1:
            shortest = min(pairwise(pieces), key=lambda pair: len(pair[0] + pair[1]))
            ranks[shortest] = len(ranks)
    neighbours = (pair for words in texts for pair in pairwise(words))
    pairs = [*ranks, *(pair for pair in neighbours if _can_merge("".join(pair)))]
    return [" ".join(pair) for pair in dict.fromkeys(pairs)]


def _can_merge(word: str) -> bool:
    """A GGUF's merges cannot hold these. Byte-level BPE spells them otherwise."""
    return " " not in word and "\n" not in word


if __name__ == "__main__":
    for family in families():
        if not (path := goldens.BUILT_IN / "text" / f"tokenizer-{family}.json").exists():
            documents.save(questions(family), path)
            print(path)
