"""How each byte-level vocabulary cuts text into words, by its `tokenizer.ggml.pre`.

Each pattern cuts the pieces left by the one before. No token spans two words.
"""

from typing import NamedTuple

import regex


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word in the vocabulary is taken whole, whatever merging gives
    adds_bos: bool = False  # unless the file says otherwise

    def words(self, text: str) -> list[str]:
        """Not by `tokenizers`, whose patterns give up on a run of ten million spaces."""
        words = [text]
        for pattern in self.patterns:
            split = regex.compile(f"({pattern})", regex.VERSION1).split
            words = [piece for word in words for piece in split(word) if piece]
        return words


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _llama3(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    """Cuts CamelCase. Upstream knows the case of ASCII letters only, so others count as both."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _ranges(listed: str) -> str:
    return "".join("-".join(rf"\U{end:0>8}" for end in each.split("-")) for each in listed.split())


_CJK = rf"[{_ranges('800-9FA5 AC00-D7FF')}&&\S]+"
_CASED_LETTERS = _ranges(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 "
    "388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA "
    "1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 "
    "1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB "
    "1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D "
    "212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A "
    "FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF "
    "1E900-1E943 "
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    rf"\s?[!-/:-~{_ranges('FF01-FF0F FF1A-FF5E 2018-201F 3001-3002')}]+",
    r"(?<!\s)\s+\Z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    f"[{_ranges('4E00-9FA5 3040-30FF')}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer((_llama3(r"\p{N}{1,3}"),), True, True),
    "dbrx smaug-bpe": PreTokenizer((_llama3(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_llama3(r"\p{N}"),)),
    "llama4 gpt-4o": PreTokenizer((_by_case(f"(?:{_CONTRACTION})?", r"\p{N}{1,3}"),)),
    "tekken": PreTokenizer((_by_case("", r"\p{N}"),), True, True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_3),
}
PRE_TOKENIZERS = {name: how for names, how in _NAMES.items() for name in names.split()}
