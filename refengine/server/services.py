"""The models that are served, and which of them a request is for."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, TypeVar

from refengine.models.model import Model
from refengine.text.scheduler import Scheduler

from .refusals import Refusal, too_long

Task = Literal["generate", "embed", "rank"]

_LACKING: dict[Task | None, str] = {
    "generate": "writes text",
    "embed": "embeds: serve an encoder too, or give --embeddings",
    "rank": "ranks: serve a reranker too",
}


class Service:
    """One model at one task. max_length: the most tokens in an input and its answer."""

    def __init__(
        self, name: str, task: Task, model: Model, scheduler: Scheduler, max_length: int
    ) -> None:
        self.name, self.task, self.model = name, task, model
        self.scheduler, self.max_length = scheduler, max_length

    def tokens_of(
        self, prompt: Any, field: str, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """A prompt is a text, or a list of ids and texts. Only a text at its start gets BOS."""
        parts = prompt if isinstance(prompt, list) else [prompt]
        if not all(type(part) in (int, str) for part in parts):
            raise Refusal(f"{field} must be text, or a list of texts and token ids", param=field)
        tokens: list[int] = []
        for kind, run in groupby(parts, type):
            for part in [list(run)] if kind is int else run:
                if isinstance(part, str):
                    is_first = add_special and not tokens
                    part = self.model.tokenizer.encode(part, is_first, parse_special)
                tokens += part
        return tokens

    def check_length(self, value: Any) -> None:
        """Refuse at once what cannot fit however it is tokenized, since tokenizing takes time."""
        parts = value if isinstance(value, list) else [value]
        n_characters = sum(len(part) for part in parts if isinstance(part, str))
        if n_characters and n_characters > self.max_length * self._longest_token:
            raise too_long(f"{n_characters} characters cannot fit in {self.max_length} tokens")

    @cached_property
    def _longest_token(self) -> int:
        """Or more, since WordPiece drops spaces, and makes one token of a word that it lacks."""
        return max(128, *map(len, self.model.tokenizer.spellings))


S = TypeVar("S", bound=Service)


def pick(services: Sequence[Service], kind: type[S], task: Task | None, name: str | None) -> S:
    """Many clients insist on a name of their own, so it counts only if there is a choice."""
    able = [each for each in services if isinstance(each, kind) and task in (None, each.task)]
    if not able:
        raise Refusal(f"no model here {_LACKING[task]}", param="model")
    if not name or len({each.name for each in able}) == 1:
        return able[0]
    return named(able, name)


def named(services: Sequence[S], name: str) -> S:
    if found := next((each for each in services if each.name == name), None):
        return found
    names = " or ".join(dict.fromkeys(each.name for each in services))
    raise Refusal(f"the model must be {names}", 404, "model", "model_not_found")


def each_prompt(given: Any, field: str, most: int) -> list[Any]:
    """A list of texts, or of lists, is several prompts. A list with an id in it is one."""
    is_one = not isinstance(given, list) or not given or any(type(x) is int for x in given)
    if not is_one and len(given) > most:
        raise Refusal(f"{field} is over the limit of {most} items", param=field)
    return [_unwrapped(each, field) for each in ([given] if is_one else given)]


def _unwrapped(prompt: Any, field: str) -> Any:
    """llama-server also takes a text in an object, so that images can go with it."""
    match prompt:
        case {"prompt_string": str(text)} if not prompt.get("multimodal_data"):
            return text
        case {"content": list(parts)} if all(map(_is_text, parts)):
            return "".join(part["text"] for part in parts)
        case dict():
            raise Refusal(f"{field} must be text: images and audio are not read", param=field)
    return prompt


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
