"""Which of a repository's files `owner/name:TAG` means, by the rules of llama.cpp's `-hf`."""

import re
from pathlib import PurePosixPath

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
# Projectors, importance matrices and draft models carry the same tags as the model they go with.
_NOT_A_MODEL = re.compile("mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
USUAL_TAGS = "Q4_K_M", "Q8_0"


def files_tagged(listing: list[str], tag: str | None) -> list[str]:
    """The first model with this tag, as its shards in order. Empty if there is none."""
    models = [
        path
        for path in listing
        if path.endswith(".gguf")
        and not _NOT_A_MODEL.search(PurePosixPath(path).name)
        and not ((shard := _SHARD.fullmatch(path)) and int(shard[2]) != 1)
    ]
    # A tag is a whole word of the path, so F16 does not find BF16.
    patterns = [rf"(^|[-./]){re.escape(each)}[-.]" for each in ([tag] if tag else USUAL_TAGS)]
    # Upstream gives up on model_q4_0.gguf. Without a tag, any model will do.
    patterns.append(rf"_{re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$" if tag else "")
    for pattern in patterns:
        for path in models:
            if re.search(pattern, path, re.IGNORECASE):
                return files_named(listing, path)
    return []


def files_named(listing: list[str], name: str) -> list[str]:
    """This file or, if it is a shard, all of its model's shards in order."""
    return sorted(path for path in listing if _model_of(path) == _model_of(name))


def _model_of(path: str) -> tuple[str, ...]:
    return shard.group(1, 3) if (shard := _SHARD.fullmatch(path)) else (path,)
