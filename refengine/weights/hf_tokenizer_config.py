"""tokenizer_config.json, and the older files that list a tokenizer's added tokens."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, RootModel

from .hf_config import read_json, read_optional
from .hf_tokenizer import AddedToken, TokenizerFile


class _NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel, extra="allow"):  # any key that ends in _token names a special one
    tokenizer_class: str | None = None
    legacy: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    split_special_tokens: Literal[False] | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None

    @classmethod
    def of(cls, folder: Path) -> "TokenizerConfig":
        """As in transformers, special_tokens_map.json counts only without added_tokens_decoder."""
        config = read_optional(folder / "tokenizer_config.json", cls)
        if "added_tokens_decoder" in config.model_fields_set:
            return config
        older = read_optional(folder / "special_tokens_map.json", cls)
        return config.model_copy(update=older.model_extra)

    def names_class(self, *names: str) -> bool:
        return (self.tokenizer_class or "").removesuffix("Fast") in names

    def token(self, role: str) -> str | None:
        """The text of the token for a role, such as "bos"."""
        token = _special((self.model_extra or {}).get(f"{role}_token"))
        return token.content if token else None

    def special_tokens(self) -> list[AddedToken]:
        values = []
        for key, value in (self.model_extra or {}).items():
            if key.endswith("_token"):
                values.append(value)
            elif key in ("additional_special_tokens", "extra_special_tokens"):
                listed = list(value.values()) if isinstance(value, dict) else value
                values += listed if isinstance(listed, list) else []
        return [token for token in map(_special, values) if token]


def _special(value: Any) -> AddedToken | None:
    match value:
        case str():
            return AddedToken(content=value, special=True)
        case {"content": str(content)}:
            flags = {flag: bool(value.get(flag)) for flag in ("lstrip", "rstrip", "single_word")}
            return AddedToken(content=content, special=True, **flags)
    return None


def added_tokens(
    folder: Path, file: TokenizerFile | None, config: TokenizerConfig, ids: dict[str, int]
) -> dict[int, AddedToken]:
    """Each source here overrules those before it. `ids` are those of the vocabulary proper."""
    added: dict[int, AddedToken] = {}
    if not config.added_tokens_decoder and (path := folder / "added_tokens.json").exists():
        listed = read_json(path, RootModel[dict[str, int]]).root
        added = {id: AddedToken(content=text) for text, id in listed.items()}
    added |= {token.id: token for token in (file.added_tokens if file else ())}
    for id, token in config.added_tokens_decoder.items():
        if added.get(id, token).content == token.content:
            added[id] = token
    known = {token.content for token in added.values()}
    named = (token for token in config.special_tokens() if token.content not in known)
    return {ids[token.content]: token for token in named if token.content in ids} | added
