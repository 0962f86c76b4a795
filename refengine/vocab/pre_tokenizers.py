"""How each BPE vocabulary cuts text into words, by its `tokenizer.ggml.pre`.

Each pattern cuts the pieces left by the one before. No token spans two words.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from .long_texts import replaced, slices, split

SPACE = "\u2581"  # how SentencePiece, and the vocabularies made from it, spell a space
# Letters that have no case count as both.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LONG_S = "\u017f"  # a pattern that ignores case takes it for an s
# The tokenizers of Qwen, GPT-NeoX and Cohere bring text to Unicode's NFC. Older files do not say.
USUALLY_NFC = "qwen2", "qwen35", "deepseek-r1-qwen", "mpt", "olmo", "command-r"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word in the vocabulary is taken whole, whatever merging gives
    adds_bos: bool = False  # unless the file says otherwise
    normalize: Callable[[str], str] = str  # applied before the text is cut
    endings: tuple[str, ...] = ()  # tokens that end generation in this vocabulary alone
    byte_level: bool = True  # otherwise characters merge, and the fields below apply
    escapes_spaces: bool = False
    whole_newlines: bool = False  # as whole_words, for runs of newlines only
    byte_fallback: bool = True  # otherwise what the vocabulary lacks is the unknown token
    forces_bos: bool = False  # whatever the file says

    def words(self, text: str) -> Iterator[str]:
        """Not by `tokenizers`, whose patterns give up on a run of ten million spaces."""
        words: Iterable[str] = [self.normalize(text)]
        for pattern in self.patterns:
            words = chain.from_iterable(map(partial(split, f"({pattern})"), filter(None, words)))
        return filter(None, words)


def lower_case(text: str) -> str:
    """Letter by letter, since `str.lower` has a rule for a sigma at the end of a word."""
    return "".join("".join(map(str.lower, part)) for part in slices(text))


def _lower_with_single_spaces(text: str) -> str:
    return lower_case(replaced(r"\s+", " ", text))


def _without_tag_breakers(text: str) -> str:
    return replaced(r"(?<=[\[<])\u200c", "", text)


def _with_a_space_before_each_line(text: str) -> str:
    return replaced(rf"(?<![^\n])(?=[^\n{SPACE}])", SPACE, text)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = rf"'[sS{LONG_S}tTmMdD]|'[rRvV][eE]|'[lL][lL]"
_ENDING = f"(?:{_CONTRACTION})?"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LINES = r"[^\n]+|\n+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
# Cuts 1234567 into 1, 234, 567. Only a number's first group has to look to its end.
_LATER_GROUP, _FIRST_GROUP = r"(?<=\p{N})\p{N}{3}", r"\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))"
# Here upstream leaves the first group attached to the text before it.
_THOUSANDS = rf"{_LATER_GROUP}|\P{{N}}*+{_FIRST_GROUP}|\P{{N}}+"


def _llama3(
    digits: str,
    letters: str = r"\p{L}+",
    signs: str = _SIGNS + r"[\r\n]*",
    spaces: str = _SPACES,
) -> str:
    return f"{_CONTRACTION}|{_LEAD}{letters}|{digits}|{signs}|{spaces}"


def _camel_case(ending: str, upper: str = UPPER, lower: str = LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _by_case(ending: str, digits: str) -> str:
    return rf"{_camel_case(ending)}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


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
_HAN_AND_KANA = f"[{_ranges('4E00-9FA5 3040-30FF')}]+"
_DEEPSEEK_3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK_3 = f"{_DEEPSEEK_3_WORDS}|{_SYMBOLS}|{_SPACES}"
_SPARK = _DEEPSEEK_3_WORDS + r"| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"
_BLOOM = rf" ?[^(\s|.,!?){_ranges('2026 3002 FF0C 3001 964 6D4 60C')}]+"
_CHAMELEON = "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT
_JAIS_SPACES = "".join(rf"\s{{{2**n}}}(?!\S)|" for n in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"
_YOUTU_SCRIPTS = (
    f"[{_ranges('AC00-D7A3 3131-318E')}]+|"
    f"[{_ranges('FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F')}]+|"
    f"[{_ranges('3105-312F')}]+|{_HAN_AND_KANA}"
)
_AFMOE_SCRIPTS = _ranges(
    "3400-4DBF 4E00-FAFF 3040-30FF FF65-FF9F 2F00-2FDF E40-EFF 1780-17FF 1000-109F 1100-11FF"
)
_KIMI_WORDS = _camel_case(_ENDING, rf"[{UPPER}--\p{{Han}}]", rf"[{LOWER}--\p{{Han}}]")
_KIMI = rf"\p{{Han}}+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"


def _cut(*patterns: str) -> PreTokenizer:
    return PreTokenizer(patterns)


_LLAMA3, _QWEN2 = _cut(_llama3(_THREE_DIGITS)), _cut(_llama3(_DIGIT))
_GPT4O = _cut(_by_case(_ENDING, _THREE_DIGITS))
_TEKKEN = PreTokenizer((_by_case("", _DIGIT),), whole_words=True, adds_bos=True)
_BY_LINES = PreTokenizer((_LINES,), byte_level=False, escapes_spaces=True)

_NAMES = {
    # After GPT-2
    "default": _cut(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}"),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        _cut(_GPT2)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _cut(_DIGIT, _GPT2),
    "falcon": _cut(r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}"),
    "chameleon": PreTokenizer((*_CHAMELEON, r"[\p{P}!-/:-@\[-`{-~]", _GPT2), adds_bos=True),
    # After Llama 3
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": _LLAMA3._replace(
        whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": _LLAMA3._replace(whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": _QWEN2,
    "qwen35": _cut(_llama3(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": _cut(_llama3(_DIGIT, signs=_SIGNS)),
    "laguna": _cut(_LINES, *_QWEN2.patterns),
    "ufakzeka": _cut(_llama3(_DIGIT).removeprefix(f"{_CONTRACTION}|")),
    "jais-2": _cut(_llama3(_THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_JAIS_SPACES}")),
    "exaone-moe": _cut(_llama3(_DIGIT, r"\p{L}(?:\p{M}| ?\p{L})*", _SIGNS + r"[\r\n/]?")),
    "k2-horizon": _cut(r"'\u017f|" + _llama3(_THREE_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+")),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _llama3(r"\p{N}+")), whole_words=True),
    # After GPT-4o
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "inkling2 granite-embed-multi-97m": _GPT4O._replace(whole_words=True),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": _TEKKEN._replace(patterns=(_by_case("", f"{_LATER_GROUP}|{_FIRST_GROUP}"),)),
    "nemotron-3.5-embed": _TEKKEN._replace(normalize=_without_tag_breakers),
    "tiny_aya cohere2moe": _cut(_THOUSANDS, *_GPT4O.patterns),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _by_case(_ENDING, _DIGIT)), whole_words=True),
    "flint": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, f"{_camel_case(_ENDING)}|{_SYMBOLS}|{_SPACES}"),
        endings=("<|user|>", "<|observation|>"),
    ),
    "kimi-k2": _cut(_KIMI),
    # After DeepSeek
    "deepseek-llm": _cut(*_DEEPSEEK),
    "deepseek-coder": _cut(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _cut(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3),
    "spark2_5": _cut(_THREE_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT),
    "afmoe": _cut(_THOUSANDS, f"[{_AFMOE_SCRIPTS}]+", _DEEPSEEK_3),
    # Others of bytes
    "bloom poro-chat gpt3-finnish": _cut(_BLOOM),
    "viking": _cut(_BLOOM, _DIGIT),
    "superbpe": _cut(r"\p{N}+", r"(?=(?:[0-9]{3})++(?![0-9]))"),
    "zonos3": _cut(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    # Of characters
    "gemma4 granite-embed-multi-311m": _BY_LINES._replace(whole_newlines=True, forces_bos=True),
    "sarvam-moe domyn-small": _BY_LINES,
    "mmbert": _BY_LINES._replace(
        patterns=(_LINES, f"{SPACE}[^{SPACE}]*"),
        normalize=_with_a_space_before_each_line,
        whole_newlines=True,
    ),
    "whitespace": PreTokenizer((r"\S+",), byte_level=False),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        normalize=_lower_with_single_spaces,
        byte_level=False,
        byte_fallback=False,
    ),
}
PRE_TOKENIZERS = {name: how for names, how in _NAMES.items() for name in names.split()}
