"""How a model lays out its reply: perhaps reasoning, then content, then perhaps tool calls.

The same patterns make the grammar that a reply is held to, and the parser that reads it.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from refengine.vocab.tokenizer import Tokenizer

from .tags import Tags

CDATA_START, CDATA_END = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class Notation:
    """How the arguments of a call are spelt.

    json    {"city": "Oslo", "days": [1]}
    python  (city='Oslo', days=[1])
    gemma   {city:<escape>Oslo<escape>,days:[1]}
    tags    <parameter=city>Oslo</parameter><parameter=days>[1]</parameter></function>
    """

    kind: Literal["json", "python", "gemma", "tags"] = "json"
    quote: str = ""  # a text: what Gemma has around a string, and what follows a value in tags
    before_key: str = ""  # these three are regular expressions, for tags
    after_key: str = ""
    end: str = ""
    has_cdata: bool = False  # whether a string in tags may be wrapped as in XML


@dataclass(frozen=True)
class CallFormat:
    """Each text is a regular expression. Two calls are written as:

    opening before_name NAME after_name ARGUMENTS between NAME after_name ARGUMENTS end
    """

    opening: str  # once a model has written this, it is held to the rest
    before_name: str
    after_name: str
    between: str  # empty if a reply has one call at most
    end: str
    notation: Notation = Notation()
    trigger: str = ""  # a start of the opening, which is not content even by itself
    follows_content: bool = True  # otherwise a call is at the start of a reply or of a section
    ends_reasoning: bool = True  # whether a call may come in place of the reasoning's end


@dataclass(frozen=True)
class ReplyFormat:
    """What may follow one prompt."""

    tags: Tags = field(default_factory=Tags)
    calls: CallFormat | None = None
    is_reasoning: bool = False  # whether the prompt has begun it
    may_reason: bool = True  # false if the prompt has ended it, or it is switched off
    is_continued: bool = False  # whether the prompt ends within the reasoning
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)  # their schemas, by name
    strict: frozenset[str] = frozenset()  # the functions whose schemas must be enforced in full
    must_call: bool = False
    gap: str = " \t\r\n"  # the characters between markup and content, which belong to neither

    def control_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Those that the format is made of. They are shown in the text, as others are not."""
        parts = [self.tags, *((self.calls, self.calls.notation) if self.calls else ())]
        texts = [each for part in parts for each in vars(part).values() if isinstance(each, str)]
        text = "\n".join(texts).replace("\\", "")
        control = filter(tokenizer.is_control, tokenizer.special_ids)
        spellings = {id: tokenizer.spellings[id].strip() for id in control}
        return frozenset(id for id, spelling in spellings.items() if spelling and spelling in text)
