"""A model file that a scenario names in place of a recipe."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from refengine.models.model import Model
from refengine.weights.gguf_file import GgufFile


def load_own(path: Path) -> tuple[Model, str]:
    """The model, and the hash of its file."""
    GgufFile(path)  # which says what is wrong with it, where `Model.load` would try a download
    return _load(path.resolve(), path.stat().st_mtime_ns)


@lru_cache(maxsize=8)
def _load(path: Path, _modified: int) -> tuple[Model, str]:
    with path.open("rb") as file:
        return Model.load(path), hashlib.file_digest(file, "sha256").hexdigest()


def own_metadata(path: Path) -> dict[str, Any]:
    """The keys of its architecture, without that prefix, as a recipe has them."""
    file = GgufFile(path)
    with file.blamed():
        prefix = file.get("general.architecture", str) + "."
    return {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
