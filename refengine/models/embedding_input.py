"""What an embedding model reads: a prompt, a text or a pair, and special tokens around them.

GGUF has no keys for what sentence-transformers does here. Our converter writes its own, under
refengine.embedding, and upstream ignores them.
"""

import re
from collections.abc import Iterable

from refengine.errors import InvalidArgument, ModelError

from .model import Model

_PROMPT = "refengine.embedding.prompts."


class Input(list[int]):
    """Token ids that know where their texts lie, which a text that spells [SEP] would hide.

    texts: the indices of one text's tokens, or of each of a pair's. Without them nothing is cut.
    n_prompt: how many tokens at the start are left out of the pooling.
    """

    checked_by: object = None  # the embedder whose `checked` returned it

    def __init__(self, ids: Iterable[int], texts: Iterable[range] = (), n_prompt: int = 0) -> None:
        super().__init__(ids)
        self.texts, self.n_prompt = tuple(texts), n_prompt


class InputFormat:
    """One model's way to turn texts into an `Input`."""

    def __init__(self, model: Model, ranks: bool) -> None:
        self._model, self._ranks, file = model, ranks, model.file
        self.prompts = {
            key.removeprefix(_PROMPT): file.get(key, str)
            for key in file.metadata
            if key.startswith(_PROMPT)
        }
        self._default_prompt_name = file.get("refengine.embedding.default_prompt_name", str, "")
        self._include_prompt = file.get("refengine.embedding.include_prompt", bool, True)
        self._template = file.get("tokenizer.chat_template.rerank", str, "")
        self.max_seq_length = file.get("refengine.embedding.max_seq_length", int, 0) or None
        if self.max_seq_length is not None and self.max_seq_length < 8:
            raise ModelError(f"a max_seq_length of {self.max_seq_length} leaves no room for text")
        self._cuts_start = file.get("refengine.embedding.truncation_side", str, "right") == "left"
        # RoBERTa is stored as a BERT with another vocabulary, and was trained on one token type.
        is_wordpiece = file.get("tokenizer.ggml.model", str, "") == "bert"
        self._has_types = file.get("refengine.embedding.token_type_ids", bool, is_wordpiece)

    def tokenize(self, text: str, document: str | None, prompt_name: str | None) -> Input:
        if not isinstance(text, str) or not isinstance(document, str | None):
            raise InvalidArgument("a text, a query or a document must be a str")
        tokenizer, prompt = self._model.tokenizer, self._prompt(prompt_name)
        if document is not None and self._template:
            parts = {"{query}": prompt + text, "{document}": document}
            filled = re.sub("{query}|{document}", lambda field: parts[field[0]], self._template)
            return Input(tokenizer.encode(filled, add_special=False, parse_special=True))

        opening, between, closing = tokenizer.frame()
        ids = opening + tokenizer.encode(prompt + text, add_special=False, parse_special=True)
        texts = [range(len(opening), len(ids))]
        if document is not None:
            start = len(ids) + len(between)
            ids += between + tokenizer.encode(document, add_special=False, parse_special=True)
            texts.append(range(start, len(ids)))
        return Input(ids + closing, texts, self._n_unpooled(prompt))

    def _prompt(self, name: str | None) -> str:
        name = self._default_prompt_name if name is None else name
        if name not in ("", *self.prompts):
            known = ", ".join(self.prompts) or "none, so put its text in front yourself"
            raise InvalidArgument(f"prompt_name {name!r} is not among the model's prompts: {known}")
        return self.prompts.get(name, "")

    def _n_unpooled(self, prompt: str) -> int:
        """The prompt's tokens when it stands alone, but for a special token at their end."""
        if self._include_prompt or not prompt:
            return 0
        ids = self._model.tokenizer.encode(prompt, parse_special=True)
        return len(ids) - sum(not self._model.tokenizer.piece(last) for last in ids[-1:])

    def cut(self, input: Input) -> Input:
        """To max_seq_length. The special tokens stay, and the longer text of a pair loses first."""
        excess = len(input) - (self.max_seq_length or len(input))
        if excess <= 0 or not input.texts:
            return input
        room = sum(map(len, input.texts)) - excess
        lengths = [room]
        if len(input.texts) == 2:
            first, second = map(len, input.texts)
            shorter = min(first, second, room // 2)
            lengths = [shorter, room - shorter] if first <= second else [room - shorter, shorter]

        ids: list[int] = []
        texts, done = [], 0
        for text, length in zip(input.texts, lengths, strict=True):
            ids += input[done : text.start]
            texts.append(range(len(ids), len(ids) + length))
            start = text.stop - length if self._cuts_start else text.start
            ids += input[start : start + length]
            done = text.stop
        return Input(ids + input[done:], texts, input.n_prompt)

    def token_types(self, input: Input) -> list[int]:
        """1 for the second text of a pair and the [SEP] that ends it, and 0 for the rest."""
        second = len(input)
        if self._has_types and len(input.texts) == 2:
            second = input.texts[1].start
        elif self._has_types and self._ranks and not input.texts:  # bare ids: a [SEP] parts them
            sep = self._model.tokenizer.encode("")[-1]
            second = input.index(sep) + 1 if sep in input else second
        return [int(i >= second) for i in range(len(input))]
