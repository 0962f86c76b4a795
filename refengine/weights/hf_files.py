"""Which files of a Hugging Face checkpoint are read: its descriptions, and its weights."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from refengine.errors import ModelError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")

DESCRIPTIONS = [
    *("config.json", "generation_config.json", "adapter_config.json", _INDEX),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("modules.json", "[0-9]*_*/config.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json"),
]


def has_weights(listing: Collection[str]) -> bool:
    if _INDEX in listing:  # some repositories of GGUF files copy the index, but not its shards
        return any(name.endswith(".safetensors") for name in listing)
    return _WHOLE in listing or any(map(_SHARD.fullmatch, listing))


def weight_names(folder: Path, listing: Collection[str] | None = None) -> list[str]:
    """The files in the index, or else model.safetensors.

    listing: the repository's files, if `folder` holds only its descriptions so far.
    """
    if listing is None:
        listing = [path.name for path in folder.glob("model*")]
    if _INDEX in listing:
        shards = _indexed(folder / _INDEX)
        is_left_over = not any(name in listing or (folder / name).exists() for name in shards)
        if not (is_left_over and _WHOLE in listing):  # as it is when shards have been joined
            return shards
    if _WHOLE in listing:
        return [_WHOLE]
    counts = {shard[1] for name in listing if (shard := _SHARD.fullmatch(name))}
    if len(counts) > 1:
        raise ModelError(f"{folder}: there are shards of several models, and no {_INDEX}")
    if not counts or not (n := int(counts.pop())):
        raise ModelError(f"{folder}: there is no {_WHOLE}, nor shards of one")
    return [f"model-{i:05}-of-{n:05}.safetensors" for i in range(1, n + 1)]


def _indexed(index: Path) -> list[str]:
    from pydantic import BaseModel, Field  # slow to import, and most models have no index

    from .hf_config import read_json

    class Index(BaseModel):
        weight_map: dict[str, str] = Field(min_length=1)  # the file of each tensor

    paths = sorted(set(map(PurePosixPath, read_json(index, Index).weight_map.values())))
    for path in paths:
        if path.is_absolute() or ".." in path.parts or not str(path).isprintable():
            raise ModelError(f"{index}: {str(path)!r} is not a file inside the model's folder")
    return [str(path) for path in paths]
