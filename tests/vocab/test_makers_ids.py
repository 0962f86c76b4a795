"""The makers' ids are the default, and each quirk gives upstream's in their place."""

import pytest
from support.checkpoints import SIZES, write_byte_level, write_sentencepiece
from support.vocabularies import convert_vocabulary, edit_json, write_vocabulary

from refengine import InvalidArgument, ModelError, Tokenizer
from refengine.oracle.compare import suite
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats import goldens, text_requests
from refengine.oracle.formats.protocol import Reply
from refengine.quirks.subclasses import TOKENIZER_QUIRKS, tokenizer_with_quirks
from refengine.vocab.byte_bpe import BYTE_OF
from refengine.weights.gguf_writer import write_gguf

PIECES = {"model": "llama", "tokens": ["<mask>", "▁", "a", "▁a"], "token_type": [3, 1, 1, 1]}
WORDS = {"model": "bert", "tokens": ["[UNK]", "▁\u1112", "\u1161", "▁a", "a"]}
WORDS |= {"token_type": [3, 1, 1, 1, 1], "seperator_token_id": 0}
SPECIAL = {"tokens": ["<mask>", "ab", "bcd", *BYTE_OF], "token_type": [3, 3, 3] + [1] * 256}
FIRST, ALWAYS = (PIECES | {"metaspace.prepend_scheme": each} for each in ("first", "always"))
CASED = {"pre": "tekken", "merges": ["© Ã"]}  # the last byte of é, and the first of É

# The quirk, further tokens, keys, a text, the makers' tokens and upstream's.
CASES = [
    ("nfc-ignored", [], {"pre": "qwen2"}, "e\u0301", "Ã ©", "e Ì ģ"),
    ("nfc-ignored", [], {"normalizer.nfc": True}, "e\u0301", "Ã ©", "e Ì ģ"),
    ("nfc-ignored", [], {"pre": "qwen2", "normalizer.nfc": False}, "e\u0301", "e Ì ģ", "e Ì ģ"),
    ("prepend-scheme-ignored", [], FIRST, "a<mask>a", "▁a <mask> a", "▁a <mask> ▁a"),
    ("prepend-scheme-ignored", [], ALWAYS, " a<mask>a", "▁a <mask> ▁a", "▁ ▁a <mask> ▁a"),
    ("prepend-scheme-ignored", [], PIECES, " a", "▁ ▁a", "▁ ▁a"),
    ("html-tag-ends", ["</s>"], {}, "</s>", "< / s >", "</s>"),
    ("special-token-matching", [], SPECIAL, "abcd", "ab c d", "a bcd"),
    ("ascii-letter-case", ["©Ã"], CASED, "éÉ", "Ã © Ã ī", "Ã ©Ã ī"),
    ("ascii-letter-case", ["©Ã"], CASED | {"pre": "kimi-k2"}, "éÉ", "Ã © Ã ī", "Ã ©Ã ī"),
    (
        "missing-byte-splits",
        [],
        {"tokens": ["<mask>", "a", "b", "ab"], "token_type": [3, 1, 1, 1]},
        "acb",
        "ab",
        "a b",
    ),
    ("wordpiece-words", [], WORDS, "하", "▁\u1112 \u1161", "▁\u1112"),
    ("wordpiece-words", [], WORDS, "a" * 101, "[UNK]", "▁a" + " a" * 100),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_quirk_alone_makes_the_difference(tmp_path, case):
    quirk, tokens, keys, text, makers, upstreams = case
    path = write_vocabulary(tmp_path / "v.gguf", tokens, keys)

    def spelt(tokenizer):
        return " ".join(tokenizer.spellings[id] for id in tokenizer.encode(text, False, True))

    assert spelt(Tokenizer.load(path)) == makers
    assert spelt(tokenizer_with_quirks(path, TOKENIZER_QUIRKS.keys() - {quirk})) == makers
    assert spelt(tokenizer_with_quirks(path, quirk)) == upstreams


def test_every_quirk_has_a_case_and_a_row():
    assert {case[0] for case in CASES} == TOKENIZER_QUIRKS.keys()
    page = (goldens.BUILT_IN.resolve().parent / "docs" / "defects.md").read_text()
    assert all(f"\n| {name} |" in page for name in TOKENIZER_QUIRKS)


def test_a_quirk_of_the_cache_is_refused(talking_model):
    with pytest.raises(InvalidArgument, match="the quirks are nfc-ignored"):
        tokenizer_with_quirks(talking_model, "lost-window")


@pytest.mark.parametrize(("name", "n_tokens"), [("Phi 3 Mini", 2), ("Delphi 3B", 3)])
def test_phi3_is_known_by_the_name_that_upstreams_converter_gives_it(tmp_path, name, n_tokens):
    keys = {f"tokenizer.ggml.{key}": value for key, value in PIECES.items()}
    write_gguf(
        tmp_path / "v.gguf", {"general.architecture": "phi3", "general.name": name} | keys, []
    )
    assert len(Tokenizer.load(tmp_path / "v.gguf").encode("<mask> a", False, True)) == n_tokens


LLAMA = SIZES | {"model_type": "llama"}
ANOTHER_OPENING = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "x"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"x": {"ids": [7]}},
}


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("tokenizer", {"post_processor": ANOTHER_OPENING}, r"adds \[7\], not the bos_token"),
        ("tokenizer", {"post_processor": {"type": "Novel"}}, "post_processor Novel"),
        ("tokenizer", {"model": {"vocab": {}, "merges": [], "dropout": 0.1}}, "dropout"),
        ("tokenizer", {"model": {"vocab": {}, "merges": [], "unk_token": "a"}}, "unk_token"),
        (
            "tokenizer",
            {"added_tokens": [{"id": 9, "content": "a", "single_word": True}]},
            "single_",
        ),
        ("tokenizer_config", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config", {"tokenizer_class": None, "add_prefix_space": True}, "add_prefix_"),
    ],
)
def test_what_changes_the_ids_and_is_not_implemented_is_refused(tmp_path, file, keys, message):
    write_byte_level(tmp_path, "gpt-2")
    edit_json(tmp_path / f"{file}.json", **keys)
    with pytest.raises(ModelError, match=message):
        convert_vocabulary(tmp_path, LLAMA)


