"""The pooling that a sentence-transformers model lists in modules.json, as GGUF's pooling_type."""

import warnings
from pathlib import Path
from typing import Any

from gguf import PoolingType
from pydantic import BaseModel, RootModel

from refengine.errors import ModelError

from .hf_config import Config, read_json

# By the value of pooling_mode and, in older files, the ending of a key that is true.
_TYPES = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}


class _Module(BaseModel):
    type: str
    path: str


class _Pooling(BaseModel, extra="allow"):
    pooling_mode: str | list[str] = []

    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        chosen = (key.partition("pooling_mode_") for key, value in self if value is True)
        return [mode for _, found, mode in chosen if found]


def embedding_metadata(folder: Path, config: Config) -> dict[str, Any]:
    try:
        if (pooling := pooling_type(folder)) is not None:
            return {f"{config.architecture}.pooling_type": pooling}
    except ModelError as error:
        if config.is_encoder:
            raise
        warnings.warn(f"{error}, so the embeddings will not be the model's", stacklevel=2)
    return {}


def pooling_type(folder: Path) -> int | None:
    if not (listing := folder / "modules.json").exists():
        return None
    found = None
    for module in read_json(listing, RootModel[list[_Module]]).root:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            modes = read_json(path := folder / module.path / "config.json", _Pooling).modes()
            if len(modes) != 1 or modes[0] not in _TYPES:
                raise ModelError(f"{path}: pooling by {' and '.join(modes)!r} is not implemented")
            found = int(_TYPES[modes[0]])
        elif kind not in ("Transformer", "Normalize"):
            raise ModelError(f"{listing}: the module {kind} is not implemented")
    return found
