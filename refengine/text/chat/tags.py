"""The markup with which each family of models parts its reasoning from its content."""

import re
from dataclasses import dataclass

from .patterns import either, literal

# The header of a remark to the user, after which a model may reason again.
PREAMBLE = "commentary<|message|>"


@dataclass(frozen=True)
class Tags:
    """The first two are texts, as a template writes them. The others are regular expressions."""

    start: str = ""  # of the reasoning
    end: str = ""
    before_content: str = ""
    after_content: str = ""
    other_start: str = ""  # what models also write
    other_end: str = ""

    @property
    def any_start(self) -> str:
        return either(literal(self.start.strip()), self.other_start)

    @property
    def any_end(self) -> str:
        return either(literal(self.end), self.other_end)

    @property
    def markup(self) -> str:
        """If a family has any, its replies are made of sections, and several may be reasoning."""
        found = self.before_content or self.after_content
        return found and either(self.before_content, self.after_content)


_STRAY_CHANNEL = r"(<\|channel\|>commentary( to=assistant)?)?"  # gpt-oss-20b may write this first
CONSTRAINT = r"( {0,2}(<\|constrain\|> ?)?[a-zA-Z0-9_-]{1,20})?"

# By a text that only that family's templates have.
_FAMILIES = {
    "<|channel|>analysis<|message|>": Tags(  # Harmony: gpt-oss and LLM-jp
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        _STRAY_CHANNEL + rf"<\|channel\|> ?(final|commentary){CONSTRAINT}<\|message\|>",
        r"<\|end\|>|<\|start\|> ?assistant",
        other_start=_STRAY_CHANNEL + r"<\|channel\|> ?analysis<\|message\|>",
        other_end=r"<\|end\|>",
    ),
    "to=self<|message|>": Tags(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        r"to=(user|commentary)<\|message\|>",
        r"<\|eom\|><\|start\|>assistant",
    ),
    "<|begin|>assistant<|think|>": Tags(  # Solar Open
        "<|think|>",
        "<|end|><|begin|>assistant",
        r"<\|content\|>",
        r"<\|end\|>|<\|begin\|>assistant",
    ),
    "<|content_thinking|>": Tags(  # Inkling
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        r"<\|content_text\|>",
        r"<\|end_message\|>|<\|message_model\|>",
    ),
    "<|open|>message": Tags(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        r"<\|open\|>response<\|sep\|>",
        r"<\|close\|>(response|message)<\|sep\|>",
        other_end=r"<\|open\|>response<\|sep\|>",
    ),
    "<|START_THINKING|>": Tags(  # Cohere
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        r"<\|START_TEXT\|>|<\|START_RESPONSE\|>",
        r"<\|END_TEXT\|>|<\|END_RESPONSE\|>",
    ),
    "[BEGIN FINAL RESPONSE]": Tags(  # Apriel
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        r"\[BEGIN FINAL RESPONSE\]",
        r"\[END FINAL RESPONSE\]",
    ),
    "<|channel>thought": Tags("<|channel>thought", "<channel|>", "", r"<channel\|>"),  # Gemma 4
    "[THINK]": Tags("[THINK]", "[/THINK]"),  # Mistral
    "<mm:think>": Tags("<mm:think>", "</mm:think>", "</mm:think>"),  # MiniMax M3
    "<response></response>": Tags("<think>", "</think>", "<response>", "</response>"),  # Granite 3
    "<ifm|think>": Tags(  # K2 Horizon
        "<ifm|think>",
        "</ifm|think>",
        other_start=r"<ifm\|think_fast>|<ifm\|think_faster>",
        other_end=r"</ifm\|think_fast>|</ifm\|think_faster>",
    ),
    "<|message_sep|>": Tags(after_content=r"<\|message_sep\|>"),  # GigaChat, which does not reason
}


def tags_in(text: str) -> Tags:
    """text: a template's source, and some of what it writes."""
    if known := next((tags for sign, tags in _FAMILIES.items() if sign in text), None):
        return known
    name = re.search(r"</?((\w+[:|])?think(:\w+)?)>", text)  # such as think or seed:think
    return Tags(f"<{name[1]}>", f"</{name[1]}>") if name else Tags()
