"""What follows from a token's spelling or a model's name, where GGUF files do not say it."""

import re
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum

from refengine.weights.gguf_file import GgufFile


class Kind(IntEnum):
    """`tokenizer.ggml.token_type`"""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Chat models end a turn with one of these, whichever token the file calls EOS.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "[EOT]", "[EOS]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "_<EOT>", "[e~["),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|ifm|im_end|>"),
)
# The tokens of fill-in-the-middle: the names of each role's key, and the spellings that are
# looked for in a file without that key.
_FILL_IN = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> "
    "<PRE> ▁<PRE> <|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> "
    "<SUF> ▁<SUF> <|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> "
    "<MID> ▁<MID> <|code_middle|> <|middle|> <|plamo:fim_middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|> <|plamo:file_separator|>",
}
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_HARMONY_MARKUP = "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"


def endings_and_kinds(
    ids: Mapping[str, int], named: Callable[[str], int | None], more_endings: Collection[str]
) -> tuple[frozenset[int], dict[int, Kind]]:
    """The tokens that end generation, and the types that replace those in the file.

    named: the token that the file gives a role, such as "eos".
    """

    def present(spellings: Collection[str]) -> list[int]:
        return [ids[each] for each in spellings if each in ids]

    endings = set(present((*_ENDINGS, *more_endings)))
    kinds = dict.fromkeys(endings, Kind.CONTROL)
    endings |= {id for id in map(named, _ENDING_ROLES) if id is not None}
    for roles, spellings in _FILL_IN.items():
        if all(named(role) is None for role in roles) and (found := present(spellings.split())):
            kinds[found[0]] = Kind.CONTROL
            if roles[0] in _ENDING_ROLES:
                endings.add(found[0])
    kinds |= dict.fromkeys(present(_HARMONY_MARKUP), Kind.USER_DEFINED)  # a reply's parser needs it

    def ends(*spellings: str) -> bool:
        return not endings.isdisjoint(present(spellings))

    # In Harmony and Solar Open, <|end|> closes one message of a reply, and more may follow.
    if ends("<|end|>") and ends("<|call|>", "<|calls|>") and ends("<|return|>", "<|flush|>"):
        endings.remove(ids["<|end|>"])
        kinds[ids["<|end|>"]] = Kind.USER_DEFINED
    # To Gemma 4, PLaMo and Beam, </s> is an HTML tag.
    if ends("</s>") and (
        ends("<|tool_response>", "<|plamo:eos|>") or '<rfl:parameter name="' in ids
    ):
        endings.remove(ids["</s>"])
        kinds[ids["</s>"]] = Kind.NORMAL
    return frozenset(endings), kinds


def space_swallowers(
    file: GgufFile, special: Collection[str], phi3: str = "(?<![a-z])phi[- _]?3"
) -> tuple[set[str], set[str]]:
    """The special tokens that take in the spaces before them, and those that take those after.

    Most files have no key for this, so it goes by the names of the models that were trained so.
    """
    name = file.get("general.name", str, "").lower()
    if re.search("jina-v2-(de|es|code)|mmbert", file.get("tokenizer.ggml.pre", str, "")):
        return {"<mask>"}, set()
    if re.search(phi3, name):
        return set(), set(special) - {"<unk>", "<s>", "<|endoftext|>"}
    return {"[MASK]"} if "modern-bert" in name else set(), set()