def test_the_older_map_of_special_tokens_is_read(tmp_path):
    write_byte_level(tmp_path, "gpt-2")
    tokens = {"eos_token": {"content": "<|user|>"}, "additional_special_tokens": ["ion"]}
    edit_json(tmp_path / "special_tokens_map.json", **tokens)
    tokenizer = Tokenizer.load(convert_vocabulary(tmp_path, LLAMA))
    assert tokenizer.piece(tokenizer.eos, special=True) == b"<|user|>"
    assert tokenizer.decode(tokenizer.encode("lion", parse_special=True)) == "l"


@pytest.mark.parametrize(("legacy", "text"), [(True, "<|user|> we"), (False, "<|user|>we")])
def test_legacy_decides_on_a_space_after_a_special_token(tmp_path, legacy, text):
    write_sentencepiece(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", legacy=legacy)
    tokenizer = Tokenizer.load(convert_vocabulary(tmp_path, LLAMA))
    assert tokenizer.decode(tokenizer.encode("<|user|>we", False, True), special=True) == text


class Port:
    """Another engine, which tokenizes with these quirks, and then perhaps makes a mistake."""

    def __init__(self, quirks, mistake=list):
        self.quirks, self.mistake, self.capabilities = quirks, mistake, OurEngine().capabilities

    def ask(self, request):
        assert isinstance(request, text_requests.Tokenize)
        encode = tokenizer_with_quirks(request.model, self.quirks).encode
        return Reply(tokens=self.mistake(encode(request.text, False, False)))


def test_check_passes_upstreams_ids_and_the_makers_but_no_others():
    (check,) = suite.collect([goldens.BUILT_IN / "text" / "tokenizer-qwen2.json"], "marks")
    (case,) = check.golden.cases
    case.texts = ["e\u0301"]
    case.expect.tokens = [tokenizer_with_quirks(check.golden.vocabulary.path()).encode("e\u0301")]
    ports = Port("upstream"), Port(()), Port((), lambda ids: ids[1:])
    assert [suite.run(check, port).status for port in ports] == ["passed", "passed", "failed"]
