"""Opening LoRA adapters, which are GGUF files as llama.cpp's convert_lora_to_gguf.py writes."""

import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

from refengine.errors import InvalidArgument, ModelError

from .gguf_file import GgufFile
from .hub import Source

Adapters = Source | Sequence[Source | tuple[Source, float]]

_MAX_SCALE = 1e9


def open_adapters(lora: Adapters | None, architecture: str) -> list[tuple[GgufFile, float]]:
    """Each file with its scale. Its tensors are checked by the layers that they belong to."""
    listed = () if lora is None else lora if isinstance(lora, list | tuple) else [lora]
    adapters = []
    for each in listed:
        path, scale = each if isinstance(each, list | tuple) and len(each) == 2 else (each, 1.0)
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise InvalidArgument(
                f"lora must be a path, or a list of paths and (path, scale) pairs, not {lora!r}"
            )
        if not isinstance(scale, Real) or not -_MAX_SCALE <= scale <= _MAX_SCALE:
            limits = f"from {-_MAX_SCALE:g} to {_MAX_SCALE:g}"
            raise InvalidArgument(f"the scale of {path} must be {limits}, not {scale!r}")
        adapters.append((_open(Path(path), architecture), float(scale)))
    return adapters


def _open(path: Path, architecture: str) -> GgufFile:
    if path.suffix == ".safetensors" or os.path.isdir(path):  # noqa: PTH112 - it never raises
        raise ModelError(f"{path}: convert it to GGUF with llama.cpp's convert_lora_to_gguf.py")
    file = GgufFile(path)
    with file.blamed():
        for key, wanted in ("general.type", "adapter"), ("adapter.type", "lora"):
            if (found := file.get(key, str, "")) != wanted:
                raise ModelError(f"not a LoRA adapter: {key} is {found!r}, not {wanted!r}")
        if (own := file.get("general.architecture", str)) != architecture:
            raise ModelError(f"an adapter for {own!r}, but the model is {architecture!r}")
        if "adapter.alora.invocation_tokens" in file.metadata:
            raise ModelError(
                "an activated LoRA (aLoRA), which starts at certain tokens, is not implemented"
            )
    return file
